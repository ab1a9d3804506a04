"""Replays trajectories recorded from Paddle's Muon and from torch.optim.Muon."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmuon

FOLDER = Path(__file__).parents[1] / "fixtures" / "muon"
CASES = json.loads((FOLDER / "cases.json").read_text())["cases"]


def rule(spec):
    kind = jaxmuon.Muon if spec["rule"] == "muon" else jaxmuon.AdamW
    return kind(split=spec["split"] and jaxmuon.Split(**spec["split"]), hyperball=spec["hyperball"])


def optimizer(case):
    hyper, specs = case["hyper"], case["params"]
    rate, patterns = hyper["learning_rate"], hyper["exclude_patterns"]
    # Paddle gives AdamW to the rank-4 `conv` unasked, where auto_rules wants to be told.
    rules = jaxmuon.auto_rules([*patterns, "conv"]) if patterns else {name: rule(spec) for name, spec in specs.items()}
    tx = jaxmuon.muon(
        (lambda step: jnp.array(rate)[step]) if isinstance(rate, list) else rate,
        lr_ratio={name: spec["lr_ratio"] for name, spec in specs.items()},
        rules=rules,
        weight_decay_mask={name: spec["decay"] for name, spec in specs.items()},
        scaling=["aspect", "spectral", "rms"][hyper["muon_version"] - 1],
        scale=hyper["extra_scale_factor"],
        newton_schulz=jaxmuon.NewtonSchulz(
            steps=hyper["ns_steps"],
            coefficients=hyper["ns_coeffs"] or hyper["ns_coeff_type"],
            preconditioning="frobenius",
            eps=hyper["muon_eps"],
            dtype=jnp.float32,
        ),
        **{key: hyper[key] for key in ("momentum", "nesterov", "weight_decay", "adam_b1", "adam_b2", "adam_eps")},
    )
    clip = hyper["clip_global_norm"]
    return jaxmuon.master_weights(optax.chain(jaxmuon.clip_by_global_norm(clip), tx) if clip else tx)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_trajectory(case):
    recorded = dict(np.load(FOLDER / f"{case['name']}.npz"))

    def arrays(prefix):
        return {name: recorded[f"{prefix}/{name}"].astype(spec["dtype"]) for name, spec in case["params"].items()}

    tx, params = optimizer(case), arrays("init")
    state = jax.jit(tx.init)(params)

    @jax.jit
    def train(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for step in range(case["steps"]):
        params, state = jax.device_get(train(params, state, arrays(f"grad/{step}")))
        for name, weight in params.items():
            exact = state.masters[name] if weight.dtype == jnp.bfloat16 else weight
            expected = recorded[f"expected/{step}/{name}"]
            moved = np.linalg.norm(expected - recorded[f"init/{name}"])
            assert np.linalg.norm(exact - expected) <= case["tolerance"] * moved, (step, name)
            np.testing.assert_array_equal(weight, exact.astype(weight.dtype))
