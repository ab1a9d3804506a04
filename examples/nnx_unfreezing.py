"""Muon for an NNX model, whose first layer stays frozen for 20 steps."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxmuon

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(8, 32, rngs=rngs), jax.nn.gelu, nnx.Linear(32, 8, rngs=rngs))
ratios = jaxmuon.by_path({"layers/0/*": jaxmuon.Scheduled(lambda step: step >= 20)})
tx = optax.chain(jaxmuon.clip_by_global_norm(1.0), jaxmuon.muon(0.02, scaling="rms", lr_ratio=ratios))
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
x = jax.random.normal(jax.random.key(1), (64, 8))


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - jnp.sin(x)) ** 2))(model)
    optimizer.update(model, grads)
    return loss


initial = model.layers[0].kernel[...]
for step in range(100):
    loss = train_step(model, optimizer)
    assert jnp.array_equal(model.layers[0].kernel[...], initial) == (step < 20)
print(f"loss {loss:.3f}")
assert loss < 0.05
