"""Per-parameter options: one mechanism for ratios, masks and rules."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxmuon.optim.paths import leaves_by_path, map_with_path
from jaxmuon.optim.routing import AutoRules, auto_rules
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
    """
    return ByPath(tuple(globs.items()))


def resolve(option: PerParameter, params: PyTree) -> PyTree:
    """Spells out a per-parameter option as a tree shaped like `params`, which may be abstract.

    Leaves that no glob of a `by_path` matches get `auto_rules()` if it holds rules, and else 1: the default ratio,
    and as a mask, true.
    """
    holds_rules = isinstance(option, ByPath) and any(isinstance(value, Rule | AutoRules) for _, value in option.globs)
    return resolve_argument("The option", option, params, default=auto_rules() if holds_rules else 1.0)


def resolve_argument(name: str, option: PerParameter, params: PyTree, default: Any) -> PyTree:
    """`resolve` for an argument whose name and default are known."""
    if callable(option) and jax.tree_util.all_leaves([option]):
        option = option(params)
    shapes = {path: jnp.shape(leaf) for path, leaf in leaves_by_path(params).items()}
    values = _match_globs(name, option, shapes) if isinstance(option, ByPath) else _match_prefixes(name, option, shapes)

    def value_for(path: str, _: Any) -> Any:
        value = values.get(path, default)
        if isinstance(value, AutoRules):
            value = value.rule(path, shapes)
        try:
            return value.for_shape(shapes[path]) if isinstance(value, Rule) else value
        except ValueError as error:
            raise ValueError(f"{name} of {path}: {error}") from None

    return map_with_path(value_for, params)


def over_leading_axes(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Lines a ratio or mask up with the leading axes of a parameter. Broadcasting would use the trailing ones."""
    array = jnp.asarray(value)
    if array.shape != shape[: array.ndim]:
        raise ValueError(f"{name} has shape {array.shape}, which is not the leading axes of its parameter's {shape}.")
    return jnp.expand_dims(array, range(array.ndim, len(shape)))


def _match_globs(name: str, option: ByPath, paths: Collection[str]) -> dict[str, Any]:
    values = {}
    for glob, value in option.globs:
        matches = [path for path in paths if fnmatch.fnmatchcase(path, glob)]
        if not matches:
            raise ValueError(f"{name} has the glob {glob!r}, which matches no parameter.{_hint(glob, paths)}")
        values = dict.fromkeys(matches, value) | values
    return values


def _match_prefixes(name: str, option: PyTree, paths: Collection[str]) -> dict[str, Any]:
    # By path and not by tree structure, so that one tree of options fits boxed and unboxed parameters.
    given = leaves_by_path(option)
    prefixes = {}
    for path in paths:
        prefix = path
        while prefix and prefix not in given:
            prefix = prefix.rpartition("/")[0]
        if prefix not in given:
            raise ValueError(f"{name} has no entry for {path}. To set only some parameters, use by_path.")
        prefixes[path] = prefix
    for unused in sorted(given.keys() - {"", *prefixes.values()}):
        raise ValueError(f"{name} has an entry for {unused}, which is no parameter.")
    return {path: given[prefix] for path, prefix in prefixes.items()}


def _hint(glob: str, paths: Collection[str]) -> str:
    modules = {f"{path[:end]}/*" for path in paths for end, letter in enumerate(path) if letter == "/"}
    closest = difflib.get_close_matches(glob, [*modules, *paths], n=1, cutoff=0)
    return f" The closest that does is {closest[0]!r}." if closest else ""
