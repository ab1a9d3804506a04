"""Options as plain text, numbers and mappings give what their typed forms give."""

import chex
import jax
import ml_collections
import numpy as np
import optax
import pytest
from ruamel.yaml import YAML

import jaxmuon
from jaxmuon import AdamW, Frozen, Muon, Scheduled, Split, by_path

SHAPES = {"embed": (6, 4), "qkv": (4, 12), "scanned": (2, 4, 4), "bias": (4,), "held": (4,)}
PARAMS = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
WRITTEN = """
learning_rate: {schedule: linear, init_value: 0.1, end_value: 0.05, transition_steps: 2}
adam_learning_rate: "3e-3"
momentum: {schedule: linear, init_value: 0.5, end_value: 0.9, transition_steps: 2}
adam_eps: "1e-3"
mu_dtype: bfloat16
newton_schulz: {coefficients: [[2, -1.5, 0.5], [1.5, -0.5, 0]], dtype: float32}
rules:
  q*: {name: normuon, split: {axis: -1, sizes: [8, 2, 2]}}
  held: frozen
  "*": {name: auto, exclude: [embed]}
lr_ratio:
  - scanned: [0.5, 2]
  - e*: {schedule: linear, init_value: 0, end_value: 1, transition_steps: 2}
weight_decay: {embed: 0, qkv: 0.5, scanned: [0.25, 0.5], bias: 0.5, held: 0}
weight_decay_mask: {b*: false}
"""
TYPED = {
    "learning_rate": optax.linear_schedule(0.1, 0.05, 2),
    "adam_learning_rate": 3e-3,
    "momentum": optax.linear_schedule(0.5, 0.9, 2),
    "adam_eps": 1e-3,
    "mu_dtype": jax.numpy.bfloat16,
    "newton_schulz": jaxmuon.NewtonSchulz(steps=2, coefficients=[(2, -1.5, 0.5), (1.5, -0.5, 0)]),
    "rules": by_path({"qkv": Muon(split=Split(-1, [8, 2, 2]), normuon=True), "held": Frozen(), "embed": AdamW()}),
    "lr_ratio": by_path({"scanned": np.array([0.5, 2]), "embed": Scheduled(lambda step: step / 2)}),
    "weight_decay": by_path({"embed": 0, "scanned": np.array([0.25, 0.5]), "*": 0.5}),
    "weight_decay_mask": by_path({"bias": False}),
}


def second_update(options):
    tx = jaxmuon.muon(**options)
    update = jax.jit(tx.update)
    _, state = update(jax.tree.map(np.cos, PARAMS), tx.init(PARAMS), PARAMS)
    return update(PARAMS, state, PARAMS)


@pytest.mark.parametrize("container", [dict, ml_collections.ConfigDict])
def test_every_option_can_be_written_in_a_config(container):
    config = container(YAML(typ="safe").load(WRITTEN))
    chex.assert_trees_all_close(second_update(config), second_update(TYPED), rtol=1e-6)
    assert jaxmuon.describe(PARAMS, step=1, **config) == jaxmuon.describe(PARAMS, step=1, **TYPED)


def test_in_a_mapping_that_sorts_its_keys_the_narrower_glob_wins_and_other_overlaps_are_refused():
    ratios = jaxmuon.resolve(ml_collections.ConfigDict({"embed": 0, "*e*": 2, "*": 3}), PARAMS)
    assert ratios == {"embed": 0, "scanned": 2, "held": 2, "qkv": 3, "bias": 3}
    with pytest.raises(ValueError, match=r"both match embed.*in a list: \[\{'\*b\*': 2\}, \{'\*d': 1\}\]"):
        jaxmuon.resolve(ml_collections.ConfigDict({"*d": 1, "*b*": 2}), PARAMS)


def test_ties_and_layerwise_decay():
    assert jaxmuon.Ties([["a", {"transposed": "b"}]]) == jaxmuon.Ties([["a", jaxmuon.Transposed("b")]])
    ratios = jaxmuon.resolve({"layerwise_decay": 0.5, "layers": ["embed", ["scanned", 2]]}, PARAMS)
    assert (ratios["embed"], ratios["scanned"].tolist()) == (0.25, [0.5, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": {"name": "sgd"}}, "names the rule 'sgd', but the rules are"),
        ({"rules": {"q*": {"name": "muon", "axes": 1}}}, r"The rule muon in rules .*'axes'.*\['in_axes'"),
        ({"rules": {"name": "adamw", "hyperball": "no"}}, "hyperball must be"),
        ({"rules": {"embed": "adamw"}}, r"no entry for bias.*keys that hold a \*"),
        ({"lr_ratio": {"q*": "frozen"}}, "lr_ratio of qkv must be a number"),
        ({"learning_rate": {"schedule": "os.system"}}, "names the schedule 'os.system'"),
        ({"learning_rate": {"schedule": "linear"}}, "The schedule of learning_rate .*init_value"),
        ({"newton_schulz": {"step": 3}}, r"newton_schulz .*'step'.*\['steps'"),
        ({"newton_schulz": "cubic"}, "coefficients must be"),
    ],
)
@pytest.mark.usefixtures("no_type_checks")
def test_a_slip_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmuon.muon(**{"learning_rate": 0.1} | options).init(PARAMS)
