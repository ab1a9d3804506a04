"""Options by globs over paths."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmuon.optim.base.arrays import Scalar
from jaxmuon.optim.base.checks import check_number
from jaxmuon.optim.base.paths import closest, prefixes


@dataclasses.dataclass(frozen=True)
class ByPath:
    """What `by_path` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule.

    Attributes:
        globs: Each with its value.
        is_ordered: False if they come from a mapping that sorts its keys.
    """

    globs: tuple[tuple[str, Any], ...]
    is_ordered: bool = True


def by_path(globs: Mapping[str, Any] | Any) -> ByPath:
    """Sets a per-parameter option by globs over paths, such as `{"embed/*": 0.0, "layers/0/*": 0.5}`.

    A path is a leaf's keys joined by `/`, and `*` also matches `/`. The first match wins, and other leaves keep the
    option's default. A glob that matches no leaf, or only leaves that earlier ones have taken, is an error.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"head": jnp.zeros(2), "layers": [{"w": jnp.zeros(2)}, {"w": jnp.zeros(2)}]}
        >>> lr_ratio = jaxmuon.by_path({"layers/0/*": 0.0, "layers/*": 0.5})
        >>> jaxmuon.resolve(lr_ratio, params, default=1.0)
        {'head': 1.0, 'layers': [{'w': 0.0}, {'w': 0.5}]}
    """
    # A `ConfigDict` of ml_collections is no `Mapping`, and by default forgets the order in which it was written.
    is_ordered = isinstance(globs, Mapping) or list(globs) != sorted(globs)
    return ByPath(tuple(globs.items()), is_ordered)


def layerwise_decay(decay: Scalar, layers: Sequence[str | Sequence[Any]]) -> ByPath:
    """Ratios that shrink by `decay` with each layer towards the input. The last layer, and all unnamed ones, get 1.

    Args:
        decay: The factor between one layer and the next.
        layers: A glob for each layer, from the input to the output. `(glob, count)` stands for `count` scanned layers,
            on the first axis of the leaves that match.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"embed": jnp.zeros((10, 4)), "blocks": jnp.zeros((2, 4, 4)), "head": jnp.zeros((4, 10))}
        >>> lr_ratio = jaxmuon.layerwise_decay(0.5, ["embed", ("blocks", 2), "head"])
        >>> ratios = jaxmuon.resolve(lr_ratio, params)
        >>> ratios["embed"], ratios["blocks"].tolist(), ratios["head"]
        (0.125, [0.25, 0.5], 1.0)
    """
    check_number("decay", decay)
    if isinstance(layers, str):
        raise ValueError(f"layers must be a list of globs, but is the string {layers!r}.")
    counts = [1 if isinstance(layer, str) else layer[1] for layer in layers]
    layers_above = np.arange(sum(counts))[::-1]
    ratios_by_layer = np.split(float(decay) ** layers_above, np.cumsum(counts)[:-1])
    globs = {}
    for layer, ratios in zip(layers, ratios_by_layer, strict=True):
        if isinstance(layer, str):
            globs[layer] = ratios.item()
        else:
            glob, _ = layer
            globs[glob] = ratios
    return by_path(globs)


def match_globs(name: str, option: ByPath, paths: Collection[str], hidden: Collection[str]) -> dict[str, Any]:
    """Gives each path the value of the first glob that matches it, if any does.

    `hidden` are the nodes that `optax.masked` has emptied, for which a glob may be meant too.
    """
    matches = {glob: [path for path in paths if fnmatch.fnmatchcase(path, glob)] for glob, _ in option.globs}
    globs = option.globs if option.is_ordered else _narrowest_first(name, option, matches)
    values = {}
    free_nodes = list(hidden)
    for glob, value in globs:
        if not matches[glob] and not any(_may_match_within(glob, node) for node in hidden):
            module_globs = {f"{prefix}/*" for path in paths for prefix in prefixes(path) if prefix not in (path, "")}
            raise ValueError(
                f"{name} has the glob {glob!r}, which matches no parameter. "
                f"The closest that does is {closest(glob, {*module_globs, *paths})!r}."
            )
        free_paths = [path for path in matches[glob] if path not in values]
        may_apply = free_paths or any(_may_match_within(glob, node) for node in free_nodes)
        if not may_apply and glob != "*":  # A catch-all need not have anything left to catch.
            raise ValueError(
                f"{name} has the glob {glob!r}, but earlier ones take all that it matches. The first match wins, so "
                "move it to the front, or remove it."
            )
        if isinstance(value, list | tuple):
            value = np.asarray(value)  # One value for the leaf, and not a subtree.
        values |= dict.fromkeys(free_paths, value)
        free_nodes = [node for node in free_nodes if not fnmatch.fnmatchcase(node, glob)]
    return values


def _narrowest_first(name: str, option: ByPath, matches: Mapping[str, list[str]]) -> list[tuple[str, Any]]:
    """A glob that lies within another can only have been meant to come before it. No other overlap has an order."""
    for (first, value), (second, other) in itertools.combinations(option.globs, 2):
        left = set(matches[first])
        right = set(matches[second])
        if left & right and not (left < right or right < left) and not np.array_equal(value, other):
            raise ValueError(
                f"{name} has the globs {first!r} and {second!r}, which both match {min(left & right)}, in a mapping "
                f"that sorts its keys. Give their order in a list: {[{first: value}, {second: other}]}."
            )
    return sorted(option.globs, key=lambda item: (len(matches[item[0]]), item[0] == "*"))


def _may_match_within(glob: str, node: str) -> bool:
    """Whether `glob` could match a hidden leaf, or a leaf of a hidden subtree."""
    if fnmatch.fnmatchcase(node, glob):
        return True
    # The subtree's keys are unknown, so it is enough that the start of the glob matches the way into it.
    return any(fnmatch.fnmatchcase(f"{node}/", glob[:length]) for length in range(1, len(glob) + 1))
