"""Questions about a traced function, answered through any nesting of `jit`, `remat` and control flow."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, subjaxprs


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The function's equations, and those of all that it calls."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def constants(closed_jaxpr: Any) -> Iterator[Any]:
    """The values that the function, or one that it calls, closes over."""
    yield from closed_jaxpr.consts
    for equation in equations(closed_jaxpr.jaxpr):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for param in jax.tree.leaves(list(equation.params.values())):
            yield from getattr(param, "consts", ())


def flops(jaxpr: Jaxpr) -> int:
    """Counts two FLOPs for each multiply-add of a product, and one for each entry of any other result.

    A scan counts its body once per step, and a conditional counts its most expensive branch.
    """
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        entries = sum(getattr(var.aval, "size", 0) for var in equation.outvars)
        shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in equation.invars]
        bodies = list(jaxprs_in_params(params))
        if bodies:
            total += params.get("length", 1) * max(map(flops, bodies))
        elif name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            total += 2 * entries * math.prod(shapes[0][axis] for axis in contracted)
        elif name == "conv_general_dilated":
            _, *features_and_window = params["dimension_numbers"].rhs_spec
            total += 2 * entries * math.prod(shapes[1][axis] for axis in features_and_window)
        elif name not in ("transpose", "reshape", "convert_element_type"):  # Those cost nothing once fused.
            total += entries
    return total


def reached_outputs(jaxpr: Jaxpr, inputs: Iterable[int]) -> list[bool]:
    """For each output, whether it may depend on one of `inputs`."""
    reached = {id(jaxpr.invars[index]) for index in inputs}
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return [id(var) in reached for var in jaxpr.outvars]


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, the index of the input that it passes on untouched, or None.

    Indices are negative. An equation may have more leading inputs than its body, as `cond` has its predicate, so only
    from the end do the two agree.
    """
    source = {id(var): index for index, var in enumerate(jaxpr.invars, -len(jaxpr.invars))}
    for equation in jaxpr.eqns:
        bodies = [body for body in jaxprs_in_params(equation.params) if len(body.outvars) == len(equation.outvars)]
        for var, *indices in zip(equation.outvars, *map(forwarded_inputs, bodies), strict=True):
            index = indices[0] if len(set(indices)) == 1 else None  # All branches must forward the same input.
            if index is not None and id(equation.invars[index]) in source:
                source[id(var)] = source[id(equation.invars[index])]
    return [source.get(id(var)) for var in jaxpr.outvars]
