"""Per-parameter options: one mechanism for ratios, masks and rules."""

import fnmatch
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from jaxmuon.optim.base.arrays import ArrayOrShape, Factor
from jaxmuon.optim.base.boxes import AxisNames, declared_axes
from jaxmuon.optim.base.checks import check_entries, is_traced
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path, prefixes
from jaxmuon.optim.base.rules import Rule
from jaxmuon.optim.options.deferred import Default
from jaxmuon.optim.options.from_config import as_option
from jaxmuon.optim.options.globs import ByPath, by_path, match_globs
from jaxmuon.optim.options.stacks import STACK_ADVICE, are_stacks
from jaxmuon.optim.routing.auto import AUTO_RULES, AutoRules
from jaxmuon.optim.routing.copies import hidden_copies
from jaxmuon.optim.routing.trees import route

PerParameter = Any
"""A single value, a pytree (or prefix) of the parameters, a function from them to such a tree, or globs."""


def resolve(option: PerParameter, params: PyTree, *, default: Any = None) -> PyTree:
    """Spells out a per-parameter option as a tree shaped like `params`, which may be abstract.

    Leaves that no glob matches get `default`. Without one, they get `auto_rules()` if the option holds rules, and else
    a placeholder, for which the argument that gets the tree puts its own default.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"body": {"bias": jnp.zeros(2), "kernel": jnp.zeros((2, 2))}, "head": jnp.zeros(2)}
        >>> jaxmuon.resolve({"body": 0.1, "head": 1.0}, params)
        {'body': {'bias': 0.1, 'kernel': 0.1}, 'head': 1.0}
        >>> jaxmuon.resolve({"*/bias": 0.0}, params)
        {'body': {'bias': 0.0, 'kernel': Default()}, 'head': Default()}
    """
    option = as_option("The option", option)
    holds_rules = isinstance(option, ByPath) and any(isinstance(value, Rule | AutoRules) for _, value in option.globs)
    if default is None:
        default = AUTO_RULES if holds_rules else Default()
    return resolve_argument("The option", option, params, as_option("default", default))


def resolve_argument(
    name: str,
    option: PerParameter,
    params: PyTree,
    default: Any,
    declared: Mapping[str, AxisNames] | None = None,
    is_symmetric: bool = False,
) -> PyTree:
    """Like `resolve`, with `name` for the option in errors, and `default` for the leaves that no glob matches.

    The last two arguments are for `auto_rules`: the leaves' axis names, if `params` may have lost their boxes, and
    whether the optimizer scales a matrix and its transpose alike.
    """
    shapes = {path: jnp.shape(leaf) for path, leaf in leaves_by_path(params).items()}
    if option is None:
        option = by_path({})
    elif is_function(option):
        option = _call_on_params(name, option, params)
    option = as_option(name, option)
    if not shapes:
        return params  # `optax.tree_map_params` calls `init` on a placeholder.

    # `optax.masked` replaces parameters with `MaskedNode`, and an option written for the whole tree may name those.
    # `tied` replaces copies with None. A tree may have entries for them, but a glob for copies alone is an error.
    nodes = leaves_by_path(params, is_leaf=lambda node: node is None or isinstance(node, optax.MaskedNode))
    hidden = {path for path, node in nodes.items() if isinstance(node, optax.MaskedNode)}
    if isinstance(option, ByPath):
        given = match_globs(name, option, shapes, hidden)
    else:
        given = _match_prefixes(name, option, shapes, nodes, hidden)
    values = {path: _with_default(as_option(name, given.get(path, default)), default) for path in shapes}
    if any(isinstance(value, Rule | AutoRules) for value in values.values()):
        declared = declared_axes(params) if declared is None else declared
        values = route(values | _given_for_copies(option), params, declared, is_symmetric)

    def value_for(path: str, _: Any) -> Any:
        value = values[path]
        try:
            return value.for_shape(shapes[path]) if isinstance(value, Rule) else value
        except ValueError as error:
            raise ValueError(f"{name} of {path}: {error}") from None

    return map_with_path(value_for, params)


def resolve_factors(name: str, factors: PerParameter, params: PyTree, default: int | float = 1.0) -> PyTree:
    """Checks a per-parameter ratio or mask, and returns arrays that broadcast against the parameters."""

    def over_leading_axes(path: str, param: ArrayOrShape, factor: Any) -> Factor:
        check_entries(f"{name} of {path}", factor)
        # Constants stay in NumPy, so that a 0 is still known under `jit`.
        array = factor.astype(jnp.float32) if is_traced(factor) else np.asarray(factor, np.float32)
        shape = jnp.shape(param)
        if array.shape != shape[: array.ndim]:
            raise ValueError(
                f"{name} must be one number for each weight or each of its layers, but {name} of {path} has shape "
                f"{array.shape}, not the leading axes of {shape}."
            )
        trailing_ones = (1,) * (len(shape) - array.ndim)
        return array.reshape(array.shape + trailing_ones)

    return map_with_path(over_leading_axes, params, resolve_argument(name, factors, params, default))


def is_function(option: PerParameter) -> bool:
    """A tree, such as an Equinox module, may be callable too, and is no function here."""
    return callable(option) and (jax.tree_util.all_leaves([option]) or isinstance(option, jax.tree_util.Partial))


def takes_trees(fn: Callable[[Any], Any]) -> bool:
    """Whether it maps an empty tree to an empty tree, as most functions of the parameters do, and no schedule."""
    try:
        return not jax.tree.leaves(fn({}))
    except Exception:  # Whatever a schedule makes of a dictionary.
        return False


def is_schedule(fn: Callable[[Any], Any], params: PyTree) -> bool:
    """Whether it takes a step, and does not map these parameters to a tree."""
    if takes_trees(fn) or not takes_a_step(fn):
        return False
    try:
        return jax.tree_util.all_leaves([fn(params)])
    except Exception:  # Whatever a schedule makes of a tree.
        return True


def _given_for_copies(option: PerParameter) -> dict[str, Any]:
    """What an option has for each of the copies that `tied` hides. A catch-all is not meant for any one of them."""
    copies = hidden_copies()
    if not copies:
        return {}
    if isinstance(option, ByPath):
        entries = [(glob, value) for glob, value in option.globs if glob != "*"]
        return {path: next((x for glob, x in entries if fnmatch.fnmatchcase(path, glob)), None) for path in copies}
    given = leaves_by_path(option)
    return {path: next((given[key] for key in prefixes(path) if key and key in given), None) for path in copies}


def _with_default(value: Any, default: Any) -> Any:
    return value.given_default(default) if isinstance(value, Default) else value


def _call_on_params(name: str, option: Any, params: PyTree) -> PyTree:
    if isinstance(option, type):
        raise ValueError(f"{name} is the class {option.__name__}. Write {option.__name__}().")
    if are_stacks(params):
        raise ValueError(
            f"{name} is a function, which would take a stack's two first axes for a weight's. {STACK_ADVICE}"
        )
    try:
        return option(params)
    except TypeError as error:
        if takes_trees(option) or not takes_a_step(option):
            raise  # The function's own fault.
        raise ValueError(
            f"{name} is a function, but does not take the parameters. For ratios by step, use Scheduled(fn)."
        ) from error


def takes_a_step(fn: Callable[[Any], Any]) -> bool:
    try:
        fn(np.int32(0))
    except Exception:  # The caller reports the first error.
        return False
    return True


def _match_prefixes(
    name: str, option: PyTree, paths: Collection[str], nodes: Collection[str], hidden: set[str]
) -> dict[str, Any]:
    """Gives each path the entry of `option` at its longest prefix.

    It goes by path and not by tree structure, so that one tree of options fits boxed and unboxed parameters.
    """
    given = _entries(option, paths)
    known = {prefix for path in nodes for prefix in prefixes(path)}
    unused = [path for path in given if path not in known and hidden.isdisjoint(prefixes(path))]
    if unused:
        raise ValueError(f"{name} has an entry for {min(unused)}, which is no parameter.")
    values = {}
    for path in paths:
        prefix = next((prefix for prefix in prefixes(path) if prefix in given), None)
        if prefix is None:
            raise ValueError(
                f"{name} has no entry for {path}. To set only some parameters, use by_path, or keys that hold a *."
            )
        values[path] = given[prefix]
    return values


def _entries(option: PyTree, paths: Collection[str]) -> dict[str, Any]:
    """The leaves of `option` by path. A list of numbers for one parameter has an entry for each of its layers."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(entry, numbers.Number) for entry in node)

    def as_array(path: str, node: Any) -> Any:
        return np.asarray(node) if is_numbers(node) and path in paths else node

    return leaves_by_path(map_with_path(as_array, option, is_leaf=is_numbers))
