"""Per-parameter options: one mechanism for ratios, masks and rules."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from jaxmuon.optim.arrays import ArrayOrShape, Factor
from jaxmuon.optim.boxes import AxisNames, declared_axes
from jaxmuon.optim.checks import check_entries, is_traced
from jaxmuon.optim.paths import closest, leaves_by_path, map_with_path, prefixes
from jaxmuon.optim.routing.auto import AUTO_RULES, AutoRules
from jaxmuon.optim.routing.weight import Unclear, Weight, describe_unclear
from jaxmuon.optim.rules import Rule

PerParameter = Any
"""A single value, a pytree (or prefix) of the parameters, a function from them to such a tree, or `by_path(...)`."""


@dataclasses.dataclass(frozen=True)
class ByPath:
    """What `by_path` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule."""

    globs: tuple[tuple[str, Any], ...]


def by_path(globs: Mapping[str, Any]) -> ByPath:
    """Sets a per-parameter option by globs over paths, such as `{"embed/*": 0.0, "layers/0/*": 0.5}`.

    A path is a leaf's keys joined by `/`, and `*` also matches `/`. The first match wins, and other leaves keep the
    option's default. A glob that matches no leaf is an error.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"head": jnp.zeros(2), "layers": [{"w": jnp.zeros(2)}, {"w": jnp.zeros(2)}]}
        >>> lr_ratio = jaxmuon.by_path({"layers/0/*": 0.0, "layers/*": 0.5})
        >>> jaxmuon.resolve(lr_ratio, params)
        {'head': 1.0, 'layers': [{'w': 0.0}, {'w': 0.5}]}
    """
    return ByPath(tuple(globs.items()))


def resolve(option: PerParameter, params: PyTree, *, default: Any = None) -> PyTree:
    """Spells out a per-parameter option as a tree shaped like `params`, which may be abstract.

    Leaves that no glob of a `by_path` matches get `default`. Without one, they get `auto_rules()` if it holds rules,
    and else 1, which suits a ratio or a mask. So give one for `weight_decay`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"body": {"bias": jnp.zeros(2), "kernel": jnp.zeros((2, 2))}, "head": jnp.zeros(2)}
        >>> jaxmuon.resolve({"body": 0.1, "head": 1.0}, params)
        {'body': {'bias': 0.1, 'kernel': 0.1}, 'head': 1.0}
    """
    holds_rules = isinstance(option, ByPath) and any(isinstance(value, Rule | AutoRules) for _, value in option.globs)
    if default is None:
        default = AUTO_RULES if holds_rules else 1.0
    return resolve_argument("The option", option, params, default)


def resolve_argument(
    name: str, option: PerParameter, params: PyTree, default: Any, declared: Mapping[str, AxisNames] | None = None
) -> PyTree:
    """Like `resolve`, with `name` for the option in errors, and `default` for the leaves that no glob matches.

    `declared` has the leaves' axis names for `auto_rules`, if `params` may have lost their boxes.
    """
    if option is None:
        option = by_path({})
    elif is_function(option):
        option = _call_on_params(name, option, params)
    shapes = {path: jnp.shape(leaf) for path, leaf in leaves_by_path(params).items()}
    if not shapes:
        return params  # `optax.tree_map_params` calls `init` on a placeholder.

    # `optax.masked` replaces parameters with `MaskedNode`, and an option written for the whole tree may name those.
    # `tied` replaces copies with None. A tree may have entries for them, but a glob for copies alone is an error.
    nodes = leaves_by_path(params, is_leaf=lambda node: node is None or isinstance(node, optax.MaskedNode))
    hidden = {path for path, node in nodes.items() if isinstance(node, optax.MaskedNode)}
    if isinstance(option, ByPath):
        values = _match_globs(name, option, shapes, hidden)
    else:
        values = _match_prefixes(name, option, shapes, nodes, hidden)

    values = {path: values.get(path, default) for path in shapes}
    if automatic := {path: value for path, value in values.items() if isinstance(value, AutoRules)}:
        values |= _route(automatic, shapes, declared_axes(params) if declared is None else declared)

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


def given_for(option: PerParameter, path: str, default: Any) -> Any:
    """What an option has for a path that need not be in the tree. A catch-all rule is not meant for any one path."""
    if isinstance(option, ByPath):
        glob, value = next((item for item in option.globs if fnmatch.fnmatchcase(path, item[0])), (None, None))
    elif option is None or is_function(option):
        glob, value = None, None
    else:
        given = leaves_by_path(option)
        glob, value = next(((key or "*", given[key]) for key in prefixes(path) if key in given), (None, None))
    if glob is None:
        return default if isinstance(default, AutoRules) and not is_function(option) else None
    return None if glob == "*" and isinstance(value, Rule) else value


def _route(
    automatic: Mapping[str, AutoRules], shapes: Mapping[str, tuple[int, ...]], declared: Mapping[str, AxisNames]
) -> dict[str, Any]:
    rules = {path: auto.rule(Weight(path, shapes, declared)) for path, auto in automatic.items()}
    if unclear := {path: rule for path, rule in rules.items() if isinstance(rule, Unclear)}:
        if not all(leaf.is_assumed for leaf in unclear.values()):
            raise ValueError(describe_unclear(unclear, shapes))
        warnings.warn(f"{describe_unclear(unclear, shapes)}\nUntil then, each gets the rule above.", stacklevel=2)
        rules |= {path: leaf.readings[0][0] for path, leaf in unclear.items()}
    return rules


def _call_on_params(name: str, option: Any, params: PyTree) -> PyTree:
    if isinstance(option, type):
        raise ValueError(f"{name} is the class {option.__name__}. Write {option.__name__}().")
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


def _match_globs(name: str, option: ByPath, paths: Collection[str], hidden: set[str]) -> dict[str, Any]:
    """Gives each path the value of the first glob that matches it, if any does."""
    values = {}
    for glob, value in option.globs:
        matches = [path for path in paths if fnmatch.fnmatchcase(path, glob)]
        if not matches and not any(_may_match_within(glob, path) for path in hidden):
            module_globs = {f"{prefix}/*" for path in paths for prefix in prefixes(path) if prefix not in (path, "")}
            raise ValueError(
                f"{name} has the glob {glob!r}, which matches no parameter. "
                f"The closest that does is {closest(glob, {*module_globs, *paths})!r}."
            )
        is_shadowed = matches and all(path in values for path in matches)
        if is_shadowed and not hidden and glob != "*":
            warnings.warn(f"{name} has the glob {glob!r}, but earlier ones take all that it matches.", stacklevel=2)
        if isinstance(value, list | tuple):
            value = np.asarray(value)  # One value for the leaf, and not a subtree.
        for path in matches:
            values.setdefault(path, value)
    return values


def _may_match_within(glob: str, node: str) -> bool:
    """Whether `glob` could match a hidden leaf, or a leaf of a hidden subtree."""
    if fnmatch.fnmatchcase(node, glob):
        return True
    # The subtree's keys are unknown, so it is enough that the start of the glob matches the way into it.
    return any(fnmatch.fnmatchcase(f"{node}/", glob[:length]) for length in range(1, len(glob) + 1))


def _match_prefixes(
    name: str, option: PyTree, paths: Collection[str], nodes: Collection[str], hidden: set[str]
) -> dict[str, Any]:
    """Gives each path the entry of `option` at its longest prefix.

    It goes by path and not by tree structure, so that one tree of options fits boxed and unboxed parameters.
    """
    given = leaves_by_path(option)
    known = {prefix for path in nodes for prefix in prefixes(path)}
    if unused := [path for path in given if path not in known and hidden.isdisjoint(prefixes(path))]:
        raise ValueError(f"{name} has an entry for {min(unused)}, which is no parameter.")
    values = {}
    for path in paths:
        prefix = next((prefix for prefix in prefixes(path) if prefix in given), None)
        if prefix is None:
            raise ValueError(f"{name} has no entry for {path}. To set only some parameters, use by_path.")
        values[path] = given[prefix]
    return values
