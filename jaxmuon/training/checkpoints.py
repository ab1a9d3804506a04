"""Orbax checkpoints of the stacks as they are held, which open in any layout."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

from jaxmuon.optim.muon import MuonState
from jaxmuon.training.manifest import FORMAT_VERSION, Manifest, read_manifest
from jaxmuon.training.step import Stacks, Trainer, TrainState
from jaxmuon.training.weights import Index, assemble, members_of
from pipeline.storage import Place

_WEIGHTS, _MOMENTS = ("params", "expert_biases"), ("mu", "nu")


class SavedStep:
    """One finished checkpoint. Reading it changes nothing, so a live run's may be read too."""

    def __init__(self, path: Path) -> None:
        self.path, self.step = path.absolute(), int(path.name)
        with self._reading():
            metadata: Any = ocp.metadata(str(self.path))
        self.manifest, self._shapes = read_manifest(metadata.custom_metadata, path), metadata.metadata
        self._places = {path: Place(**place) for path, place in self.manifest.places.items()}

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each weight and expert bias by its path, read a stack at a time."""
        members = members_of(self._places)
        for part in _WEIGHTS:
            for stack, stored in self._shapes.get(part, {}).items():
                array = self._load({part: {stack: np.empty(stored.shape, stored.dtype)}})[part][stack]
                yield from ((path, _member(array, place)) for path, place in members[stack].items())

    def restore(self, trainer: Trainer) -> TrainState:
        """The state in the trainer's layout. A weight that was frozen gets moments of 0."""
        wanted, members = _to_parts(trainer.abstract_state), members_of(trainer.pipe.places)

        def is_same(part: str, stack: str) -> bool:
            stored = self._shapes.get(part, {}).get(stack)
            return getattr(stored, "shape", None) == wanted[part][stack].shape and all(
                self._places[path] == place and self._has(part, path) for path, place in members[stack].items()
            )

        parts = self._load({part: {s: x for s, x in own.items() if is_same(part, s)} for part, own in wanted.items()})
        for part, stacks in wanted.items():
            for stack in sorted(stacks.keys() - parts.setdefault(part, {}).keys()):
                parts[part][stack] = self._remap(part, stacks[stack], members[stack])
        muon = trainer.abstract_state.optimizer["muon"]
        count = jax.device_put(np.int32(self.manifest.updates), muon.count.sharding)
        moments = MuonState(count, muon.mu | parts.get("mu", {}), muon.nu | parts.get("nu", {}))
        optimizer = trainer.abstract_state.optimizer | {"muon": moments}
        return TrainState(parts["params"], parts.get("expert_biases", {}), optimizer)

    def _remap(self, part: str, target: jax.ShapeDtypeStruct, members: dict[str, Place]) -> jax.Array:
        """Every stage loads its devices' shards of the stored stacks, and picks out its own layers."""
        leading = _leading_axes(next(iter(members.values())))
        sources = [self._places[path] for path in members if self._has(part, path)]
        stored = {place.stack: _leading_axes(place) for place in sources}

        def abstract(stack: str) -> jax.ShapeDtypeStruct:
            spec = PartitionSpec(*[None] * stored[stack], *target.sharding.spec[leading:])
            shape = self._shapes[part][stack].shape
            return jax.ShapeDtypeStruct(shape, target.dtype, sharding=NamedSharding(target.sharding.mesh, spec))

        loaded = self._load({part: {stack: abstract(stack) for stack in stored}}).get(part, {})

        def read(path: str, index: Index) -> np.ndarray | float:
            if not self._has(part, path):
                return 0.0
            place = self._places[path]
            shards = loaded[place.stack].addressable_shards
            return _member(np.asarray(next(s.data for s in shards if s.index[stored[place.stack] :] == index)), place)

        return assemble(target, members, read)

    def _has(self, part: str, path: str) -> bool:
        return part in _WEIGHTS or path in self.manifest.moments_since

    def _load(self, abstract: dict[str, Stacks]) -> dict[str, Stacks]:
        context: Any = ocp.Context()
        context.pytree.loading.partial_load = True
        with self._reading(), context:
            return ocp.load(str(self.path), abstract) if (abstract := {p: s for p, s in abstract.items() if s}) else {}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise OSError(f"{self.path} cannot be read. To use the one before, move it away. {_cause(error)}") from None


def saved_steps(folder: Path) -> dict[int, Path]:
    """Orbax names a checkpoint for its step only once it is whole."""
    return {int(path.name): path for path in folder.glob("[0-9]*") if path.name.isdecimal()}


class Saver:
    """Writes checkpoints in the background, and drops old ones once a new one is whole."""

    def __init__(self, folder: Path, trainer: Trainer, data: list[dict[str, Any]]) -> None:
        self._folder = folder
        self._pending: tuple[int, Any] | None = None  # A step, and Orbax's response to its save.
        self._keep = trainer.config.checkpoint.keep
        self._policy: Any = ocp.training.preservation_policies.LatestN(self._keep)
        self._checkpointer = ocp.training.Checkpointer(
            str(folder.absolute()), preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        places = {path: place._asdict() for path, place in trainer.pipe.places.items()}
        config = trainer.config.model_dump(mode="json")
        self._manifest = Manifest(FORMAT_VERSION, config, data, places, 0, trainer.moments_since)

    def save(self, step: int, state: TrainState, *, drop_old: bool) -> None:
        self.wait()
        self._policy.n = self._keep if drop_old else None
        manifest = self._manifest._replace(updates=int(state.optimizer["muon"].count))._asdict()
        with self._saving(step):
            # Without `force`, Orbax may decide to skip a save.
            response = self._checkpointer.save_async(step, _to_parts(state), force=True, custom_metadata=manifest)
        self._pending = step, response

    def check(self) -> None:
        """Raises if a save has failed, without waiting for one."""
        if not self._checkpointer.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        if self._pending:
            (step, response), self._pending = self._pending, None
            with self._saving(step):
                response.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            with contextlib.suppress(Exception):  # Orbax raises the error of a failed save once more.
                self._checkpointer.close()

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise OSError(
                f"Saving step {step} in {self._folder} failed. Earlier checkpoints are whole, and the same command "
                f"resumes from the latest. {_cause(error)}"
            ) from None


def _to_parts(state: TrainState) -> dict[str, Stacks]:
    """The stored tree, which has nothing of optax's structure and no empty part."""
    muon = state.optimizer["muon"]
    parts = zip(_WEIGHTS + _MOMENTS, (state.params, state.expert_biases, muon.mu, muon.nu), strict=True)
    return {part: own for part, stacks in parts if (own := {s: x for s, x in stacks.items() if jax.tree.leaves(x)})}


def _member(stack: np.ndarray, place: Place) -> np.ndarray:
    return stack if place.stage is None else stack[place.stage, place.slot]


def _leading_axes(place: Place) -> int:
    return 0 if place.stage is None else 2


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
