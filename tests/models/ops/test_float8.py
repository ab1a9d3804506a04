"""Products in FP8, against NumPy in float64 on operands that ml_dtypes rounds a block at a time."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import gpu_interpreter, needs_gpu_interpreter

from jaxmuon.models.ops.experts.float8_matmul import float8_matmul
from jaxmuon.models.ops.experts.tiles import ExpertMatrices, round_stack
from jaxmuon.models.ops.float8 import SQUARES, Activations, Rounded
from jaxmuon.models.ops.projection import project_in_float8

KERNELS = {kernel.name: kernel.run for kernel in float8_matmul.kernels}
STACKS = 2, 2, 3, 256, 256


def rounded(matrix, height, width):
    result = np.float64(matrix)
    for row, column in itertools.product(range(0, len(matrix), height), range(0, matrix.shape[1], width)):
        block = result[row : row + height, column : column + width]
        scale = 2 ** np.ceil(np.log2(max(np.abs(block).max(), 1e-30) / 448))
        block[:] = np.float64((block / scale).astype(jnp.float8_e4m3fn)) * scale
    return result


def uneven(rng, *shape):
    """Rows and runs of columns differ in size by so much that a scale of another block would lose them."""
    by_row = 2.0 ** rng.integers(-10, 10, (*shape[:-1], 1))
    by_run = np.repeat(2.0 ** rng.integers(-3, 3, (*shape[:-2], 1, shape[-1] // 8)), 8, axis=-1)
    return (rng.normal(size=shape) * by_row * by_run).astype(jnp.bfloat16)


def assert_rounded_once(got, exact):
    errors = np.linalg.norm(np.float64(got) - exact, axis=-1)
    assert np.all(errors <= 2**-7 * np.linalg.norm(exact, axis=-1))


def test_blocks_that_do_not_divide_the_matrix_are_rounded_alone_and_no_fault_is_lost():
    x = uneven(np.random.default_rng(0), 200, 136)
    x[128:, 128:] = 0
    widened = jax.jit(lambda x: Rounded.of(x, SQUARES).widened(SQUARES, jnp.bfloat16))
    np.testing.assert_array_equal(np.float64(widened(x)), rounded(x, 128, 128))
    x[0, 0], x[150, 0] = np.inf, np.nan
    assert np.isnan(np.float64(widened(x))[[0, 150], 0]).all()


def test_a_projection_rounds_the_operands_of_all_three_products_along_their_sums():
    rng = np.random.default_rng(0)
    x, kernel, cotangent = uneven(rng, 24, 160), uneven(rng, 160, 40), uneven(rng, 24, 40)
    out, pullback = jax.vjp(jax.jit(project_in_float8), x, kernel)
    pairs = [(x, kernel), (cotangent, kernel.T), (x.T, cotangent)]
    for got, (left, right) in zip([out, *pullback(cotangent)], pairs, strict=True):
        assert_rounded_once(got, rounded(left, 1, 1000) @ rounded(right, 1000, 1))


@pytest.mark.parametrize(
    ("run", "context"),
    [
        pytest.param(float8_matmul.reference, contextlib.nullcontext, id="reference"),
        pytest.param(KERNELS["ragged_dot"], contextlib.nullcontext, id="ragged_dot"),
        pytest.param(KERNELS["Mosaic float8 matmul"], gpu_interpreter, id="Mosaic", marks=needs_gpu_interpreter),
    ],
)
def test_each_tile_meets_its_own_expert_with_the_scales_of_each_block(run, context):
    """With an empty expert and an unused tile, and two matrices an expert in the second layer of their stacks."""
    rng = np.random.default_rng(0)
    tiles, stacks, cotangents = uneven(rng, 4, 128, 256), uneven(rng, *STACKS), uneven(rng, 2, 4, 128, 256)
    totals = np.float32(rng.normal(size=STACKS))

    @jax.jit
    def both_passes(tiles, stacks, counts):
        def multiply(tiles, sinks):
            matrices = tuple(ExpertMatrices(x, jnp.int32(1), sink) for x, sink in zip(stacks, sinks, strict=True))
            gate, up = matrices
            matrices = (
                gate._replace(rounded=round_stack(gate.stack)),
                up,
            )  # One for the whole step, and one on the spot.
            return run(Activations.of(tiles, in_float8=True), matrices, counts)

        (products, _), pullback = jax.vjp(multiply, tiles, tuple(jnp.zeros(STACKS)))
        return products, *pullback((tuple(jnp.asarray(cotangents)), tuple(jnp.asarray(totals))))

    with context():
        results = jax.device_get(both_passes(tiles, stacks, np.int32([2, 0, 1])))
    expected = out, d_tiles, d_stacks = np.zeros(cotangents.shape), np.zeros(tiles.shape), np.float64(totals)
    for (tile, expert), n in itertools.product(enumerate([0, 0, 2]), range(2)):
        x, w, d = rounded(tiles[tile], 1, 128), rounded(stacks[n, 1, expert], 128, 128), cotangents[n, tile]
        out[n, tile] = x @ w
        d_tiles[tile] += rounded(d, 1, 128) @ w.T
        d_stacks[n, 1, expert] += rounded(x, 128, 1).T @ rounded(d, 128, 1)
    for got, exact in zip(results, expected, strict=True):
        assert_rounded_once(got, exact)
