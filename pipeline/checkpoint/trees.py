"""Saves a tree that holds stacks as its devices hold it, and restores it into any layout."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree
from orbax.checkpoint import v1 as ocp

from pipeline.checkpoint.parts import (
    UNSTACKED,
    Parts,
    join_parts,
    leading_axes,
    members_of,
    slot_of,
    split_into_parts,
    with_shardings,
)
from pipeline.checkpoint.paths import check_path, storage_path
from pipeline.checkpoint.shards import Slices, assemble
from pipeline.checkpoint.stored_stack import StoredStack, chunks_by_weight
from pipeline.stacks.layers import Role
from pipeline.stacks.storage import Place, Storage
from pipeline.stacks.trees import check_layout, renamed


def save(storage: Storage, path: str | os.PathLike[str], tree: PyTree) -> None:
    folder = _folder(path)
    if folder.exists():
        raise ValueError(f"{folder} exists already. Save each step in a folder of its own.")
    _with_shardings(storage, tree)  # Refuses what could not be restored.
    context: Any = ocp.Context()
    context.array.saving.scoped_storage_options_creator = chunks_by_weight(storage.places)
    places: Any = {name: place._asdict() for name, place in storage.places.items()}
    # Orbax refuses, over several processes, an array that is on one device, as a count may be.
    parts = split_into_parts(jax.tree.map(functools.partial(_on_mesh, storage), tree), storage.members)
    with context:
        ocp.save(str(folder), parts, custom_metadata={"places": places})


def restore(storage: Storage, path: str | os.PathLike[str], like: PyTree, same_layout: bool) -> PyTree:
    folder = _folder(path)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    target = _with_shardings(storage, like)
    metadata: Any = ocp.metadata(str(folder))
    if "places" not in (metadata.custom_metadata or {}):
        return _restore_without_places(storage, folder, target, same_layout)
    stored = _Stored(folder, metadata.metadata, metadata.custom_metadata["places"])
    return join_parts(stored.read(split_into_parts(target, storage.members), storage), like, storage.members)


class _Stored:
    """What `save` wrote."""

    def __init__(self, folder: Path, parts: Parts, places: Mapping[str, Mapping[str, Any]]) -> None:
        self._folder = folder
        self._parts = parts
        self._places = {path: Place(**place) for path, place in places.items()}
        self._members = members_of(self._places)

    def read(self, wanted: Parts, storage: Storage) -> Parts:
        self._check(wanted, storage)
        members = members_of(storage.places)
        whole: Parts = {}
        moved: Parts = {}
        for part, targets in wanted.items():
            for name, target in targets.items():
                if part == UNSTACKED or self._is_as_stored(part, name, target, members[name]):
                    whole.setdefault(part, {})[name] = target
                else:
                    moved.setdefault(part, {})[name] = self._rearranged(part, target, members[name])
        context: Any = ocp.Context()
        context.pytree.loading.partial_load = True
        with context:
            loaded: Any = ocp.load(str(self._folder), whole) if whole else {}
        return {part: loaded.get(part, {}) | moved.get(part, {}) for part in wanted}

    def _check(self, wanted: Parts, storage: Storage) -> None:
        """A part may be left out as a whole, as the optimizer's state is for inference."""
        stored = _shapes(self._parts, self._places)
        needed = _shapes(wanted, storage.places)
        for part, name in needed | {key: None for key in stored if key[0] in wanted and key[0] != UNSTACKED}:
            before, now = (shapes.get((part, name), "absent") for shapes in (stored, needed))
            if before != now:
                raise ValueError(f"{name} in {part} is {now}, but {before} in {self._folder}.")

    def _is_as_stored(self, part: str, name: str, target: Any, members: Mapping[str, Place]) -> bool:
        return self._members.get(name) == members and self._parts[part][name].shape == target.shape

    def _rearranged(self, part: str, target: jax.ShapeDtypeStruct, members: Mapping[str, Place]) -> Array:
        """Each process reads only its devices' shards of their own layers, a weight at a time."""
        if target.ndim < leading_axes(next(iter(members.values()))):  # A placeholder.
            return jnp.zeros(target.shape, target.dtype, device=target.sharding)
        open_stack = functools.cache(functools.partial(StoredStack, self._folder, part))

        def read(path: str, index: Slices) -> Any:
            place = self._places[path]
            return open_stack(place.stack, leading_axes(place)).read(slot_of(place), index)

        return assemble(target, members, read)


def _shapes(parts: Parts, places: Mapping[str, Place]) -> dict[tuple[str, str], object]:
    """By part and plain path, and so the same in any layout. Orbax checks the arrays that are no stacks."""
    shapes: dict[tuple[str, str], object] = {(UNSTACKED, name): "an array" for name in parts.get(UNSTACKED, {})}
    for part, stacks in parts.items():
        for path, place in places.items():
            if place.stack in stacks:
                shapes[part, path] = tuple(stacks[place.stack].shape[leading_axes(place) :])
    return shapes


def _restore_without_places(storage: Storage, folder: Path, target: PyTree, same_layout: bool) -> PyTree:
    if not same_layout:
        raise ValueError(
            f"{folder} was not written by Pipeline.save, so it does not say where its layers are. Restore it into a "
            "pipeline with the mesh, layout and chunks_per_stage that it was saved from, with same_layout=True."
        )
    bare_names = {name: bare for bare, name in storage.names_by_bare_name.items()}
    return renamed(ocp.load(str(folder), renamed(target, bare_names)), storage.names_by_bare_name)


def _with_shardings(storage: Storage, tree: PyTree) -> PyTree:
    check_layout(storage, tree)
    stacks = storage.abstract(Role.PARAM) | storage.abstract(Role.STATE)
    abstract = jax.eval_shape(lambda tree: tree, jax.tree.map(lambda x: 0 if _stays_on_host(x) else x, tree))
    sharded = with_shardings(abstract, stacks, storage.places, storage.mesh)
    return jax.tree.map(lambda leaf, target: np.asarray(leaf) if _stays_on_host(leaf) else target, tree, sharded)


def _stays_on_host(leaf: Any) -> bool:
    """JAX would cut a Python or NumPy number, such as a count of tokens, to 32 bits."""
    is_number = isinstance(leaf, int | float | np.generic | np.ndarray)
    return is_number and (np.ndim(leaf) == 0 or np.asarray(leaf).dtype in (np.int64, np.uint64))


def _on_mesh(storage: Storage, leaf: Any) -> Array | np.ndarray:
    if _stays_on_host(leaf):
        return np.asarray(leaf)
    if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
        return leaf
    return jax.device_put(leaf, NamedSharding(storage.mesh, PartitionSpec()))


def _folder(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise ValueError(f"{path} is a URL, but a pipeline's checkpoint needs a folder. Mount the bucket.")
    folder = Path(path).expanduser()
    check_path(folder)
    return storage_path(folder)
