"""What a layout of a model would cost in memory, traffic and time, by arithmetic on a few traced sizes.

It takes microseconds, so every layout can be ranked before the best few are traced.
"""

import collections
import functools
import itertools
import math
import statistics
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmuon.models.layers.experts.dispatch import copies_sent
from jaxmuon.models.weights import declaration_of
from jaxmuon.training.cluster.hardware import Target
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.planning.memory import bytes_per_device
from jaxmuon.training.step.train_step import TrainStep

_FLOAT32 = 4
_MATMUL_EFFICIENCY = 0.6  # Of the peak, with the elementwise work between the products.
_FLOPS_PER_BYTE = 300  # What an accelerator can compute in the time that it reads a byte of its memory.
_UNROLLING_SECONDS, _UNROLLING_SECONDS_WITH_EXPERTS = 1.5, 16  # To compile a layer for a GPU, on one core.
_RECOMPUTED = {"full": 4 / 3, "partial": 1.27, "selective": 1.03, "none": 1}
# The share of FSDP's traffic that even ample computation does not hide. It cannot overlap a layer's own collectives.
_FSDP_EXPOSED = 0.15
_FSDP_EXPOSED_AMONG_OTHERS = 0.7


class _Parameters(NamedTuple):
    """How many a device has, with ties and the padding of stacks.

    Attributes:
        whole: Those that it computes with.
        shard: Those of them that it holds between steps.
        replicated: Those that other replicas hold too, since no axis of theirs divides among them.
        routed_share: The routed experts' share of `whole`.
    """

    whole: float
    shard: float
    replicated: float
    routed_share: float


class _Stages(NamedTuple):
    """A cut of the layers into chunks.

    Attributes:
        slots: The most layers on any stage, for each stack.
        tick_share: The mean time of a tick, as a share of that of all layers.
    """

    slots: list[int]
    tick_share: float
    saved_in_chunk: list[int]


class CostModel:
    """Scales what was traced in one layout to others with the same recomputation.

    Traffic within layers is known only for the axes that the traced layout uses.
    """

    def __init__(self, traced: TrainStep) -> None:
        self._model = traced.model
        self._layers = traced.profile.layers
        self._traced = traced.layout
        self._seq_len = traced.spec.batch.seq_len
        self._traced_sequences = traced.spec.batch.size * self._traced.microbatch_share
        self._itemsize = jnp.dtype(traced.spec.compute_dtype).itemsize
        self._flops_per_token = traced.model.flops_per_token
        sizes = bytes_per_device(traced, traced.profile.held)
        self._moments = sizes["optimizer_state"] / sizes["weights"]
        trained = sum(traced.model.variables[path].size for path in traced.moments_since)
        self._trained_share = trained / traced.model.parameter_count
        self._blocks = traced.spec.model.block_count(traced.spec.loss)
        self._routings = collections.Counter((router.kernel.shape[0], router.chosen) for router in traced.model.routers)
        self._family = traced.spec.model
        self._sent_on_tensor_axis = sum(layer.traffic.get(("tensor",), 0) for layer in self._layers)
        self._stages = functools.cache(self._cut)
        self._counts = functools.cache(self._count)

    def memory(self, layout: Layout, batch_size: int) -> float:
        """Rougher than `estimate_peak`, which needs a trace of the layout itself."""
        whole, shard, *_ = self._parameters(layout)
        stepped = (self._itemsize + _FLOAT32 * self._trained_share) * (shard if layout.fsdp else whole)
        held = _FLOAT32 * (1 + self._moments) * shard
        if self._model.base:  # It is held as it is used. An adapter has two moments at most.
            held = 3 * _FLOAT32 * self._trained_share * (shard if layout.fsdp else whole)
        elif layout.fsdp and layout.stage == layout.microbatches == 1:
            stepped = 0  # Nothing has been accumulated yet when the activations are at their most.
        gathered_layers = 2 if layout.fsdp else 0
        working = max(layer.working + gathered_layers * layer.weights for layer in self._layers)
        saved = self._saved_on_first_stage(layout) * self._activation_scale(layout, batch_size)
        return held + stepped + saved + working * self._working_scale(layout)

    def traffic(self, layout: Layout, batch_size: int, devices_per_host: int) -> dict[str, int]:
        """The bytes that a device sends in a step along each axis of the mesh, without the optimizer's."""
        whole, shard, replicated, _ = self._parameters(layout)
        gathers, reductions = (2 * layout.microbatches, layout.microbatches) if layout.fsdp else (1, 1)
        if self._model.base and not layout.fsdp:  # Every replica holds all weights.
            shard = replicated = whole
        traced = self._traced
        scale = self._activation_scale(layout, batch_size) * layout.microbatches
        between_chunks = statistics.median_high(layer.input for layer in self._layers)
        # Each device of a tensor group sends its share of the activations to every other.
        peers = (layout.tensor - 1) / max(traced.tensor - 1, 1)
        gradient_bytes = _FLOAT32 * self._trained_share
        all_reduced = 2 * replicated * (1 - 1 / layout.replicas) * gradient_bytes
        sent = {
            "stage": 2 * layout.chunks_per_stage * scale * between_chunks if layout.stage > 1 else 0,
            "data": (whole - shard) * (gathers * self._itemsize + reductions * gradient_bytes) + all_reduced,
            "context": self._sent_for_context(layout, batch_size),
            "tensor": self._sent_on_tensor_axis * scale * peers / layout.stage,
            "expert": sum(self._exchange(layout, batch_size, devices_per_host)),
        }
        return {axis: round(size) for axis, size in sent.items()}

    def step_seconds(self, layout: Layout, batch_size: int, target: Target) -> float:
        """A model that is good enough to rank layouts. Only FSDP's traffic overlaps computation."""
        whole, _, _, routed_share = self._parameters(layout)
        flops = self._flops_per_token * batch_size * self._seq_len / layout.devices * _RECOMPUTED[layout.recompute]
        # Each microbatch reads the weights in both passes, and adds to their gradients.
        weight_bytes = layout.microbatches * whole * 2 * (self._itemsize + _FLOAT32)
        computing = (flops / _MATMUL_EFFICIENCY + weight_bytes * _FLOPS_PER_BYTE) / target.peak_flops
        link, host, network = target.links
        sent = self.traffic(layout, batch_size, host)
        sending = {axis: sent[axis] / rate for axis, rate in _link_rates(layout, target, routed_share).items()}
        within_hosts, between_hosts = self._exchange(layout, batch_size, host)
        data = sending.pop("data")
        busy = computing + sum(sending.values()) + within_hosts / link + between_hosts / network
        if layout.fsdp:
            exposed = _FSDP_EXPOSED if layout.tensor == layout.expert == 1 else _FSDP_EXPOSED_AMONG_OTHERS
            return max(busy + exposed * data, data) * self._slowdown_by_bubble(layout)
        return busy * self._slowdown_by_bubble(layout) + data

    def unrolling_seconds(self, layout: Layout) -> float:
        """What the layers add to the time to compile. Several stages compile each kind of layer only once."""
        with_experts = self._routings.total()
        seconds = (self._blocks - with_experts) * _UNROLLING_SECONDS + with_experts * _UNROLLING_SECONDS_WITH_EXPERTS
        return seconds if layout.stage == 1 else 0

    def _exchange(self, layout: Layout, batch_size: int, devices_per_host: int) -> tuple[float, float]:
        """The bytes of tokens that a device sends to the experts and back in a step: within hosts, and between them."""
        if self._traced.expert == self._traced.tensor:  # Any exchange is then among what was traced on that axis.
            return 0, 0
        tokens = batch_size * self._seq_len / (layout.replicas * layout.tensor)
        within = between = 0.0
        for (width, chosen), layers in self._routings.items():
            size = layers / layout.stage * tokens * width * self._itemsize
            near, far = copies_sent(layout.expert, devices_per_host, chosen, saves_arrivals=layout.recompute != "full")
            within += near * size
            between += far * size
        return within, between

    def _sent_for_context(self, layout: Layout, batch_size: int) -> float:
        """In the forward pass, again to recompute it, and in the backward pass."""
        if layout.context == 1:
            return 0
        tokens = batch_size * self._seq_len / layout.replicas
        numbers = self._family.sent_for_context(layout.context, layout.tensor) or 0
        return 3 * self._blocks / layout.stage * tokens * numbers * self._itemsize

    def _working_scale(self, layout: Layout) -> float:
        return self._traced.tensor * self._traced.context / (layout.tensor * layout.context)

    def _slowdown_by_bubble(self, layout: Layout) -> float:
        """Microbatches enter in groups of one for each stage."""
        stages = layout.stage
        chunks = layout.stage * layout.chunks_per_stage
        group, member = divmod(layout.microbatches - 1, stages)
        ticks = group * chunks + member + chunks
        return ticks * self._stages(stages, chunks).tick_share * stages / layout.microbatches

    def _saved_on_first_stage(self, layout: Layout) -> float:
        """In 1F1B, a chunk's activations wait until the microbatch has been to the last chunk and back."""
        chunks = layout.stage * layout.chunks_per_stage
        saved_in_chunk = self._stages(layout.stage, chunks).saved_in_chunk
        total = 0.0
        for chunk in range(0, chunks, layout.stage):
            ticks = 2 * (chunks - 1 - chunk) + 1
            total += saved_in_chunk[chunk] * min(math.ceil(ticks / layout.chunks_per_stage), layout.microbatches)
        return total

    def _activation_scale(self, layout: Layout, batch_size: int) -> float:
        return batch_size * layout.microbatch_share / self._traced_sequences

    def _parameters(self, layout: Layout) -> _Parameters:
        return self._counts(layout._replace(fsdp=False, microbatches=1))  # Neither matters, so more calls are alike.

    def _count(self, layout: Layout) -> _Parameters:
        whole = shard = replicated = routed = 0.0
        slots_by_stack = self._stages(layout.stage, layout.stage * layout.chunks_per_stage).slots
        for (variable, _), slots in zip(self._stacks, slots_by_stack, strict=True):
            declared = declaration_of(variable)
            is_routed = declared.active_share < 1
            parts, replicas = (layout.expert, layout.expert_replicas) if is_routed else (layout.tensor, layout.replicas)
            axes = itertools.zip_longest(variable.shape, declared.sharding)
            shape = [size // parts if mesh_axes else size for size, mesh_axes in axes]
            count = slots * math.prod(shape)
            divides = any(size % replicas == 0 for size in shape)
            whole += count
            shard += count / replicas if divides else count
            replicated += 0 if divides or replicas == 1 else count
            routed += count if is_routed else 0
        return _Parameters(whole, shard, replicated, routed / whole)

    def _cut(self, stages: int, chunk_count: int) -> _Stages:
        model = self._model
        chunks = model.balance(chunk_count)
        profile_of = dict(zip(model.costs, self._layers, strict=True))
        saved = [sum(profile_of[name].input + profile_of[name].residuals for name in chunk) for chunk in chunks]
        # The chunks that run in one tick are neighbours, one on each stage, and the slowest sets the pace.
        durations = np.array([sum(model.durations[name] for name in chunk) for chunk in chunks])
        ticks = np.max([np.roll(durations, shift) for shift in range(stages)], axis=0)
        stage_of = {name: number % stages for number, chunk in enumerate(chunks) for name in chunk}
        slots = [max(collections.Counter(stage_of[name] for name in layers).values()) for _, layers in self._stacks]
        return _Stages(slots, ticks.mean() / durations.sum(), saved)

    @functools.cached_property
    def _stacks(self) -> list[tuple[Any, list[str]]]:
        """One variable of each stack, and the layers that hold its members."""
        places = self._model.pipe.places
        stacks = {}
        for path, layer in self._model.owners.items():
            _, layers = stacks.setdefault(places[path].stack, (self._model.variables[path], []))
            layers.append(layer)
        return list(stacks.values())


def _link_rates(layout: Layout, target: Target, routed_share: float) -> dict[str, float]:
    """Bytes a second along each axis. Devices are numbered along the tensor axis first, and the stage axis last."""
    link, host, network = target.links

    def ring(size: int, stride: int) -> float:
        """A ring leaves a host through the network links of all its members there."""
        return link if size * stride <= host else min(link, network * max(host // stride, 1))

    dense = ring(layout.replicas, layout.tensor)
    routed = ring(layout.expert_replicas, layout.expert)
    return {
        "stage": link if layout.devices <= host else network,
        "data": 1 / ((1 - routed_share) / dense + routed_share / routed),
        "context": ring(layout.context, layout.tensor),
        "tensor": ring(layout.tensor, 1),
    }
