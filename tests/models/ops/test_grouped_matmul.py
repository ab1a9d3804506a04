"""The reference and every kernel against NumPy, with empty experts and unused tiles."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import gpu_interpreter, needs_gpu_interpreter

from jaxmuon.models.ops.experts.grouped_matmul import grouped_matmul
from jaxmuon.models.ops.experts.tiles import ExpertMatrices

KERNELS = {kernel.name: kernel.run for kernel in grouped_matmul.kernels}
STACKS = 2, 2, 3, 256, 128


@pytest.mark.parametrize("counts", [(2, 0, 1), (0, 0, 4), (0, 0, 0)], ids=str)
@pytest.mark.parametrize(
    ("run", "dtype", "context"),
    [
        pytest.param(grouped_matmul.reference, jnp.float32, contextlib.nullcontext, id="reference"),
        pytest.param(KERNELS["ragged_dot"], jnp.float32, contextlib.nullcontext, id="ragged_dot"),
        pytest.param(
            KERNELS["Mosaic grouped matmul"], jnp.bfloat16, gpu_interpreter, id="Mosaic", marks=needs_gpu_interpreter
        ),
    ],
)
def test_each_tile_meets_its_own_expert(run, dtype, context, counts):
    """Two matrices an expert, in the second layer of their stacks, whose gradients are added to earlier ones."""
    rng = np.random.default_rng(0)
    tiles, stacks, cotangents = (rng.normal(size=s).astype(dtype) for s in [(4, 128, 256), STACKS, (2, 4, 128, 128)])
    totals = np.float32(rng.normal(size=STACKS))

    @jax.jit
    def both_passes(tiles, stacks, counts):
        def multiply(tiles, sinks):
            matrices = tuple(ExpertMatrices(x, jnp.int32(1), sink) for x, sink in zip(stacks, sinks, strict=True))
            return run(tiles, matrices, counts)

        (products, _), pullback = jax.vjp(multiply, tiles, tuple(jnp.zeros(STACKS)))
        return products, *pullback((tuple(jnp.asarray(cotangents)), tuple(jnp.asarray(totals))))

    with context():
        results = jax.device_get(both_passes(tiles, stacks, np.int32(counts)))
    expected = out, d_tiles, d_stacks = np.zeros(cotangents.shape), np.zeros(tiles.shape), np.float64(totals)
    for (tile, expert), n in itertools.product(enumerate(np.repeat(range(3), counts)), range(2)):
        x, w, d = np.float64(tiles[tile]), np.float64(stacks[n, 1, expert]), np.float64(cotangents[n, tile])
        out[n, tile] = x @ w
        d_tiles[tile] += d @ w.T
        d_stacks[n, 1, expert] += x.T @ d
    for got, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.float64(got), exact, rtol=jnp.finfo(dtype).eps, atol=2e-4)
