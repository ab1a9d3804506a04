import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import jaxmuon

WEIGHT, GRAD = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
RULES = ("muon", jaxmuon.Muon()), ("adamw", jaxmuon.AdamW())


class LrRatioTest(chex.TestCase):
    def update(self, rule, weight=WEIGHT, grad=GRAD, **options):
        tx = jaxmuon.muon(0.1, rules=rule, weight_decay=0.5, **options)
        return self.variant(tx.update)(grad, tx.init(weight), weight)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(*RULES)
    def test_half_moves_half_as_far_and_the_default_is_one(self, rule):
        default, full, half = (self.update(rule, **ratio)[0] for ratio in ({}, {"lr_ratio": 1}, {"lr_ratio": 0.5}))
        assert np.all(full != 0)
        np.testing.assert_array_equal(default, full)
        np.testing.assert_allclose(half, full / 2, rtol=1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(*RULES)
    def test_zero_keeps_every_bit_even_under_a_nan_gradient(self, rule):
        weight = jnp.array(WEIGHT).at[0].set(-0.0)
        updates, _ = self.update(rule, weight, jnp.array(GRAD).at[1].set(jnp.nan), lr_ratio=0.0)
        assert optax.apply_updates(weight, updates).tobytes() == weight.tobytes()

    @chex.variants(with_jit=True)
    @parameterized.named_parameters(*RULES)
    def test_moments_advance_at_zero(self, rule):
        chex.assert_trees_all_equal(self.update(rule, lr_ratio=0.0)[1], self.update(rule)[1])

    @chex.variants(with_jit=True)
    @parameterized.named_parameters(*RULES)
    def test_decay_is_scaled_and_masked_by_layer(self, rule):
        options = {"lr_ratio": np.array([1, 0.5, 1]), "weight_decay_mask": np.array([True, True, False])}
        updates, _ = self.update(rule, np.ones_like(WEIGHT), np.zeros_like(GRAD), **options)
        np.testing.assert_allclose(updates, np.broadcast_to([-0.05, -0.025, 0], (3, 3, 3)).T, rtol=1e-6)

    @chex.variants(with_jit=True)
    def test_frozen_keeps_no_moments(self):
        updates, state = self.update(jaxmuon.Frozen())
        assert not updates.any()
        assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(state))

    @chex.variants(with_jit=True)
    def test_the_parts_chain_to_the_whole(self):
        tx = optax.chain(
            jaxmuon.scale_by_muon(), optax.add_decayed_weights(0.5), optax.scale(-0.1), jaxmuon.scale_by_lr_ratio(0.3)
        )
        updates, _ = self.variant(tx.update)(GRAD, tx.init(WEIGHT), WEIGHT)
        np.testing.assert_allclose(updates, self.update(jaxmuon.Muon(), lr_ratio=0.3)[0], atol=1e-7)


def test_a_constant_zero_costs_no_matrix_product():
    def products(ratio):
        tx = jaxmuon.muon(0.1, lr_ratio=ratio)
        return jax.jit(tx.update).trace(GRAD, tx.init(WEIGHT), WEIGHT).jaxpr.pretty_print().count("dot_general")

    assert products(0) == products(jnp.zeros(3)) == 0 < products(np.array([0, 0, 1]))


@pytest.mark.parametrize(
    "ratios",
    [
        jaxmuon.Scheduled(lambda step: jaxmuon.by_path({"late": jnp.clip(step - 1, 0, 2) / 2})),
        jaxmuon.by_path({"late": jaxmuon.Scheduled(optax.linear_schedule(0, 1, 2, transition_begin=1))}),
    ],
)
@pytest.mark.parametrize(
    "make", [lambda r: jaxmuon.muon(0.1, lr_ratio=r), lambda r: optax.chain(optax.sgd(1), jaxmuon.scale_by_lr_ratio(r))]
)
def test_scheduled_ratios_unfreeze_without_recompiling(make, ratios):
    tx, params = make(ratios), {"early": WEIGHT, "late": WEIGHT}
    chex.clear_trace_counter()
    state, update = tx.init(params), jax.jit(chex.assert_max_traces(tx.update, 1))
    for ratio in (0, 0, 0.5, 1):
        updates, state = update({"early": GRAD, "late": GRAD}, state, params)
        np.testing.assert_allclose(updates["late"], ratio * updates["early"], rtol=1e-6)
