"""A head that is a transposed copy of the embedding: one norm, one set of moments, no drift."""

import jax
import jax.numpy as jnp
import optax

import jaxmuon

VOCAB, WIDTH = 32, 16

embedding = 0.1 * jax.random.normal(jax.random.key(0), (VOCAB, WIDTH))
params = {"embed": embedding, "mix": jnp.eye(WIDTH), "head": embedding.T}
ties = jaxmuon.Ties([["embed", jaxmuon.Transposed("head")]])
# Inside `tied`, both the clipping and Muon see each weight once.
tx = jaxmuon.tied(optax.chain(jaxmuon.clip_by_global_norm(1.0), jaxmuon.muon(0.05, scaling="rms")), ties)
tokens = jnp.arange(VOCAB)


def loss_fn(params: dict[str, jax.Array]) -> jax.Array:
    logits = params["embed"][tokens] @ params["mix"] @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, (tokens + 1) % VOCAB).mean()


@jax.jit
def train_step(params: optax.Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState, jax.Array]:
    grads = jax.grad(loss_fn)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, jaxmuon.global_norm(grads, ties)


state = tx.init(params)
for _ in range(100):
    params, state, norm = train_step(params, state)
print(f"loss {loss_fn(params):.3f}, gradient norm {norm:.3f}")
assert loss_fn(params) < 0.1
assert jnp.array_equal(params["head"], params["embed"].T)
