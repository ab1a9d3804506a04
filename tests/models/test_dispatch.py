"""Tokens sent to their experts, against running every expert on every token."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import ragged_all_to_all
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxmuon.models.axes import UNSHARDED, MeshAxes
from jaxmuon.models.layers.experts.dispatch import ExpertWeights, mix_experts
from jaxmuon.models.layers.experts.moe import as_matrices
from jaxmuon.models.ops.kernels import Kernels, use_kernels
from pipeline.stacks.jaxprs import equations

TOKENS, EXPERTS, HIDDEN, WIDTH = 400, 16, 6, 5
RNG = np.random.default_rng(0)
X, GATES, PROBE = (np.float32(RNG.normal(size=(TOKENS, size))) for size in (HIDDEN, 2, HIDDEN))
SHAPES = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
WEIGHTS = tuple(np.float32(RNG.normal(size=(EXPERTS, *shape))) for shape in SHAPES)
EVEN = RNG.permuted(np.tile(np.arange(EXPERTS), (TOKENS, 1)), axis=1)[:, :2]
ROUTINGS = {
    "even": EVEN,
    "all choose one expert": np.full((TOKENS, 2), 13),
    "a host gets none": 8 + EVEN % 8,
    "one sender is skewed": np.where(np.arange(TOKENS)[:, None] < 50, [0, 15], EVEN),
}


def every_expert(x, experts, gates, weights):
    outputs = (jax.nn.silu(x @ weights[0]) * (x @ weights[1])) @ weights[2]
    return jnp.einsum("tk,tke,etd->td", gates, jax.nn.one_hot(experts, EXPERTS), outputs)


def on_one_device(x, experts, gates, weights, axes=UNSHARDED, in_float8=False):
    mixed, _ = mix_experts(x, experts, gates, ExpertWeights(*map(as_matrices, weights)), axes, in_float8)
    return mixed


@functools.cache
def on_hosts_of(size, in_float8=False):
    """Eight devices. With a host for each, a copy for each of the two experts is the lesser traffic."""
    names = ("expert", "tensor")
    mesh = jax.make_mesh((4, 2), names, (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    mix = functools.partial(on_one_device, axes=MeshAxes(experts=names, experts_per_host=size), in_float8=in_float8)
    return jax.shard_map(mix, mesh=mesh, in_specs=P(names), out_specs=P(names))


@jax.jit(static_argnums=0)
def output_and_gradients(mix, experts):
    *inputs, probe = jax.tree.map(jnp.asarray, (X, GATES, WEIGHTS, PROBE))
    output, pullback = jax.vjp(lambda x, gates, weights: mix(x, experts, gates, weights), *inputs)
    return output, pullback(probe)


@pytest.mark.parametrize(("host", "architecture"), [(None, "cpu"), (8, "cpu"), (4, "cpu"), (4, "tpu"), (1, "tpu")])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_no_token_is_dropped(host, architecture, routing, monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    mix = on_hosts_of(host) if host else on_one_device
    with use_kernels(Kernels(architecture)):
        got, expected = (jax.device_get(output_and_gradients(fn, ROUTINGS[routing])) for fn in (mix, every_expert))
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=2e-3)


def test_in_float8_tokens_travel_as_bytes_and_further_rounds_give_the_result_of_one_device(monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    routing, sharded = ROUTINGS["one sender is skewed"], on_hosts_of(4, in_float8=True)
    with use_kernels(Kernels("tpu")):
        got, expected = (
            output_and_gradients(fn, routing) for fn in (sharded, functools.partial(on_one_device, in_float8=True))
        )
        program = output_and_gradients.lower(sharded, routing).compile().as_text()
    exact = output_and_gradients(every_expert, routing)
    for ours, alone, unrounded in zip(
        *(jax.device_get(jax.tree.leaves(x)) for x in (got, expected, exact)), strict=True
    ):
        assert np.linalg.norm(ours - alone) < 1e-3 * np.linalg.norm(alone)
        assert 0.01 < np.linalg.norm(ours - unrounded) / np.linalg.norm(unrounded) < 0.15
    assert f"u8[{TOKENS // 4},{HIDDEN}]" in program


@pytest.mark.parametrize(
    ("host", "expected"),
    [(4, {"all_gather", "reduce_scatter"}), (1, {"all_to_all"}), (8, set())],
    ids=["rails", "too many hosts for rails", "one host"],
)
def test_how_tokens_cross_the_network(host, expected):
    with use_kernels(Kernels("hopper")):
        jaxpr = jax.make_jaxpr(output_and_gradients, static_argnums=0)(on_hosts_of(host), EVEN).jaxpr
    crossing = set()
    for equation in equations(jaxpr):
        if "axis_index_groups" in equation.params and equation.invars[0].aval.shape[-1:] == (HIDDEN,):
            group, *_ = equation.params["axis_index_groups"] or [range(8)]
            if len({device // host for device in group}) > 1:
                crossing.add(equation.primitive.name)
    assert crossing == expected
