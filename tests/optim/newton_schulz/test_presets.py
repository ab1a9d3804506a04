"""How many steps a preset takes, and what comes before the first."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxmuon
from jaxmuon import NewtonSchulz
from jaxmuon.optim.newton_schulz import PLATFORMS, choose
from jaxmuon.optim.newton_schulz.settings import step_coefficients

RANDOM = np.random.default_rng(0)
PRESETS = {"simple": 5, "quintic": 5, "polar_express": 5, "aol": 4, "deepseekv4": 10}


@pytest.mark.parametrize(("rows", "steps"), [*PRESETS.items(), ([(1.5, -0.5, 0)], 5), ([(1.5, -0.5, 0)] * 7, 7)])
def test_a_table_runs_whole(rows, steps):
    assert len(step_coefficients(NewtonSchulz(coefficients=rows))) == steps


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_reverses_a_direction_in_any_number_of_steps(preset):
    values = np.linspace(1e-3, 1, 10_000)
    for a, b, c in step_coefficients(NewtonSchulz(coefficients=preset, steps=20)):
        values = a * values + b * values**3 + c * values**5
        assert values.min() > 0


@pytest.mark.parametrize("preconditioning", ["spectral", "aol", "schatten"])
def test_preconditioning_is_optaxs(preconditioning):
    params = {"wide": RANDOM.normal(size=(4, 12)).astype(np.float32)}
    params["tall"] = params["wide"].T
    axes = dict.fromkeys(params, optax.contrib.MuonDimensionNumbers())
    theirs = optax.contrib.scale_by_muon(preconditioning=preconditioning, weight_dimension_numbers=axes)
    expected, _ = jax.jit(theirs.update)(params, theirs.init(params))
    for name, x in params.items():
        found = jaxmuon.orthogonalize(np.stack([x, 0 * x]), NewtonSchulz(preconditioning=preconditioning))
        np.testing.assert_allclose(found, [expected[name], 0 * x], atol=1e-4)


@pytest.mark.parametrize("shape", [(128, 128), (128, 384)])
def test_aol_keeps_its_band_in_float16(shape):
    one_direction = np.outer(RANDOM.choice([-1, 1], shape[0]), RANDOM.normal(size=shape[1]))
    noise = RANDOM.normal(size=shape)
    x = np.float32([np.eye(*shape), np.ones(shape), one_direction, one_direction + noise, noise])
    iteration = choose(NewtonSchulz(coefficients="aol"), PLATFORMS["cuda"], shape)
    assert iteration.dtype == np.float16
    found, exact = jax.jit(iteration)(x), jax.jit(dataclasses.replace(iteration, dtype=np.float32))(x)
    np.testing.assert_allclose(np.sum(found * x, axis=(1, 2)), np.sum(exact * x, axis=(1, 2)), rtol=0.02)
    assert np.linalg.norm(found, 2, axis=(1, 2)).max() < 1.05 * 1.09
