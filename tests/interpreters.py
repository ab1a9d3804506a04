"""Pallas's interpreters, which run a kernel on the CPU, and stand-ins for the calls that the CPU lacks."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from jaxmuon.models.ops.attention import cudnn_calls

needs_gpu_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU's interpreter knows wgmma from jax 0.11.2"
)


def tpu_interpreter():
    """Memory that a kernel has not written reads as NaN."""
    return pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan"))


def gpu_interpreter():
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(uninitialized_memory="nan"))


def ragged_all_to_all(operand, output, starts, sizes, landings, expected_sizes, *, axis_name, axis_index_groups):
    """As JAX documents it. Sizes on which the two sides disagree give NaN."""
    senders = jax.lax.all_gather((operand, starts, sizes, landings), axis_name, axis_index_groups=axis_index_groups)
    rows, *runs = senders
    devices = len(rows)
    here = jax.lax.axis_index(axis_name) % devices
    starts, sizes, landings = (x.reshape(devices, devices, -1)[:, here, :, None] for x in runs)  # [sender, run, 1]
    offsets = jnp.arange(len(output)) - landings
    arrived = rows[jnp.arange(devices)[:, None, None], starts + offsets]
    arrived = jnp.where((sizes == expected_sizes.reshape(sizes.shape))[..., None], arrived, jnp.nan)
    lands = ((offsets >= 0) & (offsets < sizes))[..., None]
    return jnp.where(lands.any((0, 1)), jnp.where(lands, arrived, 0).sum((0, 1)), output).astype(output.dtype)


def stand_in_for_cudnn(monkeypatch):
    """Plain JAX answers cuDNN's two calls. Packed, it reads only what the lengths and offsets say."""

    def forward(queries, keys, values, mask, scale):
        if isinstance(mask, cudnn_calls.Packing):
            return packed(queries, keys, values, mask, scale)
        keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
        logits = scale * jnp.einsum("bthd,bshd->bhts", queries, keys, preferred_element_type=jnp.float32)
        logits = jnp.where(jnp.tri(queries.shape[1], dtype=bool), logits + (0 if mask is None else mask), -jnp.inf)
        mixed = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), values)
        return mixed.astype(queries.dtype), jax.nn.logsumexp(logits, axis=-1)

    def packed(queries, keys, values, packing, scale):
        lengths, places = packing.lengths.reshape(-1, 1), jnp.arange(queries.shape[1])

        def tokens(x, offsets):
            first = offsets.reshape(-1, 1)[: len(lengths)] // x[0, 0].size
            return jnp.where(places < lengths, first + places, x.shape[0] * x.shape[1])

        def documents(x, offsets):
            return jax.lax.collapse(x, 0, 2).at[tokens(x, offsets)].get(mode="fill", fill_value=0)

        key_side = (documents(x, packing.key_offsets) for x in (keys, values))
        mixed, statistics = forward(documents(queries, packing.query_offsets), *key_side, None, scale)
        out = jnp.zeros_like(jax.lax.collapse(queries, 0, 2)).at[tokens(queries, packing.query_offsets)].add(mixed)
        return out.reshape(queries.shape), jnp.where((places < lengths)[:, None], statistics, jnp.nan)

    def backward(queries, keys, values, mask, scale, mixed, statistics, d_mixed):
        (_, own), pullback = jax.vjp(lambda *heads: forward(*heads, mask, scale), queries, keys, values)
        is_wrong = jnp.any(jnp.abs(own - statistics) > 1e-3)
        return pullback((jnp.where(is_wrong, jnp.nan, d_mixed), jnp.zeros_like(own)))

    monkeypatch.setattr(cudnn_calls, "forward", forward)
    monkeypatch.setattr(cudnn_calls, "backward", backward)
