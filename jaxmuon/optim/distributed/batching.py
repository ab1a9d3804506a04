"""Runs a function once on every matrix of many leaves: on one device each, in batches of bounded size.

1. Each leaf is read as a stack of matrices. Stacks that agree in shape, rule and sharding form a bucket.
2. A bucket's matrices are scattered evenly over its shard group, a batch at a time, and the results gathered.
3. That leaves a remainder in each bucket, of fewer matrices than devices. The remainders of all buckets are assigned
   round-robin and run together, so that few devices sit idle.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxmuon.optim.base.arrays import Leaves
from jaxmuon.optim.base.loops import map_in_chunks
from jaxmuon.optim.base.matrices import MatrixFn, map_matrices, matrix_axes_last, matrix_shapes, restore_axes
from jaxmuon.optim.base.rules import MatrixRule
from jaxmuon.optim.base.sharding import axis_names, non_manual_axes
from jaxmuon.optim.distributed.shard_group import ShardGroup, Shards, WholeMatrices

BATCH_BYTES = 2**27
"""The largest batch on one device. A batch exceeds it only where one whole matrix does."""
GPU_BATCH_BYTES = 2**30
"""A GPU needs a large batch to fill its cores, and has the room."""


class _Span(NamedTuple):
    """The matrices `start:stop` of one leaf's stack."""

    leaf: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclasses.dataclass(frozen=True)
class _Bucket:
    """What matrices must have in common to be batched."""

    rule: MatrixRule
    shard_shape: tuple[int, ...]
    group: ShardGroup

    @property
    def batch_size(self) -> int:
        """The number of matrices in a full batch, over the whole group."""
        budget = GPU_BATCH_BYTES if _is_on_gpu() else BATCH_BYTES
        matrix_bytes = jnp.dtype(jnp.float32).itemsize * math.prod(self.shard_shape) * self.group.size
        per_device = max(1, budget // matrix_bytes)
        return per_device * self.group.size

    @property
    def cost(self) -> int:
        """Proportional to the FLOPs of orthogonalising one matrix."""
        slices = matrix_shapes(self.group.whole_shape(self.shard_shape), self.rule)
        return sum(n_in * n_out * min(n_in, n_out) for n_in, n_out in slices)


def map_leaves(fn: MatrixFn, leaves: Leaves, rules: Sequence[MatrixRule], shardings: Sequence[NamedSharding]) -> Leaves:
    """Equals `map_matrices` on each float32 leaf, but `fn` sees every matrix on one device only."""
    indices_by_mesh = collections.defaultdict(list)
    for index, sharding in enumerate(shardings):
        indices_by_mesh[sharding.mesh].append(index)

    results = list(leaves)
    for mesh, indices in indices_by_mesh.items():
        specs = [shardings[i].spec for i in indices]
        usable_axes = non_manual_axes(mesh)
        run = functools.partial(_map_shards, fn, [rules[i] for i in indices], specs, usable_axes)
        if usable_axes:
            if_nested = {"axis_names": usable_axes} if mesh.manual_axes else {}
            run = jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False, **if_nested)
        for index, result in zip(indices, run([leaves[i] for i in indices]), strict=True):
            results[index] = result
    return results


def _map_shards(
    fn: MatrixFn,
    rules: Sequence[MatrixRule],
    specs: Sequence[PartitionSpec],
    usable_axes: frozenset[str],
    leaves: Leaves,
) -> Leaves:
    """One device's part of `map_leaves`. It takes and returns that device's shard of each leaf."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh_axes = [name for name in mesh.manual_axes if name in usable_axes and mesh.shape[name] > 1]

    stacks = []
    unstacked_shapes = []
    leaves_by_bucket = collections.defaultdict(list)
    for index, (leaf, rule, spec) in enumerate(zip(leaves, rules, specs, strict=True)):
        moved = matrix_axes_last(leaf, rule)
        shard_shape = moved.shape[-len(rule.axes) :]
        stacks.append(moved.reshape(-1, *shard_shape))
        unstacked_shapes.append(moved.shape)
        bucket = _Bucket(rule.on_last_axes(), shard_shape, _shard_group(spec, leaf.ndim, rule, mesh_axes))
        leaves_by_bucket[bucket].append(index)

    runner = _BatchRunner(fn, stacks)
    remainders = {bucket: runner.run_even_batches(bucket, indices) for bucket, indices in leaves_by_bucket.items()}
    runner.run_remainders({bucket: spans for bucket, spans in remainders.items() if spans})
    return [
        restore_axes(stack.reshape(shape), rule)
        for stack, shape, rule in zip(runner.stacks, unstacked_shapes, rules, strict=True)
    ]


def _shard_group(spec: PartitionSpec, ndim: int, rule: MatrixRule, mesh_axes: list[str]) -> ShardGroup:
    """A mesh axis that shards the stack itself, as over experts, is left out: its devices hold different matrices."""
    entries = list(spec) + [None] * (ndim - len(spec))
    shard_axes = [tuple(name for name in axis_names(entries[axis]) if name in mesh_axes) for axis in rule.axes]
    in_spec = {name for entry in entries for name in axis_names(entry)}
    replica_axes = [name for name in mesh_axes if name not in in_spec]
    return ShardGroup(tuple(shard_axes), tuple(replica_axes))


class _BatchRunner:
    """Replaces the matrices in `stacks` with their results, a batch at a time."""

    def __init__(self, fn: MatrixFn, stacks: Leaves) -> None:
        self.stacks = stacks
        self._fn = fn
        self._previous_batch = jnp.zeros(1)

    def run_even_batches(self, bucket: _Bucket, leaves: list[int]) -> list[_Span]:
        """Runs as many matrices of these leaves as divide evenly among the devices, and returns the remainder."""
        run_batch = functools.partial(self._run_batch, bucket)
        batch_size = bucket.batch_size

        # A stack longer than a batch gets a loop, which compiles once. All other matrices are batched across leaves.
        queue = collections.deque[_Span]()
        for leaf in leaves:
            count = len(self.stacks[leaf])
            looped = _round_down(count, batch_size) if count > batch_size else 0
            if looped:
                stack = self._after_previous_batch(self.stacks[leaf])
                self.stacks[leaf] = self._previous_batch = map_in_chunks(run_batch, stack, batch_size)
            if looped < count:
                queue.append(_Span(leaf, looped, count))

        divisible = _round_down(_matrix_count(queue), bucket.group.size)
        for done in range(0, divisible, batch_size):
            batch = _pop_matrices(queue, min(batch_size, divisible - done))
            self._write(batch, run_batch(self._read(batch)))
        return list(queue)

    def run_remainders(self, remainders: dict[_Bucket, list[_Span]]) -> None:
        """Assigns them round-robin, the most expensive first, so that matrices of unlike shapes run side by side."""
        buckets = sorted(remainders, key=lambda bucket: bucket.cost, reverse=True)
        first_ranks = {}
        scattered = []
        next_rank = 0
        for bucket in buckets:
            first_ranks[bucket] = next_rank
            scattered.append(bucket.group.scatter_remainder(self._read(remainders[bucket]), next_rank))
            next_rank += _matrix_count(remainders[bucket])

        # Without the barriers, a collective between two buckets' work would make devices wait for one another.
        scattered = jax.lax.optimization_barrier(scattered)
        results = [
            jax.lax.cond(is_real, functools.partial(self._apply, bucket), lambda padding: padding, matrix)
            for bucket, (matrix, is_real) in zip(buckets, scattered, strict=True)
        ]
        results = jax.lax.optimization_barrier(results)

        for bucket, result in zip(buckets, results, strict=True):
            spans = remainders[bucket]
            self._write(spans, bucket.group.gather_remainder(result, first_ranks[bucket], _matrix_count(spans)))

    def _run_batch(self, bucket: _Bucket, shards: Shards) -> Shards:
        return bucket.group.gather(self._apply(bucket, bucket.group.scatter(shards)))

    def _apply(self, bucket: _Bucket, matrices: WholeMatrices) -> WholeMatrices:
        return map_matrices(self._fn, matrices, bucket.rule)

    def _read(self, batch: list[_Span]) -> Shards:
        parts = [self._after_previous_batch(self.stacks[span.leaf][span.start : span.stop]) for span in batch]
        return jnp.concatenate(parts)

    def _write(self, batch: list[_Span], shards: Shards) -> None:
        self._previous_batch = shards
        for span in batch:
            stack = self.stacks[span.leaf]
            self.stacks[span.leaf] = jax.lax.dynamic_update_slice_in_dim(stack, shards[: span.length], span.start, 0)
            shards = shards[span.length :]

    def _after_previous_batch(self, x: Shards) -> Shards:
        """Returns `x`, made to depend on the last batch, or XLA would assemble all batches first and hold them all.

        An optimization barrier would be plainer, but XLA's CPU compiler drops it.
        """
        if _is_on_gpu():
            return x  # Its compiler schedules for memory by itself, and this would cost a pass over each leaf.
        first_entry = self._previous_batch[(0,) * self._previous_batch.ndim]
        never = jnp.isnan(first_entry) & jnp.isfinite(first_entry)
        return jnp.where(never, 0, x)


def _is_on_gpu() -> bool:
    """Whether the program is traced for a GPU. Only a mesh tells that, so without one the answer is no."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def _pop_matrices(queue: collections.deque[_Span], count: int) -> list[_Span]:
    """Removes the first `count` matrices from the queue, splitting a span if it must."""
    popped = []
    while count:
        span = queue.popleft()
        if span.length > count:
            queue.appendleft(span._replace(start=span.start + count))
            span = span._replace(stop=span.start + count)
        popped.append(span)
        count -= span.length
    return popped


def _matrix_count(spans: Iterable[_Span]) -> int:
    return sum(span.length for span in spans)


def _round_down(count: int, multiple: int) -> int:
    return count - count % multiple
