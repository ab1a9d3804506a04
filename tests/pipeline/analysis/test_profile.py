"""Estimates of memory and traffic, against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from toy_models import WIDTH, Block, make_mesh, mean_square

import pipeline
from pipeline.analysis.footprint import peak_bytes


def chain(x):
    for _ in range(5):
        x = x @ x
    return x


def accumulate(x):
    return jax.lax.scan(lambda total, _: (total + x @ x, None), jnp.zeros_like(x), length=9)[0]


@pytest.mark.parametrize(
    ("fn", "matrices"),
    [
        (lambda x: jnp.tanh(2 * x) + jnp.exp(x), 1),
        (lambda x: jnp.tanh(x) @ x.T, 2),
        (chain, 2),
        (lambda x: jax.jit(chain)(x) + x @ x.T + x.T @ x, 4),
        (accumulate, 2),
    ],
    ids=["fused", "an operand is whole", "freed after use", "held until read", "a loop works in place"],
)
def test_the_peak_counts_what_cannot_be_fused_while_it_is_needed(fn, matrices):
    x = np.ones((8, 8), np.float32)
    assert peak_bytes(jax.make_jaxpr(fn)(x).jaxpr) == matrices * x.nbytes


def test_any_layer_can_be_profiled():
    def unusual(x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += jax.lax.stop_gradient(x)
        solved = jnp.linalg.solve(x.T @ x, x.T).T
        return jax.lax.cond(x.sum() > 0, jnp.sort, jnp.cos, solved) + total[...]

    layers = [nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), unusual, jnp.sin]
    pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2), microbatches=1)
    found = pipe.profile(pipe.abstract_stacks()[0], np.ones((8, 4), np.float32), None, key=jax.random.key(0))
    assert all(layer.working > 0 for layer in found.layers)


def test_a_layers_sizes_and_traffic():
    def split_block(block, x):
        return x + jax.lax.psum(jnp.tanh(block.up(x)) @ block.down.kernel[...], "tensor") + block.down.bias[...]

    layers = [jnp.sin, *(pipeline.Shared(Block(nnx.Rngs(0)), split_block) for _ in range(2)), jnp.sin]
    specs = {"*/up/kernel": P(None, "tensor"), "*/up/bias": P("tensor"), "*/down/kernel": P("tensor")}
    mesh = make_mesh(stage=1, data=2, tensor=4)
    pipe = pipeline.Pipeline(layers, mean_square, mesh, microbatches=2, specs=specs, shard_weights="layer")
    _, block, other, _ = pipe.profile(pipe.abstract_stacks()[0], np.ones((20, WIDTH), np.float32), None).layers
    assert block == other
    assert (block.weights, block.input, block.residuals) == (4 * (2 * WIDTH * 3 + 3 + WIDTH), 4 * 5 * WIDTH, 0)
    # One all-reduce in each pass: recomputing the layer's needs no result of it.
    assert block.traffic == {("tensor",): 2 * 2 * (3 / 4) * block.input}
