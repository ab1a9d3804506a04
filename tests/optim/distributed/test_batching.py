"""Which device gets which matrix. Every entry of a matrix holds its serial number, and devices report what they see."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmuon import Muon
from jaxmuon.optim.distributed import batching

MESH = jax.make_mesh((4, 2), ("x", "y"), devices=jax.devices("cpu"))
LAYOUTS = {
    "replicated": [((8, 16), P())] * 11,
    "fsdp": [((8, 16), P(("x", "y")))] * 3 + [((21, 8, 16), P(None, ("x", "y")))],
    "axes out of order": [((9, 8, 16), P(None, ("y", "x")))],
    "tensor": [((8, 16), P(None, "y"))] * 5 + [((16, 8), P("y"))] * 3,
    "two axes": [((10, 8, 16), P(None, "y", "x"))],
    "experts": [((2, 8, 8, 16), P(None, ("x", "y")))],
    "pipeline": [((4, 3, 8, 16), P("x", None, "y")), ((4, 3, 16, 8), P("x"))],
    "all unlike": [((8, 8 * size), spec) for size, spec in enumerate([P(), P("x"), P("y", "x"), P(None, "y")] * 2, 1)],
}


@pytest.mark.parametrize("batch_bytes", [2**20, 1], ids=["one batch", "many"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_matrix_goes_whole_to_one_device_and_the_devices_share_them_evenly(layout, batch_bytes, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", batch_bytes)
    leaves, total, seen = [], 0, []
    for shape, _ in LAYOUTS[layout]:
        serials = total + 1 + np.arange(np.prod(shape[:-2], dtype=int), dtype=np.float32)
        leaves.append(serials.reshape(*shape[:-2], 1, 1) + np.zeros(shape, np.float32))
        total += len(serials)

    def number_entries(x):
        return x + 1000 * jnp.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:])

    def report(x):
        device = jax.lax.axis_index(("x", "y"))
        jax.debug.callback(lambda device, x: seen.extend((int(device), int(m[0, 0])) for m in x), device, x)
        return number_entries(x)

    shardings = [NamedSharding(MESH, spec) for _, spec in LAYOUTS[layout]]
    run = jax.jit(lambda leaves: batching.map_leaves(report, leaves, [Muon()] * len(leaves), shardings))
    results = jax.device_get(run(jax.device_put(leaves, shardings)))
    jax.effects_barrier()
    for result, leaf in zip(results, leaves, strict=True):
        np.testing.assert_array_equal(result, number_entries(leaf))
    assert sorted(serial for _, serial in seen) == list(range(1, total + 1))
    assert max(collections.Counter(device for device, _ in seen).values()) == math.ceil(total / 8)
