"""Reads one weight of a stored stack, or a shard of one. Orbax itself loads only whole arrays."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from orbax.checkpoint import v1 as ocp

from pipeline.checkpoint.parts import Slot, leading_axes
from pipeline.checkpoint.shards import Slices
from pipeline.stacks.storage import Place

__all__ = ["StoredStack", "chunks_by_weight"]

CHUNK_BYTES = 8 * 2**20
"""The most that is compressed as one piece. A chunk is read whole, however little of it is wanted."""
_BLOCK_BYTES = 8 * CHUNK_BYTES  # TensorStore holds all the chunks of a read at once, compressed and not.


def chunks_by_weight(places: Mapping[str, Place]) -> Callable[..., Any]:
    """Orbax's options for each array, by which no chunk holds parts of two weights, so that one can be read alone."""
    leading = {place.stack: leading_axes(place) for place in places.values()}

    def options(keys: tuple[Any, ...], array: Any) -> Any:
        count = leading.get(keys[-1].key, 0)
        axes = tuple(range(count)) if array.ndim >= count else ()  # Or it is an optimizer's placeholder.
        return ocp.options.ArrayOptions.Saving.StorageOptions(chunk_byte_size=CHUNK_BYTES, shard_axes=axes)

    return options


class StoredStack:
    """The array that Orbax stored under `part` and `stack`, of which the first `leading` axes count its weights."""

    def __init__(self, checkpoint: Path, part: str, stack: str, leading: int) -> None:
        folder = f"{checkpoint}/state/"
        files = folder if folder.startswith("gs://") else {"driver": "file", "path": folder}
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "ocdbt", "base": files, "path": f"{part}.{stack}"},
            "fill_missing_data_reads": False,  # Or a lost chunk would read as zeros.
            "recheck_cached_data": False,
        }
        self._array = ts.open(spec, read=True).result()
        self._slots = self._array.shape[:leading]
        self._shape = self._array.shape[leading:]
        chunk: Any = self._array.chunk_layout.read_chunk.shape or ()  # A scalar has none.
        weights_per_chunk = math.prod(chunk[:leading])
        if weights_per_chunk > 1:
            # Older checkpoints compress a stage's weights together. Without a cache, each would decompress them all.
            size = weights_per_chunk * math.prod(self._shape) * self._array.dtype.numpy_dtype.itemsize
            context = ts.Context({"cache_pool": {"total_bytes_limit": size + 2**20}})
            self._array = ts.open(spec, read=True, context=context).result()
        self._block = _block_shape(self._shape, chunk[leading:], self._array.dtype.numpy_dtype.itemsize)

    def read(self, slot: Slot, index: Slices = ()) -> np.ndarray:
        """The weight in a slot, or a shard of it."""
        shard = self._array[(*slot, *index, ...)]
        result = np.empty(shard.shape, shard.dtype.numpy_dtype)
        target = ts.array(result, copy=False, write=True).translate_to[shard.origin]
        for block in _blocks(shard.origin, shard.shape, self._block):
            target[block].write(shard[block]).result()
        return result


def _block_shape(shape: Sequence[int], chunk: Sequence[int], itemsize: int) -> list[int]:
    """As many whole chunks as may be read at once."""
    block = list(chunk)
    for axis in reversed(range(len(block))):
        room = _BLOCK_BYTES // (math.prod(block) * itemsize)
        block[axis] *= max(1, min(room, math.ceil(shape[axis] / chunk[axis])))
    return block


def _blocks(origin: Sequence[int], shape: Sequence[int], block: Sequence[int]) -> Iterator[Slices]:
    """Cuts a shard along the grid of blocks, so that no chunk is read twice."""
    cuts = [
        [slice(max(at, start), min(at + step, start + size)) for at in range(start - start % step, start + size, step)]
        for start, size, step in zip(origin, shape, block, strict=True)
    ]
    return itertools.product(*cuts)
