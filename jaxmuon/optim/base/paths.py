"""Names for the leaves of a parameter tree, the same for plain dicts, Linen and NNX."""

import difflib
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
from jaxtyping import PyTree

_BOX_KEY = jax.tree_util.GetAttrKey("value")


def _path(keys: tuple[Hashable, ...]) -> str:
    # Flax boxes a leaf as `.value`, and `nnx.Optimizer` shows that box to `init` but not to `update`.
    unboxed = keys[:-1] if keys and keys[-1] == _BOX_KEY else keys
    return jax.tree_util.keystr(unboxed, simple=True, separator="/")


def leaves_by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Returns each leaf under its keys joined by `/`."""
    leaves = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        path = _path(keys)
        if path in leaves:
            raise ValueError(f"Two leaves have the path {path}. Rename the key that contains a slash.")
        leaves[path] = leaf
    return leaves


def map_with_path(
    fn: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Like `jax.tree.map`, but `fn` takes the leaf's path first."""
    return jax.tree.map_with_path(lambda keys, *leaves: fn(_path(keys), *leaves), tree, *rest, is_leaf=is_leaf)


def replace_leaves(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """`tree`, with the leaves at these paths replaced."""
    return map_with_path(lambda path, leaf: leaves.get(path, leaf), tree)


def prefixes(path: str) -> list[str]:
    """Longest first: "a/b" gives "a/b", "a" and the empty path."""
    keys = path.split("/")
    return ["/".join(keys[:length]) for length in range(len(keys), -1, -1)]


def closest(text: str, paths: Collection[str]) -> str:
    """The path that a misspelt one most likely meant."""
    matches = difflib.get_close_matches(text, paths, n=1, cutoff=0)
    return matches[0] if matches else ""
