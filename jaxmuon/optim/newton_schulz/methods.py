"""Chooses how to run the iteration, by shape and by the platform that the program is compiled for."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmuon.optim.base.arrays import MatrixBatch, is_complex
from jaxmuon.optim.base.loops import map_in_chunks
from jaxmuon.optim.newton_schulz.iteration import Iteration
from jaxmuon.optim.newton_schulz.late_kernels import hopper_kernel, tpu_kernel
from jaxmuon.optim.newton_schulz.settings import (
    Coefficients,
    NewtonSchulz,
    is_safe,
    preconditioning_of,
    step_coefficients,
)
from jaxmuon.optim.newton_schulz.symmetric import SymmetricProduct


@dataclasses.dataclass(frozen=True)
class Platform:
    """What suits one kind of device.

    Attributes:
        dtype: The fastest dtype for products.
        min_block: The smallest side of a block that is worth a product of its own.
        chunk_bytes: How much of a batch to iterate on at a time, or None for all of it.
        kernel: Its fused symmetric product, for half precision.
    """

    dtype: DTypeLike
    min_block: int
    chunk_bytes: int | None = None
    kernel: SymmetricProduct | None = None


PLATFORMS = {
    "cpu": Platform(jnp.float32, min_block=256, chunk_bytes=2**17),
    "cuda": Platform(jnp.float16, min_block=1024, kernel=hopper_kernel),
    "tpu": Platform(jnp.bfloat16, min_block=1024, kernel=tpu_kernel),
    "default": Platform(jnp.bfloat16, min_block=1024),
}
MIN_KERNEL_SIDE = 512
_GRIDS = (2, 4)  # A finer grid would save at most a further 13% of the FLOPs, and compile for longer.
_MIN_HALF_PRECISION_SIDE = 128  # Smaller matrices gain little from it, and their rounding errors average out less.


@functools.partial(jax.jit, static_argnums=(1, 2))  # Batches of one shape then share one trace.
def iterate(x: MatrixBatch, settings: NewtonSchulz, on_one_device: bool) -> MatrixBatch:
    """Runs the iteration on float32 or complex64 matrices, in the way that suits the platform.

    Chunks, blocks and kernels are used only `on_one_device`, since slicing a sharded array moves data.
    """
    if is_complex(x):
        in_float32 = choose(dataclasses.replace(settings, dtype=jnp.float32), PLATFORMS["cpu"], x.shape[-2:], False)
        return dataclasses.replace(in_float32, dtype=x.dtype)(x)

    def run(platform: Platform, x: MatrixBatch) -> MatrixBatch:
        iteration = choose(settings, platform, x.shape[-2:], may_slice=on_one_device)
        if platform.chunk_bytes is None or not on_one_device:
            return _apply(iteration, x)
        return _iterate_in_chunks(iteration, x, platform.chunk_bytes)

    branches = {name: functools.partial(run, platform) for name, platform in PLATFORMS.items()}
    return jax.lax.platform_dependent(x, **branches)


def choose(settings: NewtonSchulz, platform: Platform, shape: tuple[int, ...], may_slice: bool = True) -> Iteration:
    """The cheapest safe iteration that `settings` allow, for matrices of one shape."""
    short, long = sorted(shape)
    fastest_safe = platform.dtype if _is_tested(settings, platform.dtype, short) else jnp.float32
    dtype = jnp.dtype(settings.dtype or fastest_safe)

    blocks = 1
    kernel = None
    if settings.method == "auto" and may_slice:
        blocks = max((side for side in _GRIDS if short >= side * platform.min_block), default=1)
        if settings.kernel and short >= MIN_KERNEL_SIDE and dtype != jnp.float32:
            kernel = platform.kernel

    use_gram = settings.method == "gram"
    if settings.method == "auto":
        computed_fraction = 1 / 2 if kernel else (blocks + 1) / (2 * blocks)  # Of a symmetric product.
        # A Gram step saves a symmetric and a full product with X, and adds three symmetric n x n ones.
        saved = long * (1 + computed_fraction)
        added = 3 * computed_fraction * short
        use_gram = saved > added and _is_tested(settings, dtype, short)

    return Iteration(
        _segments(settings, dtype, use_gram), dtype, blocks, settings.eps, kernel, preconditioning_of(settings)
    )


def _is_tested(settings: NewtonSchulz, dtype: DTypeLike, short_side: int) -> bool:
    """Whether tests bound the error of these coefficients, in this dtype and at this size."""
    is_large_enough = short_side >= _MIN_HALF_PRECISION_SIDE or jnp.dtype(dtype) == jnp.float32
    return is_safe(settings, dtype) and is_large_enough


def _segments(settings: NewtonSchulz, dtype: jnp.dtype, use_gram: bool) -> tuple[tuple[Coefficients, ...], ...]:
    """Divides the steps into runs, each of which restarts from X."""
    steps = step_coefficients(settings)
    if not use_gram:
        return tuple((step,) for step in steps)
    # Rounding gives the Gram matrix negative eigenvalues, which grow at every step. Recomputing it from X bounds them.
    errors_grow_slowly = dtype == jnp.float32 or (dtype == jnp.float16 and settings.coefficients == "simple")
    first_length = 2
    later_length = 3 if errors_grow_slowly else 2
    edges = [0, *range(first_length, len(steps), later_length), len(steps)]
    return tuple(steps[start:stop] for start, stop in itertools.pairwise(edges))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _apply(iteration: Iteration, x: MatrixBatch) -> MatrixBatch:
    """Platforms that choose the same iteration, as all do for small matrices, share one trace of it."""
    return iteration(x)


def _iterate_in_chunks(iteration: Iteration, x: MatrixBatch, chunk_bytes: int) -> MatrixBatch:
    def on_chunk(chunk: MatrixBatch) -> MatrixBatch:
        # A batch axis of one slows the CPU's code by up to a quarter.
        return _apply(iteration, chunk[0])[None] if len(chunk) == 1 else _apply(iteration, chunk)

    *_, rows, cols = x.shape
    stack = x.reshape(-1, rows, cols)
    most_that_fit = max(chunk_bytes // (jnp.dtype(jnp.float32).itemsize * rows * cols), 1)
    chunk_size = max(size for size in range(1, most_that_fit + 1) if len(stack) % size == 0)
    return map_in_chunks(on_chunk, stack, chunk_size).reshape(x.shape)
