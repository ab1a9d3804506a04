"""The axes of the mesh, and a run's layout on them once the number of devices is known."""

import math
from typing import Any, NamedTuple, Self

from jaxmuon.training.config.files import validated
from jaxmuon.training.config.settings import LayoutSettings, MeshConfig

_AUTO_STAGES = 2


class Axis(NamedTuple):
    """One axis of the mesh. Only those that exchange little may cross the slow network between TPU slices."""

    name: str
    splits_batch: bool = False
    may_cross_slices: bool = False


AXES = (
    Axis("stage", may_cross_slices=True),
    Axis("data", splits_batch=True, may_cross_slices=True),
    Axis("expert", splits_batch=True),
    Axis("tensor"),
)
"""Neighbouring devices lie along the last. `mesh.context` groups neighbours along the batch axes."""

AXIS_NAMES = tuple(axis.name for axis in AXES)
BATCH_AXES = tuple(axis.name for axis in AXES if axis.splits_batch)
ONE_DEVICE = {**dict.fromkeys(AXIS_NAMES, 1), "context": 1, "fsdp": False}
"""As the section `mesh`."""


class Layout(NamedTuple):
    """The settings that change how a step is computed, and not its result. None of them is `auto`."""

    stage: int = 1
    data: int = 1
    tensor: int = 1
    expert: int = 1
    fsdp: bool = False
    microbatches: int = 1
    chunks_per_stage: int = 1
    recompute: str = "full"
    schedule: str = "1f1b"
    context: int = 1

    @classmethod
    def smallest(cls, asked: LayoutSettings) -> Self:
        """With `mesh.data=auto` as few replicas as it allows, and with `mesh.stage=auto` as many stages as it likes."""
        stages = asked.mesh.stage
        if stages == "auto":
            stages = max(min(_AUTO_STAGES, asked.blocks // asked.pipeline.chunks_per_stage), 1)
        mesh = asked.mesh.model_dump() | {"stage": stages, "data": asked.mesh.replicas}
        return cls(**mesh, microbatches=asked.batch.microbatches, **asked.pipeline.model_dump())

    @property
    def replicas(self) -> int:
        """The devices that compute with the same dense weights, each on other tokens."""
        return self.data * self.context

    @property
    def shape(self) -> tuple[int, ...]:
        """Along `AXES`. The setting `expert` takes the tensor axis, and the rest from the replicas."""
        return self.stage, self.expert_replicas, self.replicas // self.expert_replicas, self.tensor

    @property
    def devices(self) -> int:
        return math.prod(self.shape)

    @property
    def microbatch_share(self) -> float:
        """Of a batch's activations, the share that a device holds for one microbatch."""
        return 1 / (self.replicas * self.microbatches * self.tensor)

    @property
    def expert_replicas(self) -> int:
        """How many of the replicas hold the same experts."""
        return self.replicas // max(self.expert // self.tensor, 1)

    @property
    def mesh_settings(self) -> MeshConfig:
        return MeshConfig(**{name: getattr(self, name) for name in MeshConfig.model_fields})

    def as_settings(self, batch_size: int) -> dict[str, Any]:
        """The sections of a config that give it."""
        return {
            "batch": {"size": batch_size, "microbatches": self.microbatches},
            "mesh": self.mesh_settings.model_dump(),
            "pipeline": {
                "schedule": self.schedule,
                "chunks_per_stage": self.chunks_per_stage,
                "recompute": self.recompute,
            },
        }


def resolve_layout(asked: LayoutSettings, devices: int) -> Layout:
    """Only `mesh.data=auto` takes all the `devices`. `mesh.stage=auto` falls back on one stage."""
    smallest = Layout.smallest(asked)
    if asked.mesh.data != "auto":
        is_too_large = asked.mesh.stage == "auto" and smallest.devices > devices
        return smallest._replace(stage=1) if is_too_large else smallest
    try:
        return _filling(asked, smallest.stage, devices)
    except ValueError:
        if asked.mesh.stage != "auto":
            raise
        return _filling(asked, 1, devices)


def _filling(asked: LayoutSettings, stages: int, devices: int) -> Layout:
    replicas, spare = divmod(devices, stages * asked.mesh.context * asked.mesh.tensor)
    if spare or not replicas:
        context = f" times mesh.context = {asked.mesh.context}" if asked.mesh.context > 1 else ""
        raise ValueError(
            f"mesh.data is auto, but {devices} devices do not divide into replicas of mesh.stage = {stages} times "
            f"mesh.tensor = {asked.mesh.tensor}{context}. Set those to multiply to a divisor of {devices}."
        )
    mesh = dict(asked.mesh) | {"stage": stages, "data": replicas}
    try:
        filled = validated(LayoutSettings, dict(asked) | {"mesh": mesh})
        filled.check()
    except ValueError as error:
        raise ValueError(f"On {devices} devices mesh.data=auto is {replicas}, and then {error}") from None
    return Layout.smallest(filled)
