"""Muon in place of AdamW for a scanned Linen model, with a lower rate for the lower layers."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import jaxmuon

VOCAB, WIDTH, DEPTH = 32, 16, 4


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=DEPTH)
        x, _ = blocks(name="blocks")(nn.Embed(VOCAB, WIDTH, name="embed")(tokens), None)
        return nn.Dense(VOCAB, name="head")(x)


tokens = jax.random.randint(jax.random.key(0), (64,), 0, VOCAB)
params = Model().init(jax.random.key(1), tokens)["params"]
ratios = jaxmuon.layerwise_decay(0.8, ["embed/*", ("blocks/*", DEPTH), "head/*"])
print(jaxmuon.describe(params, lr_ratio=ratios))
state = TrainState.create(apply_fn=Model().apply, params=params, tx=jaxmuon.muon(0.02, scaling="rms", lr_ratio=ratios))


@jax.jit
def train_step(state: TrainState) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: optax.Params) -> jax.Array:
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, (tokens + 1) % VOCAB).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for _ in range(50):
    state, loss = train_step(state)
print(f"loss {loss:.3f}")
assert loss < 0.1
