"""Rounds to FP8 (E4M3) with a scale for each block of a matrix, as DeepSeek-V3 does (arXiv 2412.19437).

Scales are powers of two. A value is then rounded alike in whatever block it lies, unless it is 2^15 times smaller than
that block's largest. So rounding twice loses next to nothing, and a layout hardly changes the result.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

BLOCK = 128
Block = tuple[int, int]
ALONG_ROWS, ALONG_COLUMNS, SQUARES = (1, BLOCK), (BLOCK, 1), (BLOCK, BLOCK)

_E4M3 = jnp.float8_e4m3fn
_LARGEST = float(jnp.finfo(_E4M3).max)
_MANTISSA_BITS = jnp.finfo(jnp.float32).nmant


class Rounded(NamedTuple):
    """A matrix as bytes, which any collective moves and no gradient reaches. Bytes that are all 0 stand for zeros.

    Attributes:
        bits: Each entry, over its block's scale.
        exponents: Each block's scale, as the exponent of a float32.
    """

    bits: UInt8[Array, "*batch _rows _columns"]
    exponents: UInt8[Array, "*batch _row_blocks _column_blocks"]

    @classmethod
    def of(cls, x: Float[Array, "*batch rows columns"], block: Block) -> Self:
        """The last blocks may be smaller. What is not finite becomes NaN."""
        x = jax.lax.stop_gradient(x)
        least_scale = _largest_by_block(jnp.abs(x), block).astype(jnp.float32) / _LARGEST
        rounded_up = jax.lax.bitcast_convert_type(least_scale, jnp.uint32) + (2**_MANTISSA_BITS - 1)
        exponents = jnp.clip(rounded_up >> _MANTISSA_BITS, 1, 253).astype(jnp.uint8)
        inverse_scales = _power_of_two(254 - exponents)
        values = (x * _for_each_entry(inverse_scales, block, x.shape)).astype(_E4M3)
        return cls(_row_major(jax.lax.bitcast_convert_type(values, jnp.uint8)), _row_major(exponents))

    @property
    def values(self) -> Float[Array, "*batch _rows _columns"]:
        return jax.lax.bitcast_convert_type(self.bits, _E4M3)

    @property
    def scales(self) -> Float[Array, "*batch _row_blocks _column_blocks"]:
        return _power_of_two(self.exponents)

    def transposed(self) -> "Rounded":
        return Rounded(self.bits.mT, self.exponents.mT)

    def widened(self, block: Block, dtype: DTypeLike) -> Float[Array, "*batch _rows _columns"]:
        """It is exact, in bfloat16 too."""
        return (self.values.astype(jnp.float32) * _for_each_entry(self.scales, block, self.bits.shape)).astype(dtype)


class Activations(NamedTuple):
    """Rows on their way to a product.

    If they are `rounded`, which is `ALONG_ROWS`, the product reads only that. `exact` then serves to get the gradient,
    and the compiler drops whatever is done to it in the forward pass.
    """

    exact: Float[Array, "*rows width"]
    rounded: Rounded | None = None

    @classmethod
    def of(cls, x: Float[Array, "*rows width"], *, in_float8: bool) -> Self:
        return cls(x, Rounded.of(x, ALONG_ROWS) if in_float8 else None)


def _power_of_two(exponents: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.uint32) << _MANTISSA_BITS, jnp.float32)


def _largest_by_block(x: Array, block: Block) -> Array:
    *batch, rows, columns = x.shape
    height = min(block[0], rows)
    width = min(block[1], columns)
    padded = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -rows % height), (0, -columns % width)])
    return padded.reshape(*batch, padded.shape[-2] // height, height, -1, width).max((-3, -1))


def _for_each_entry(by_block: Array, block: Block, shape: tuple[int, ...]) -> Array:
    *_, rows, columns = shape
    by_row = jnp.repeat(by_block, min(block[0], rows), axis=-2)
    return jnp.repeat(by_row, min(block[1], columns), axis=-1)[..., :rows, :columns]


def _row_major(x: Array) -> Array:
    """FP8 products want their summed axis last. XLA would get that by transposing a weight's whole stack each time."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
