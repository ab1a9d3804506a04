"""Carries per-parameter options, such as ratios, masks, schedules and rules, from the plain tree to the stacks.

Three kinds of option are known by their form, so that any optimizer may use them. A rule has `for_shape(shape)`. A
schedule is a function of the step, bare or as the field `fn` of a dataclass, as in `jaxmuon.Scheduled`. A value that
waits for its argument's default is a dataclass with the function `given_default`, as `jaxmuon.resolve` leaves it.
"""

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike, PyTree

from pipeline.stacks.storage import Storage
from pipeline.stacks.trees import leaves_by_path

_NUMERIC = numbers.Number | np.generic | np.ndarray | jax.Array


def stack_options(storage: Storage, tree: PyTree) -> Any:
    """The options of each stack, or if the whole of `tree` is one schedule, a schedule of them."""
    if _wraps_schedule(tree):
        return dataclasses.replace(tree, fn=lambda step: stack_options(storage, tree.fn(step)))
    options = leaves_by_path(storage, tree)
    return {
        stack: _for_stack(storage, stack, {path: options[path] for path in storage.members[stack]})
        for stack in storage.shardings(options)
    }


def _for_stack(storage: Storage, stack: str, options: Mapping[str, Any]) -> Any:
    values = list(options.values())
    waiting = [value for value in values if hasattr(value, "given_default")]
    if waiting:
        return dataclasses.replace(waiting[0], given_default=functools.partial(_with_default, storage, stack, options))
    if all(isinstance(value, _NUMERIC) for value in values):
        return _stack_numbers(storage, stack, options)
    # A bare function that the whole stack shares need not be a schedule, and so stays as it is.
    is_shared = all(callable(value) and value == values[0] for value in values)
    if not is_shared and all(isinstance(value, _NUMERIC) or _is_schedule(value) for value in values):
        return _stack_schedules(storage, stack, options)
    return _common_option(storage, options)


def _with_default(storage: Storage, stack: str, options: Mapping[str, Any], default: Any) -> Any:
    filled = {path: x.given_default(default) if hasattr(x, "given_default") else x for path, x in options.items()}
    return _for_stack(storage, stack, filled)


def _stack_numbers(storage: Storage, stack: str, options: Mapping[str, Any]) -> Any:
    """Constants stay in NumPy, so that an optimizer still knows a 0 under `jit`."""
    xp = jnp if any(isinstance(option, Tracer) for option in options.values()) else np
    # An option's axes are its variable's first ones, and NumPy broadcasts the last, hence the transposes.
    transposed = xp.broadcast_arrays(*(xp.asarray(option).T for option in options.values()))
    return storage.arrange(stack, {path: array.T for path, array in zip(options, transposed, strict=True)}, xp)


def _stack_schedules(storage: Storage, stack: str, options: Mapping[str, Any]) -> Any:
    """One schedule of `[stage, slot]` arrays, which is wrapped if any of the stack's was."""

    def at_step(step: ArrayLike) -> Any:
        return _stack_numbers(storage, stack, {path: _value_at(path, x, step) for path, x in options.items()})

    wrapped = [option for option in options.values() if _wraps_schedule(option)]
    return dataclasses.replace(wrapped[0], fn=at_step) if wrapped else at_step


def _value_at(path: str, option: Any, step: ArrayLike) -> Any:
    if not _is_schedule(option):
        return option
    value = option.fn(step) if _wraps_schedule(option) else option(step)
    if not isinstance(value, _NUMERIC):
        raise ValueError(
            f"The schedule of {path} must give a number, but gives {value!r}. For one that gives all parameters' "
            "options, write stack_options(Scheduled(lambda step: resolve(..., pipe.abstract_params())))."
        )
    return value


def _common_option(storage: Storage, options: Mapping[str, Any]) -> Any:
    # An optimizer rule that counts axes from the front would name other axes in a stack. `for_shape` counts back.
    restated = {
        path: option.for_shape(storage.variables[path].shape) if hasattr(option, "for_shape") else option
        for path, option in options.items()
    }
    first, *others = restated
    for path in others:
        if restated[path] != restated[first]:
            raise ValueError(
                f"{first} and {path} share a stack, so their options must agree, but they are {restated[first]} "
                f"and {restated[path]}. To freeze part of a stack, give it a ratio of 0."
            )
    return restated[first]


def _is_schedule(option: Any) -> bool:
    return callable(option) or _wraps_schedule(option)


def _wraps_schedule(option: Any) -> bool:
    is_leaf_dataclass = dataclasses.is_dataclass(option) and jax.tree_util.all_leaves([option])
    return is_leaf_dataclass and callable(getattr(option, "fn", None))
