"""A device's memory in a step: what it holds throughout, an estimate of its peak, and the compiler's figure."""

import itertools
import math
from typing import Any

import jax
from jaxtyping import PyTree

from jaxmuon.optim import GPU_BATCH_BYTES
from jaxmuon.training.step.optimizer import muon_shapes
from jaxmuon.training.step.train_step import TrainStep

_NOTABLE_SHARE = 0.25
_MUON_BATCHES_HELD = 3  # A batch as it arrives, its iterate and the products, and its result.


def bytes_per_device(train_step: TrainStep, held: Any = None) -> dict[str, int]:
    """What a device holds throughout a step. `held` is as `Pipeline.working_bytes` gives it."""
    state = train_step.abstract_state
    held = held or train_step.dry_run.working_bytes
    copied = [
        stack
        for stack, weights in state.params.items()
        if (held.stacks[stack], train_step.compute_dtypes[stack]) != (_shard_bytes(weights), weights.dtype)
    ]
    sizes = {
        "weights": _shard_bytes((state.params, state.model_state, state.base)),
        "optimizer_state": _shard_bytes((state.optimizer, state.average)),
        "compute_weights": sum(held.stacks[stack] for stack in copied),
        "gradients": held.gradients,
        "activations": held.activations,
    }
    return sizes | {"total": sum(sizes.values())}


def estimate_peak(train_step: TrainStep) -> int:
    """The most that an accelerator holds: in the backward pass of some layer, or else in the optimizer's step."""
    sizes = bytes_per_device(train_step, train_step.profile.held)
    passes = _unrolled_peak if train_step.profile.is_unrolled else _scheduled_peak
    return sizes["weights"] + sizes["optimizer_state"] + max(passes(train_step, sizes), _optimizer_peak(train_step))


def compiled_bytes(step: jax.stages.Compiled) -> dict[str, int]:
    """The compiler's account of one device's memory in the whole step, optimizer included."""
    memory: Any = step.memory_analysis()
    arguments = memory.argument_size_in_bytes
    temporaries = memory.temp_size_in_bytes
    return {
        "arguments": arguments,
        "temporaries": temporaries,
        "total": arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes,
    }


def sharding_advice(train_step: TrainStep) -> str:
    """A sentence, if much of a device's weights are whole because no axis of theirs divides among the replicas."""
    state = train_step.abstract_state
    layout = train_step.layout
    if state.base and not layout.fsdp:
        return ""
    params = (state.base or state.params).values()
    whole = [stack for stack in params if "data" not in jax.tree.leaves([*stack.sharding.spec])]
    share = _shard_bytes(whole) / _shard_bytes([*params])
    if train_step.mesh.shape["data"] == 1 or share < _NOTABLE_SHARE:
        return ""
    return (
        f"{share:.0%} of a device's weights are not sharded, as no axis of theirs divides by mesh.data = "
        f"{layout.replicas}. Give mesh.data a divisor of the model's width, and the other devices to mesh.stage."
    )


def checkpoint_bytes(train_step: TrainStep) -> int:
    """Before compression."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(train_step.state_spec.abstract))


def describe_bytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**27 else f"{count / 2**20:.2f} MiB"


def _scheduled_peak(train_step: TrainStep, sizes: dict[str, int]) -> int:
    """Loops allocate all their buffers for the whole step. FSDP adds a prefetched layer of each repeated kind."""
    layers = train_step.profile.layers
    peak = sizes["compute_weights"] + sizes["gradients"] + sizes["activations"]
    if not _is_fsdp(train_step):
        return peak + max(layer.working for layer in layers)
    repeated = {layer.kind: layer.weights for layer in layers if layers.count(layer) > 1}
    prefetched = sum(repeated.values())
    return peak + prefetched + max(layer.weights + layer.working for layer in layers)


def _unrolled_peak(train_step: TrainStep, sizes: dict[str, int]) -> int:
    """Straight-line code frees a layer's activations after its backward pass."""
    layers = train_step.profile.layers
    is_fsdp = _is_fsdp(train_step)
    is_one_pass = train_step.layout.microbatches == 1
    saved = itertools.accumulate(layer.input + layer.residuals for layer in layers)
    peaks = [activations + layer.working for activations, layer in zip(saved, layers, strict=True)]
    if is_fsdp:  # Beside its own weights are those of the layer below, and the gradients of the layer above.
        weights = [layer.weights for layer in layers]
        peaks = [peak + sum(weights[max(n - 1, 0) : n + 2]) for n, peak in enumerate(peaks)]
    if not is_one_pass:
        return sizes["compute_weights"] + sizes["gradients"] + max(peaks)
    # With no loop over microbatches, nothing is accumulated before the last layer's backward pass has ended, and FSDP
    # casts each shard only as it is gathered.
    *others, last = peaks
    return (0 if is_fsdp else sizes["compute_weights"]) + max(last, sizes["gradients"] + max(others, default=0))


def _optimizer_peak(train_step: TrainStep) -> int:
    """The gradients, and for Muon also the directions and a batch of whole matrices. AdamW works in place."""
    state = train_step.abstract_state
    gradients = _shard_bytes([x for stack, x in state.params.items() if stack not in train_step.frozen_stacks])
    shapes = muon_shapes(train_step.spec.optimizer, train_step.model)
    if not shapes:
        return gradients
    largest_matrix = 4 * max(map(math.prod, shapes))
    return 2 * gradients + _MUON_BATCHES_HELD * max(min(gradients, GPU_BATCH_BYTES), largest_matrix)


def _is_fsdp(train_step: TrainStep) -> bool:
    return train_step.layout.fsdp and train_step.layout.replicas > 1


def _shard_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
