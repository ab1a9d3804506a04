"""Shapes must be static, so each of a token's choices of an expert gets a slot in a buffer of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Num

Rows = Num[Array, "tokens hidden"]
Buffer = Num[Array, "slots hidden"]
Choices = Int[Array, "tokens chosen"]
Gates = Float[Array, "tokens chosen"]


class Slots(NamedTuple):
    """The slot of each choice, and the flat choice in each slot. An index past the end stands for none."""

    of_choice: Choices
    choice: Int[Array, " slots"]


def rank(groups: Choices, count: int) -> tuple[Choices, Int[Array, " count"]]:
    """Each choice's place when all are sorted by group, and the size of each group below `count`."""
    flat = groups.ravel()
    order = jnp.argsort(flat)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    starts = jnp.searchsorted(flat[order], jnp.arange(count + 1), method="compare_all")
    return places.reshape(groups.shape), jnp.diff(starts)


def assign(slot_of_choice: Choices, slots: int) -> Slots:
    choices = slot_of_choice.size
    empty = jnp.full_like(slot_of_choice, choices, shape=slots)
    return Slots(slot_of_choice, empty.at[slot_of_choice.ravel()].set(jnp.arange(choices), mode="drop"))


@jax.custom_vjp
def dispatch(x: Rows, slots: Slots) -> Buffer:
    """Copies each token into its choices' slots."""
    return _take(x, slots.choice // slots.of_choice.shape[1])


@jax.custom_vjp
def combine(buffer: Buffer, slots: Slots) -> Rows:
    """Sums each token's slots."""
    return _take(buffer, slots.of_choice).sum(1, dtype=jnp.float32).astype(buffer.dtype)


# Each is the other's transpose. JAX would derive scatter-adds, which are slower than gathers and not deterministic.
dispatch.defvjp(lambda x, slots: (dispatch(x, slots), slots), lambda slots, d: (combine(d, slots), None))
combine.defvjp(lambda buffer, slots: (combine(buffer, slots), slots), lambda slots, d: (dispatch(d, slots), None))


def per_slot(gates: Gates, slots: Slots) -> Float[Array, "slots 1"]:
    return dispatch(gates.reshape(-1, 1), slots._replace(of_choice=slots.of_choice.reshape(-1, 1)))


def _take(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="fill", fill_value=0)
