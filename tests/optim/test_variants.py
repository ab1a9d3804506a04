"""The variants and their arguments, against runs recorded from microsoft/dion and a float64 statement of the rule."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmuon
from jaxmuon import AdamW, Muon, Split, by_path

RNGS = st.integers(0, 2**32 - 1).map(np.random.default_rng)
each_variant = settings(suppress_health_check=[HealthCheck.differing_executors], max_examples=4)
variants = chex.variants(with_jit=True, without_jit=True)
NorMuon = functools.partial(Muon, normuon=True)


def normal(rng, *shape):
    return np.float32(rng.normal(size=shape))


def run(tx, params, grads, wrap=jax.jit):
    """The weights and the state after a step for each gradient along the first axis."""
    state, update = tx.init(params), wrap(tx.update)
    for step in range(len(jax.tree.leaves(grads)[0])):
        updates, state = update(jax.tree.map(lambda grad, step=step: grad[step], grads), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def polar(x, xp=jnp):
    u, _, vt = xp.linalg.svd(x, full_matrices=False)
    return u @ vt


def reference(weight, grads, momentum=lambda t: 0.95, decay=lambda t: 0.01, beta=None, cautious=False):
    """Muon on one matrix in float64, at a rate of 0.1 and with an exact polar factor."""
    weight, mu, nu = np.float64(weight), 0, 0
    for t, grad in enumerate(np.float64(grads)):
        mu = momentum(t) * mu + (1 - momentum(t)) * grad
        x = polar(momentum(t) * mu + (1 - momentum(t)) * grad, np)
        if beta:
            nu = beta * nu + (1 - beta) * np.mean(x**2, axis=0)
            x = x / np.sqrt(nu) * np.linalg.norm(x) / np.linalg.norm(x / np.sqrt(nu))
        decayed = weight * (x * weight >= 0) if cautious else weight
        weight = weight - 0.1 * (0.2 * np.sqrt(max(x.shape)) * x + decay(t) * decayed)
    return weight


@functools.cache
def exact_muon(**options):
    return jaxmuon.muon(0.1, **{"scaling": "rms", "newton_schulz": polar} | options)


@pytest.mark.parametrize("variant", ["normuon", "cautious", "both"])
def test_runs_recorded_from_dion(variant, data_dir):
    recorded = np.load(data_dir / "muon" / "variants.npz")
    init, grads, expected = (
        {name: recorded[f"{part}/{name}"] for name in ("tall", "wide", "stack", "split")}
        for part in ("init", "grads", variant)
    )
    rule = functools.partial(Muon, normuon=variant != "cautious")
    rules = by_path({"split": rule(split=Split(-1, [12, 4, 4])), "*": rule()})
    tx = jaxmuon.muon(0.05, weight_decay=0.3, scaling="rms", rules=rules, cautious_decay=variant != "normuon")
    for name, weight in run(tx, init, grads)[0].items():
        assert np.linalg.norm(weight - expected[name]) <= 1e-4 * np.linalg.norm(expected[name] - init[name])


def rising_momentum(step):
    return 0.5 + 0.2 * step


def falling_decay(step):
    return 0.5 / (1 + step)


@pytest.mark.slow
class VariantTest(chex.TestCase):
    @variants
    @parameterized.named_parameters(
        ("orthogonalizer", {}, {}),
        ("normuon", {"rules": NorMuon(), "normuon_beta": 0.5}, {"beta": 0.5}),
        ("cautious", {"cautious_decay": True, "weight_decay": 0.5}, {"cautious": True, "decay": lambda t: 0.5}),
        ("momentum", {"momentum": rising_momentum}, {"momentum": rising_momentum}),
        ("decay", {"weight_decay": falling_decay}, {"decay": falling_decay}),
    )
    @each_variant
    @given(rng=RNGS)
    def test_a_stack_follows_the_rule_in_float64(self, options, same_in_numpy, rng):
        weights, grads = normal(rng, 2, 4, 10), normal(rng, 3, 2, 4, 10)
        got, _ = run(exact_muon(**options), weights, grads, self.variant)
        expected = [reference(weights[layer], grads[:, layer], **same_in_numpy) for layer in range(2)]
        np.testing.assert_allclose(got, expected, atol=2e-5)

    @chex.variants(with_jit=True)
    @parameterized.parameters(-2, -1)
    @each_variant
    @given(rng=RNGS)
    def test_normuon_treats_each_group_of_a_split_as_a_matrix(self, axis, rng):
        weight, grads = normal(rng, 12, 12), normal(rng, 3, 12, 12)
        tx = exact_muon(rules=NorMuon(split=Split(axis, [4, 2] * 2, "qk" * 2)))
        got, state = run(tx, weight, grads, self.variant)
        assert state.nu.shape == {-2: (2, 12), -1: (1, 12)}[axis]
        for own in [0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]:
            expected = reference(weight.take(own, axis), grads.take(own, axis), beta=0.95)
            np.testing.assert_allclose(np.asarray(got).take(own, axis), expected, atol=2e-5)

    @variants
    @each_variant
    @given(RNGS)
    def test_adamw_has_its_own_rate_and_each_weight_its_own_decay(self, rng):
        params = {"bias": normal(rng, 4), "stack": normal(rng, 2, 4, 10)}
        grads = {"bias": normal(rng, 3, 4), "stack": normal(rng, 3, 2, 4, 10)}
        got, _ = run(TWO_RATES, params, grads, self.variant)
        adamw = optax.adamw(falling_decay, b2=0.95, eps=1e-9, weight_decay=rising_momentum)
        np.testing.assert_allclose(got["bias"], run(adamw, params["bias"], grads["bias"], lambda f: f)[0], atol=1e-5)
        for layer, decay in enumerate([0, 0.3]):
            expected = reference(params["stack"][layer], grads["stack"][:, layer], decay=lambda t, decay=decay: decay)
            np.testing.assert_allclose(got["stack"][layer], expected, atol=2e-5)

    @variants
    @each_variant
    @given(RNGS)
    def test_cautious_adamw_decays_only_what_the_step_shrinks(self, rng):
        weight, grads = normal(rng, 4), normal(rng, 1, 4)
        got, _ = run(exact_muon(cautious_decay=True, weight_decay=0.5), weight, grads, self.variant)
        step = np.sign(grads[0]) + 0.5 * weight * (np.sign(grads[0]) == np.sign(weight))
        np.testing.assert_allclose(got, weight - 0.1 * step, atol=1e-5)

    @variants
    @each_variant
    @given(RNGS)
    def test_mu_dtype_rounds_the_first_moments_only_after_they_are_used(self, rng):
        params = {"bias": normal(rng, 4), "stack": normal(rng, 2, 4, 10)}
        grads = {"bias": normal(rng, 1, 4), "stack": normal(rng, 1, 2, 4, 10)}
        got, state = run(exact_muon(mu_dtype="bfloat16"), params, grads, self.variant)
        expected, exact = run(exact_muon(), params, grads, self.variant)
        chex.assert_trees_all_close(got, expected, atol=1e-6)
        chex.assert_trees_all_equal(state, exact._replace(mu=optax.tree.cast(exact.mu, jnp.bfloat16)), strict=True)


TWO_RATES = jaxmuon.muon(
    0.1,
    adam_learning_rate=falling_decay,
    weight_decay=by_path({"stack": [0, 0.3], "bias": rising_momentum}),
    scaling="rms",
    newton_schulz=polar,
)


def test_normuon_with_ties_and_ratios():
    rng = np.random.default_rng(0)
    weight, grads = normal(rng, 4, 10), normal(rng, 3, 4, 10)
    params, shares = {"a": weight, "b": weight.T, "held": weight}, {"a": grads / 4, "b": grads.mT, "held": grads}
    tx = exact_muon(rules=NorMuon(), lr_ratio=by_path({"held": 0}))
    got, state = run(jaxmuon.tied(tx, jaxmuon.Ties([["a", jaxmuon.Transposed("b")]])), params, shares)
    np.testing.assert_allclose(got["b"].T, reference(weight, grads, beta=0.95), atol=2e-5)
    np.testing.assert_array_equal(got["held"], weight)
    np.testing.assert_allclose(state.nu["held"], state.nu["a"], rtol=1e-4)


SHARDED = {
    "both": ((16, 8), P("y", "x"), NorMuon(split=Split(-1, [4, 2, 2])), P(None, "x")),
    "split inputs": ((2, 12, 8), P("y", "x"), NorMuon(split=Split(-2, 3)), P("y")),
    "heads": ((4, 2, 8), P("x", None, "y"), NorMuon((0, 1), 2), P(None, None, "y")),
}


@functools.cache
def step_of_every_variant(axis_type=None):
    rng = np.random.default_rng(0)
    params, grads = ({name: normal(rng, *leaf[0]) for name, leaf in SHARDED.items()} for _ in "pg")
    mesh = axis_type and jax.make_mesh((4, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shardings = mesh and {name: NamedSharding(mesh, leaf[1]) for name, leaf in SHARDED.items()}
    tx = exact_muon.__wrapped__(
        rules={name: leaf[2] for name, leaf in SHARDED.items()},
        weight_decay=by_path({"split inputs": [0.1, 0.5]}),
        cautious_decay=True,
        momentum=rising_momentum,
        shardings=shardings if axis_type == AxisType.Auto else None,
    )
    params, grads = jax.device_put((params, grads), (shardings, shardings))
    initial = tx.init(params)
    return initial, *jax.jit(tx.update)(grads, initial, params)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_variants_on_a_mesh(axis_type):
    initial, updates, state = got = step_of_every_variant(axis_type)
    chex.assert_trees_all_close(jax.device_get(got), jax.device_get(step_of_every_variant()), atol=2e-5)
    for name, (shape, _, _, spec) in SHARDED.items():
        expected = NamedSharding(updates[name].sharding.mesh, spec)
        assert all(nu[name].sharding.is_equivalent_to(expected, len(shape)) for nu in (initial.nu, state.nu))


def test_normuon_on_degenerate_leaves():
    params = [np.ones(shape, np.float32) for shape in [(1, 3), (0, 3), (3, 0)]]
    tx = jaxmuon.muon(0.1, rules=NorMuon(), scaling="spectral")
    chex.assert_tree_all_finite(run(tx, params, [np.zeros((1, *weight.shape), np.float32) for weight in params]))


def test_an_orthogonalizer_gets_one_batch_axis_and_need_not_be_hashable():
    @dataclasses.dataclass
    class Signs:
        shapes: list

        def __call__(self, x):
            self.shapes.append(x.shape)
            return jnp.sign(x).astype(jnp.bfloat16)

    signs, grads = Signs([]), [np.full((2, 3), -5, np.float32), np.full((2, 2, 3, 2), 5, np.float32)]
    tx = jaxmuon.scale_by_muon(newton_schulz=signs, scale=1, scaling="spectral", mu_dtype=jnp.bfloat16)
    updates, state = tx.update(grads, tx.init(grads))
    assert signs.shapes == [(1, 2, 3), (4, 3, 2)]
    chex.assert_trees_all_close(updates, [grads[0] / 5 * 1.5**0.5, grads[1] / 5 / 1.5**0.5])
    chex.assert_type(state.mu, jnp.bfloat16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adam_learning_rate": -1}, "adam_learning_rate must be"),
        ({"cautious_decay": "no"}, "cautious_decay must be True or False"),
        ({"normuon_beta": 1}, "normuon_beta must be"),
        ({"mu_dtype": jnp.int8}, "mu_dtype must be"),
        ({"mu_dtype": "bf16"}, "mu_dtype must be"),
        ({"momentum": lambda step: 1.5}, "momentum must be"),
        ({"weight_decay": {"w": -1}}, "weight_decay of w must be"),
        ({"weight_decay": None}, "weight_decay must be"),
        ({"newton_schulz": jaxmuon.NewtonSchulz}, "newton_schulz must be"),
        ({"newton_schulz": lambda x: x.mT}, r"given matrices of shape \(1, 2, 3\), but its result has shape"),
    ],
)
@pytest.mark.usefixtures("no_type_checks")
def test_bad_arguments_are_named(options, message):
    params = {"w": np.ones((2, 3), np.float32)}
    with pytest.raises(ValueError, match=message):
        run(jaxmuon.muon(0.1, **options), params, {"w": params["w"][None]})


def test_describe_shows_the_variants():
    table = jaxmuon.describe(
        {"bias": np.ones(2), "w": np.ones((2, 3))},
        learning_rate=0.02,
        adam_learning_rate=falling_decay,
        rules={"bias": AdamW(), "w": NorMuon()},
        weight_decay={"bias": 0, "w": falling_decay},
        cautious_decay=True,
        momentum=rising_momentum,
        mu_dtype=jnp.bfloat16,
        step=1,
    )
    assert table.splitlines() == [
        "path  shape   rule     matrices  lr_ratio  decay          rate  momentum  mu_dtype",
        "bias  (2,)    AdamW              1         0              0.25  0.9       bfloat16",
        "w     (2, 3)  NorMuon  1 of 2x3  1         0.25 cautious  0.02  0.7       bfloat16",
        "Parameters: AdamW 2, NorMuon 6",
    ]


def test_a_decay_function_of_the_parameters_is_not_taken_for_a_schedule():
    def largest_only(params):
        most = max(weight.size for weight in jax.tree.leaves(params))
        return jax.tree.map(lambda weight: 0.5 * (weight.size == most), params)

    params = {"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)}
    spelt_out = jaxmuon.resolve(jaxmuon.by_path({"a": 0.0}), params, default=0.5)
    for decay in (largest_only, spelt_out):
        tx = jaxmuon.muon(1.0, weight_decay=decay)
        updates, _ = tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)
        assert (updates["a"][0], updates["b"][0]) == (0, -0.5)
