"""Trains a small language model over four stages, with its embedding tied to its head, and draws the schedule."""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxmuon
import pipeline

jax.config.update("jax_num_cpu_devices", 4)
VOCAB, WIDTH = 32, 32


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.dropout(self.down(jax.nn.gelu(self.up(x))))


def make_layers(key: jax.Array) -> list[nnx.Module]:
    rngs = nnx.Rngs(key)
    embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
    return [embed, *(Block(rngs) for _ in range(8)), pipeline.Shared(embed, nnx.Embed.attend)]


def loss_fn(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


tokens = np.random.default_rng(0).integers(VOCAB, size=(16, 8))
targets = (5 * tokens + 1) % VOCAB

# The layers are abstract, and `init` draws each weight on the stage that holds it.
layers = pipeline.abstract_layers(make_layers, jax.random.key(0))
mesh = jax.make_mesh((4,), ("stage",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
costs = pipeline.layer_costs(layers, tokens)
pipe = pipeline.Pipeline(layers, loss_fn, mesh, microbatches=8, chunks_per_stage=2, layout="balanced", costs=costs)
params = pipe.init(make_layers, jax.random.key(0))
print(pipe.summary())
Path("schedule.svg").write_text(pipe.schedule_svg())

rules = pipe.stack_options(jaxmuon.resolve(jaxmuon.auto_rules(), pipe.abstract_params()))
rate = optax.cosine_decay_schedule(0.01, 50)
tx = optax.chain(
    jaxmuon.clip_by_global_norm(1.0), jaxmuon.muon(rate, rules=rules, scaling="rms", shardings=pipe.shardings)
)


@jax.jit
def train_step(params: dict, state: optax.OptState, key: jax.Array) -> tuple[dict, optax.OptState, jax.Array]:
    (loss, _), grads = pipe.value_and_grad(params, tokens, targets, key=key)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


state, losses = tx.init(params), []
for key in jax.random.split(jax.random.key(1), 50):
    params, state, loss = train_step(params, state, key)
    losses.append(float(loss))
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
assert losses[-1] < 0.1 * losses[0]
