"""Causal attention a block of queries at a time, so that its memory grows with the sequence and not with the square."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxmuon.models.blocks import map_blocks

Mask = Bool[Array, "#batch query key"]
Heads = Float[Array, "batch seq heads dim"]

QUERY_BLOCK = 256
# A band of queries leaves out the keys after its end. Four do 62.5% of the square's work, and each is compiled apart.
_BANDS = 4
BAND_UNIT = 64


def map_queries(fn: Callable[[PyTree, PyTree, Mask], PyTree], queries: PyTree, keys: PyTree) -> PyTree:
    """`fn(queries, keys, causal_mask)`, for a function that treats each query alone. Axis 1 is the sequence."""
    length = jax.tree.leaves(queries)[0].shape[1]
    width = BAND_UNIT * -(-length // (BAND_UNIT * _BANDS))

    def run_block(rows: tuple[Array, PyTree], keys: PyTree) -> PyTree:
        positions, queries = rows
        return fn(queries, keys, positions[..., None] >= jnp.arange(jax.tree.leaves(keys)[0].shape[1]))

    # `map_blocks` recomputes only where it loops, and a band of one block must not be saved either.
    run = jax.checkpoint(run_block) if width <= QUERY_BLOCK < length else run_block

    def run_band(start: int) -> PyTree:
        rows = jax.tree.map(lambda x: x[:, start : start + width], (jnp.arange(length)[None], queries))
        return map_blocks(run, rows, jax.tree.map(lambda x: x[:, : start + width], keys), QUERY_BLOCK)

    return jax.tree.map(lambda *bands: jnp.concatenate(bands, axis=1), *map(run_band, range(0, length, width)))


def attend(
    queries: Heads, keys: Heads, values: Heads, mask: Mask, scale: float
) -> tuple[Heads, Float[Array, "batch heads query key"]]:
    """Returns the mixed values, and the float32 weights. A run of query heads may share each key and value head."""
    (batch, length, heads, _), groups = queries.shape, keys.shape[2]
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    logits = jnp.matmul(queries.reshape(batch, groups, -1, keys.shape[-1]), keys.mT, preferred_element_type=jnp.float32)
    logits = scale * logits.reshape(batch, heads, length, -1)
    weights = _softmax(logits + jnp.where(mask[:, None], 0, -jnp.inf))  # A sum leaves no mask to save.
    mixed = weights.astype(values.dtype).reshape(batch, groups, -1, values.shape[2]) @ values
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2), weights


@jax.custom_jvp
def _softmax(logits: Float[Array, "*rows key"]) -> Float[Array, "*rows key"]:
    """Its gradient needs only its result, which is saved anyway. JAX's would save the exponentials too."""
    return jax.nn.softmax(logits)


_softmax.defjvps(lambda tangent, weights, _: weights * (tangent - jnp.sum(weights * tangent, -1, keepdims=True)))
