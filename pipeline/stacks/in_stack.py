"""A weight that a layer reads where it lies in its stack, and whose gradient it adds where that lies."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Int, PyTree


class StackAndSlot(NamedTuple):
    """How a weight that is read in place enters its layer's program, as state. Its sink is among the parameters."""

    stack: Array
    slot: Int[Array, ""]
    prepared: PyTree = None


@dataclasses.dataclass(eq=False)
class InStack:
    """What a layer may get as the value of a variable that `Pipeline(in_place=...)` names.

    The compiler copies a slice of a stack before a kernel can read it, and adds the gradient to its stack in a further
    pass. A kernel that takes the whole stack and an index needs neither.

    Attributes:
        stack: The variable is one entry of its leading axes, if it has any. It gets no gradient.
        slot: The flat index of that entry.
        sink: None if the variable is frozen, and else a float32 array that is shaped like the stack and gets the
            gradient. Its value means nothing. The gradients so far are the cotangent of whatever the layer leaves in
            this attribute. So a `jax.custom_vjp` that returns the sink as it is can add to them in place.
        prepared: What the variable's function in `Pipeline(prepare=...)` has made of the stack, if it has one.

    Example:
        A layer that needs no kernel can leave the sink where it is:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import pipeline
        >>> weight = pipeline.InStack(jnp.arange(6.0).reshape(1, 3, 2), jnp.int32(1), sink=jnp.zeros((1, 3, 2)))
        >>> zeros = weight.sink - jax.lax.stop_gradient(weight.sink)  # They carry the gradient.
        >>> (weight.stack + zeros)[0, weight.slot].tolist()
        [2.0, 3.0]
    """

    stack: Array
    slot: Int[Array, ""]
    sink: Array | None
    prepared: PyTree = None
