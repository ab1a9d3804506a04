"""Finds the fastest layouts of a run that fit a number of devices."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh, Mesh

from jaxmuon.training.cluster.hardware import Target, without_float8
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.mesh import abstract_mesh
from jaxmuon.training.config.files import dotted
from jaxmuon.training.config.specs import StepSpec
from jaxmuon.training.planning.costs import CostModel
from jaxmuon.training.planning.memory import estimate_peak
from jaxmuon.training.step.train_step import TrainStep, available_kernels

HEADROOM = 0.95
"""A layout is proposed only if its estimate is below this share of the limit, since the estimate may be low."""
_MOST_TRACES = 7  # Each takes seconds.
_MOST_CHUNKS_PER_STAGE = 12
_MOST_TENSOR = 8
_LONGEST_UNSHARED = 8192  # Up to this length, the other axes divide a layer's work at less cost than `mesh.context`.
_SHORTEST_STRIPE = 2048
_LONGEST_COMPILATION_SECONDS = 600  # A layout that would take longer ranks below all others.
_RECOMPUTE = "selective", "partial", "full"


class Proposal(NamedTuple):
    """`overrides` are all that it changes in the config."""

    layout: Layout
    batch_size: int
    overrides: list[str]
    estimated_peak_bytes: int
    modelled_step_seconds: float


class LayoutSearch:
    """Ranks all layouts by `CostModel`, and traces the best until enough of them are known to fit.

    `asked` has the sections `batch`, `mesh` and `pipeline` that a proposal's overrides go on top of.
    """

    def __init__(self, spec: StepSpec, asked: Mapping[str, Any], target: Target, limit: float) -> None:
        self._spec = spec
        self._asked = dotted(asked)
        self._target = target
        self._room = HEADROOM * limit
        sizes = spec.model.sharded_sizes()
        shards_tensors = sizes["tensor"] or self._asked["mesh.tensor"] > 1
        self._tensor_unit = math.gcd(spec.batch.seq_len, *sizes["tensor"].values()) if shards_tensors else 1
        self._expert_unit = math.gcd(*sizes["expert"].values()) or 1

    def best(self, devices: int, count: int) -> list[Proposal]:
        """Each has a mesh of its own. They keep `batch.size`, unless only a multiple of `devices` would do."""
        size = self._spec.batch.size
        proposals = self._best(devices, size, count)
        if proposals or size % devices == 0:
            return proposals
        return self._best(devices, devices * math.ceil(size / devices), count)

    def _best(self, devices: int, batch_size: int, count: int) -> list[Proposal]:
        rough = {x: self._costs[x.recompute].memory(x, batch_size) for x in self._layouts(devices, batch_size)}
        seconds = {
            layout: self._costs[layout.recompute].step_seconds(layout, batch_size, self._target)
            for layout, memory in rough.items()
            if memory <= self._room
        }

        def rank(layout: Layout) -> tuple[bool, float, float]:
            is_slow_to_start = self._costs[layout.recompute].unrolling_seconds(layout) > _LONGEST_COMPILATION_SECONDS
            return is_slow_to_start, seconds[layout], rough[layout]

        remaining = sorted(seconds, key=rank)
        proposals = []
        for _ in range(_MOST_TRACES):
            if not remaining or len(proposals) == count:
                break
            layout, *remaining = remaining
            peak = estimate_peak(self._step(layout, batch_size))
            if peak <= self._room:
                proposals.append(
                    Proposal(layout, batch_size, self._overrides(layout, batch_size), peak, seconds[layout])
                )
                remaining = [
                    other for other in remaining if (other.shape, other.context) != (layout.shape, layout.context)
                ]
            else:  # The rough figure misses at least as much of a layout whose microbatches are as large.
                missed = peak - rough[layout]
                share = layout.microbatch_share
                remaining = [x for x in remaining if x.microbatch_share < share or rough[x] + missed <= self._room]
        return proposals

    def _layouts(self, devices: int, batch_size: int) -> Iterator[Layout]:
        most = self._spec.model.most_chunks(self._spec.loss)
        seq_len = self._spec.batch.seq_len
        tensors = _divisors(math.gcd(devices, self._tensor_unit))
        for context, tensor, stage in itertools.product(self._contexts, tensors, _divisors(devices)):
            data, spare = divmod(devices, stage * context * tensor)
            if spare or batch_size % data or stage > most or tensor > _MOST_TENSOR or seq_len % (context * tensor):
                continue
            replicas = data * context
            experts = [tensor * part for part in _divisors(replicas) if self._expert_unit % (tensor * part) == 0] or [1]
            chunk_counts = range(1, min(math.ceil(most / stage), _MOST_CHUNKS_PER_STAGE) + 1) if stage > 1 else [1]
            fsdp = (False, True) if replicas > 1 else (False,)
            for choice in itertools.product(experts, fsdp, _divisors(batch_size // data), chunk_counts, _RECOMPUTE):
                yield Layout(stage, data, tensor, *choice, context=context)

    @functools.cached_property
    def _contexts(self) -> list[int]:
        seq_len = self._spec.batch.seq_len
        if seq_len <= _LONGEST_UNSHARED or self._spec.model.sent_for_context(2, 1) is None:
            return [1]
        return [size for size in _divisors(seq_len) if seq_len // size >= _SHORTEST_STRIPE]

    @functools.cached_property
    def _costs(self) -> dict[str, CostModel]:
        """From a layout that uses every axis that the model can, with one sequence in a microbatch.

        That is cut among as many devices as could share its heads, since a long one's working memory does not shrink
        in proportion. Among more, grouped attention would pad its heads.
        """
        tensor = min(_divisors(self._tensor_unit)[1:], default=1)
        expert = max((size for size in _divisors(self._expert_unit) if size % tensor == 0), default=1)
        context = max(size for size in self._contexts if self._tensor_unit % (size * tensor) == 0)
        data = expert // math.gcd(expert, context * tensor)
        layouts = (Layout(1, data, tensor, expert, False, 1, 1, recompute, context=context) for recompute in _RECOMPUTE)
        return {x.recompute: CostModel(self._step(x, data)) for x in layouts}

    def _step(self, layout: Layout, batch_size: int) -> TrainStep:
        return target_step(self._spec.with_batch_size(batch_size), layout, abstract_mesh(layout), self._target)

    def _overrides(self, layout: Layout, batch_size: int) -> list[str]:
        settings = dotted(layout.as_settings(batch_size))
        return [f"{key}={str(value).lower()}" for key, value in settings.items() if value != self._asked[key]]


def target_step(spec: StepSpec, layout: Layout, mesh: Mesh | AbstractMesh, target: Target) -> TrainStep:
    if spec.dtype == "float8" and not target.has_float8:
        raise without_float8(target.device_kinds[0])
    kernels = available_kernels(spec.kernels, target.architecture)
    return TrainStep(spec, layout, mesh, kernels=kernels, devices_per_host=target.links.group_size)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
