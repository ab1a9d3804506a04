"""From the rows that the data gives to the batch that the model takes.

Devices that share a sequence each get the whole row, which is small, so the batch has `mesh.context` copies of each.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree, Shaped

from jaxmuon.data import Packed, Rows
from jaxmuon.models.batch import Batch, Documents
from jaxmuon.training.cluster.layout import BATCH_AXES, Layout
from jaxmuon.training.config.specs import BatchSpec

Samples = Int[Array, "batch seq_and_last_target"]
"""A batch in which each row is one sequence, and every target counts."""

_BY_ROW = PartitionSpec(BATCH_AXES)


def abstract_batch(batch: BatchSpec, layout: Layout, mesh: Mesh | AbstractMesh) -> PyTree:
    """The shapes of what a step takes: `Samples`, or for masked documents and chats a `Batch`."""
    sharding = NamedSharding(mesh, _BY_ROW)
    rows = batch.size * layout.context
    if not batch.has_documents:
        return jax.ShapeDtypeStruct((rows, batch.seq_len + 1), jnp.int32, sharding=sharding)
    ids: Any = jax.ShapeDtypeStruct((rows, batch.seq_len), jnp.int32, sharding=sharding)
    floats = ids.update(dtype=jnp.float32)
    return Batch(ids, ids, floats, Documents(ids, ids), floats if batch.is_preference else None)


def own_rows(size: int, layout: Layout, mesh: Mesh) -> Int[np.ndarray, " rows"]:
    """Those of a batch of `size` that this process's devices hold, in order. A row comes once for each copy."""
    by_replica = np.arange(size).reshape(layout.data, 1, -1)
    copies = np.repeat(by_replica, layout.context, axis=1).ravel()
    held = NamedSharding(mesh, _BY_ROW).addressable_devices_indices_map(copies.shape).values()
    return copies[np.unique([np.arange(len(copies))[index] for index in held])]


def on_devices(rows: Rows, mesh: Mesh) -> Samples | Batch:
    """Joins each process's `own_rows`."""

    def place(x: Any) -> Array:
        return jax.make_array_from_process_local_data(NamedSharding(mesh, _BY_ROW), x)

    if not isinstance(rows, Packed):
        return place(rows)
    documents = None if rows.segment_ids is None else Documents(place(rows.positions), place(rows.segment_ids))
    reference = None if rows.reference is None else place(rows.reference)
    return Batch(place(rows.tokens), place(rows.targets), place(rows.weights), documents, reference)


def without_copies(rows: Shaped[np.ndarray, "copies seq"], layout: Layout) -> Shaped[np.ndarray, "batch seq"]:
    """Of a result for each row that the devices hold."""
    by_replica = rows.reshape(layout.data, layout.context, -1, rows.shape[1])
    return by_replica[:, 0].reshape(-1, rows.shape[1])


def as_batch(batch: Samples | Batch) -> Batch:
    if isinstance(batch, Batch):
        return batch
    return Batch(batch[:, :-1], batch[:, 1:], jnp.ones_like(batch[:, 1:], jnp.float32))
