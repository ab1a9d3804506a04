"""Reads a checkpoint of any format version, into any layout."""

import contextlib
import functools
import hashlib
import json
import re
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from jaxmuon.io.buckets import download, files_in, scratch_folder
from jaxmuon.training.checkpoint.checksums import MODULUS, checksums, host_checksum, slot_checksums
from jaxmuon.training.checkpoint.failures import one_line, without_orbax_logs
from jaxmuon.training.checkpoint.manifest import damaged, read_manifest
from jaxmuon.training.checkpoint.storage import needs_staging, wait_for_all_processes
from jaxmuon.training.migrate import V1_COUNT, V1_PARTS
from jaxmuon.training.run_folder import NEW_FOLDER
from jaxmuon.training.state import AVERAGE, MODEL_PARTS, StateSpec, TrainState, from_parts, to_parts
from pipeline import Place
from pipeline.checkpoint.parts import UNSTACKED, Parts, Slot, leading_axes, members_of, slot_of
from pipeline.checkpoint.paths import check_path, storage_path
from pipeline.checkpoint.shards import Slices, assemble
from pipeline.checkpoint.stored_stack import StoredStack

_NO_FAULT_OF_THE_FILES = re.compile("Permission denied|Too many open files|Out of memory|Unable to allocate")


class CheckpointReader:
    """One finished checkpoint. Reading it changes nothing, so a live run's may be read too."""

    def __init__(self, path: Path) -> None:
        self.path = storage_path(path)
        self.step = int(path.name)
        self._files = self.path
        if needs_staging(path):
            scratch = scratch_folder(path)
            weakref.finalize(self, scratch.cleanup)
            self._files = Path(scratch.name)
            for name, file in files_in(path).items():
                download(file, self._files / name)
        with self._reading():
            metadata: Any = ocp.metadata(str(self._files))
        self.manifest = read_manifest(metadata.custom_metadata, self.path)
        self._places = {path: Place(**place) for path, place in self.manifest.places.items()}
        self._members = members_of(self._places)
        self._is_v1 = self.manifest.format_version == 1
        self._stored: Parts = dict(metadata.metadata or {})
        if self._is_v1:
            current = {old: new for new, old in V1_PARTS.items()}
            self._stored = {current.get(part, part): stacks for part, stacks in self._stored.items()}
            self._stored[UNSTACKED] = {V1_COUNT: jax.ShapeDtypeStruct((), np.int32)}
        elif _names(self._stored) != _names(self.manifest.checksums or {}):
            check_path(self._files)
            raise damaged(self.path, "It does not have the arrays that its manifest lists.")

    @property
    def has_average(self) -> bool:
        return AVERAGE in self._stored

    @property
    def identity(self) -> str:
        """What tells its weights from any others."""
        manifest = self.manifest
        facts = [manifest.checksums, manifest.updates, manifest.base and manifest.base["digest"]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def check_has_average(self) -> None:
        if not self.has_average:
            raise ValueError(
                f"{self.path} has no average of its weights, as its run had no optimizer.ema. Leave --ema out."
            )

    def weights(self, *, ema: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """Each variable of the model by its path, read one at a time.

        A checksum covers a whole stack, so damage is raised after the stack's last weight. Trust none until the end.
        """
        for part in (AVERAGE if ema else "params", "model_state"):
            for stack in self._stored.get(part, {}):
                paths = {slot_of(place): path for path, place in self._members[stack].items()}
                stored = self._open(part, stack)
                checksum = 0
                for position, slot in enumerate(self._slots(part, stack)):
                    with self._reading():
                        weight = stored.read(slot)
                    checksum += host_checksum(weight, position)
                    if slot in paths:  # Or it is padding.
                        yield paths[slot], weight
                    del weight  # Before the next is read.
                self._check(part, stack, checksum)

    def check_matches(self, spec: StateSpec, is_own: bool = True) -> None:
        """A model's or an optimizer's code may have changed though the config has not."""
        advice = NEW_FOLDER if is_own else "or to take the weights alone, export that run and set model.pretrained."
        always_trained = self.manifest.moments_since.keys() & spec.moments_since.keys()
        stored = _variable_types(self._stored, self._places, always_trained)
        wanted = _variable_types(to_parts(spec.abstract), spec.places, always_trained)
        self._check_rules(stored, wanted, always_trained)
        for name in stored | wanted:
            before = stored.get(name, "absent")
            now = wanted.get(name, "absent")
            if before != now:
                raise ValueError(f"{name} is {now}, but {before} in {self.path}. Undo that change, {advice}")

    def _check_rules(self, stored: Mapping[str, str], wanted: Mapping[str, str], paths: Collection[str]) -> None:
        """A later release may choose another rule for a weight that declares none. Its second moment tells which."""
        kept = {}
        for path in sorted(paths):
            if any(f"{path} in optimizer/muon/mu" not in types for types in (stored, wanted)):
                continue  # It is another optimizer altogether.
            weight = f"{path} in params"
            moment = f"{path} in optimizer/muon/nu"
            before, now = (_rule_with(types.get(moment), types.get(weight)) for types in (stored, wanted))
            if before != now:
                kept[path] = before
        if kept:
            raise ValueError(
                f"{min(kept)} now has another rule than in {self.path}, whose moments would not fit it. To go on as "
                f"before, set 'optimizer.rules={json.dumps(kept)}'."
            )

    def restore(self, spec: StateSpec) -> TrainState:
        """The state in the layout of `spec`. The moments of a weight that was frozen mean nothing.

        An average that the checkpoint lacks begins at its weights.
        """
        abstract = spec.abstract if self.has_average else spec.abstract._replace(average=None)
        state = from_parts(self._restore_parts(to_parts(abstract), members_of(spec.places)), abstract)
        if spec.abstract.average and not self.has_average:
            return state._replace(average=jax.device_put(state.params, may_alias=False))
        return state

    def restore_model(self, spec: StateSpec, *, ema: bool = False) -> TrainState:
        """The same with no optimizer state, none of which is read."""
        abstract = spec.abstract._replace(optimizer=None, average=None)
        wanted = to_parts(abstract)
        stored = {part: stacks for part, stacks in self._stored.items() if part in MODEL_PARTS}
        if _variable_types(stored, self._places, ()) != _variable_types(wanted, spec.places, ()):
            raise ValueError(f"The model's variables are not those in {self.path}. Undo the change to its code.")
        if ema:
            wanted[AVERAGE] = wanted.pop("params")
        parts = self._restore_parts(wanted, members_of(spec.places))
        return from_parts(parts | {"params": parts[AVERAGE if ema else "params"]}, abstract)

    def _restore_parts(self, wanted: Parts, members: Mapping[str, Mapping[str, Place]]) -> Parts:
        def is_same(part: str, stack: str) -> bool:
            if part == UNSTACKED:
                return True
            stored = self._stored.get(part, {}).get(stack)
            has_same_members = all(
                self._places[p] == place and self._has(part, p) for p, place in members[stack].items()
            )
            return has_same_members and getattr(stored, "shape", None) == wanted[part][stack].shape

        same = {part: {s: x for s, x in own.items() if is_same(part, s)} for part, own in wanted.items()}
        loaded = self._load({part: stacks for part, stacks in same.items() if stacks})
        moved = {
            (part, stack): self._remap(part, target, members[stack])
            for part, stacks in wanted.items()
            for stack, target in stacks.items()
            if stack not in same[part]
        }
        wait_for_all_processes(f"read {self.step}")  # The first collective would not wait long for a slow reader.
        if not self._is_v1:
            for part, found in checksums(loaded).items():
                for name, checksum in found.items():
                    self._check(part, name, checksum)
            if moved:
                self._check_moved(moved, members)
        for (part, stack), array in moved.items():
            loaded.setdefault(part, {})[stack] = array
        return loaded

    def _remap(self, part: str, target: jax.ShapeDtypeStruct, members: Mapping[str, Place]) -> jax.Array:
        """Each process reads only its devices' shards of their own layers, a weight at a time."""
        stored = functools.cache(functools.partial(self._open, part))

        def read(path: str, index: Slices) -> Any:
            if not self._has(part, path):
                return 0
            place = self._places[path]
            stack = stored(place.stack)
            with self._reading():
                return stack.read(slot_of(place), index)

        return assemble(target, members, read)

    def _check_moved(
        self, moved: Mapping[tuple[str, str], jax.Array], members: Mapping[str, Mapping[str, Place]]
    ) -> None:
        """Adds up each stored stack's checksum from its weights, on the devices that now hold them."""
        positions = {}
        moves = []
        for (part, stack), array in moved.items():
            positions[part, stack] = np.zeros(array.shape[: _leading_axes(members[stack])], np.uint32)
            for path, place in members[stack].items():
                if self._has(part, path):
                    before = self._places[path]
                    positions[part, stack][slot_of(place)] = self._slots(part, before.stack).index(slot_of(before))
                    moves.append((part, before, place))
        found = slot_checksums(moved, positions)
        terms: dict[tuple[str, str], dict[Slot, int]] = {}
        for part, before, now in moves:
            terms.setdefault((part, before.stack), {})[slot_of(before)] = int(found[part, now.stack][slot_of(now)])
        for ((part, stack), own), rest in zip(terms.items(), self._checksums_of_other_slots(terms), strict=True):
            self._check(part, stack, sum(own.values()) + rest)

    def _checksums_of_other_slots(self, used: Mapping[tuple[str, str], Collection[Slot]]) -> list[int]:
        """What padding and frozen weights' optimizer state add to each stack. Processes share the reading."""
        others = [
            (number, key, position, slot)
            for number, key in enumerate(used)
            for position, slot in enumerate(self._slots(*key))
            if slot not in used[key]
        ]
        sums = [0] * len(used)
        stored = functools.lru_cache(1)(self._open)
        for number, key, position, slot in others[jax.process_index() :: jax.process_count()]:
            stack = stored(*key)
            with self._reading():
                sums[number] = (sums[number] + host_checksum(stack.read(slot), position)) % MODULUS
        wait_for_all_processes(f"read the padding of {self.step}")
        return multihost_utils.process_allgather(np.array(sums, np.uint32)).sum(0).tolist()

    def _check(self, part: str, name: str, checksum: int) -> None:
        if self.manifest.checksums and checksum % MODULUS != self.manifest.checksums[part][name]:
            raise damaged(self.path, f"{name} in {part} does not match its checksum.")

    def _slots(self, part: str, stack: str) -> list[Slot]:
        """In the order in which they are stored, with padding."""
        return list(np.ndindex(self._stored[part][stack].shape[: _leading_axes(self._members[stack])]))

    def _open(self, part: str, stack: str) -> StoredStack:
        name = V1_PARTS.get(part, part) if self._is_v1 else part
        with self._reading():
            return StoredStack(self._files, name, stack, _leading_axes(self._members[stack]))

    def _has(self, part: str, path: str) -> bool:
        is_stored = self._places[path].stack in self._stored.get(part, {})
        return is_stored and (part in (*MODEL_PARTS, AVERAGE) or path in self.manifest.moments_since)

    def _load(self, abstract: Parts) -> Parts:
        """Whole stored arrays."""
        return self._load_v1(abstract) if self._is_v1 else self._read(abstract)

    def _load_v1(self, abstract: Parts) -> Parts:
        stored = self._read({V1_PARTS.get(part, part): x for part, x in abstract.items() if part != UNSTACKED})
        parts = {part: stored[V1_PARTS.get(part, part)] for part in abstract if part != UNSTACKED}
        if UNSTACKED in abstract:
            sharding = abstract[UNSTACKED][V1_COUNT].sharding
            parts[UNSTACKED] = {V1_COUNT: jax.device_put(np.int32(self.manifest.updates), sharding)}
        return parts

    def _read(self, abstract: Parts) -> Parts:
        context: Any = ocp.Context()
        context.pytree.loading.partial_load = True
        # Each process reads by itself, since Orbax would let none wait for another for more than five minutes.
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
        with self._reading(), context:
            return ocp.load(str(self._files), abstract) if abstract else {}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with without_orbax_logs():
                yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            check_path(self._files)
            if _NO_FAULT_OF_THE_FILES.search(str(error)):
                raise OSError(f"{self.path} could not be read, and may well be whole. {one_line(error)}") from None
            raise damaged(self.path, one_line(error)) from None


def _rule_with(second_moment: str | None, weight: str | None) -> str:
    if second_moment is None:
        return "muon"
    return "adamw" if second_moment == weight else "normuon"


def _leading_axes(members: Mapping[str, Place]) -> int:
    return leading_axes(next(iter(members.values())))


def _names(parts: Parts) -> set[tuple[str, str]]:
    return {(part, name) for part, arrays in parts.items() for name in arrays}


def _variable_types(parts: Parts, places: Mapping[str, Place], trained: Collection[str]) -> dict[str, str]:
    """The dtype and shape of each variable, and of the optimizer's state for the `trained` ones, in any layout."""
    types = {name: f"{x.dtype}{list(x.shape)}" for name, x in parts.get(UNSTACKED, {}).items()}
    for part, stacks in parts.items():
        for path, place in places.items():
            if place.stack in stacks and part != AVERAGE and (part in MODEL_PARTS or path in trained):
                stack = stacks[place.stack]
                types[f"{path} in {part}"] = f"{stack.dtype}{list(stack.shape[leading_axes(place) :])}"
    return types
