"""The trainer's optimizer, which sees stacks, against NumPy on the plain model's weights."""

import chex
import jax
import numpy as np
import optax
import pytest
from steps import model_of, schedule_of

import jaxmuon
from jaxmuon.commands.plan import plan_run
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.step.optimizer import build_optimizer


def muon_direction(grad):
    x = grad / np.linalg.norm(grad, axis=(-2, -1), keepdims=True)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return 0.2 * np.sqrt(max(x.shape[-2:])) * x


def first_direction(path, grad, name):
    if name == "adamw" or grad.ndim == 1 or path.startswith(("embed", "head")) or "router" in path:
        return grad / (np.abs(grad) + 1e-8)
    if path.endswith(("/q_b_proj/kernel", "/kv_b_proj/kernel")):
        sizes = [24] * 4 if "/q_b" in path else [16, 12] * 4
        return np.hstack([muon_direction(piece) for piece in np.split(grad, np.cumsum(sizes)[:-1], axis=1)])
    return muon_direction(grad)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_first_update_of_every_weight(name):
    ratios = 'optimizer.lr_ratio={"embed/*": 0, "layers/1/*": 0, "layers/3/*": 0.5, "head/*": 0.5}'
    overrides = "mesh.stage=2 model.v_head_dim=12 optimizer.warmup_steps=0 optimizer.learning_rate=0.01"
    overrides += " optimizer.layer_decay=0.7"
    config = load_config("glm5-tiny", [ratios, f"optimizer.name={name}", *overrides.split()])
    model, rng = model_of(config), np.random.default_rng(0)
    pipe = model.pipe
    params, grads = (jax.tree.map(lambda w: np.float32(rng.normal(size=w.shape)), pipe.abstract_params()) for _ in "pg")
    tx = build_optimizer(step_spec(config), model, {})
    updates = jax.jit(lambda grads, params: tx.update(grads, tx.init(params), params)[0])(
        *map(pipe.stack, (grads, params))
    )

    updates, params, grads = (
        jax.tree.map(np.float64, leaves_by_path(t)) for t in (pipe.unstack(updates), params, grads)
    )
    norm = np.sqrt(sum(np.sum(grad**2) for grad in grads.values()))
    for path, update in updates.items():
        ratio = 0 if path.startswith(("embed", "layers/1/")) else 0.5 if path.startswith(("layers/3/", "head")) else 1
        ratio *= 0.7**3 if path.startswith("layers/0/") else 0.7 if path.startswith("layers/2/") else 1
        decay = 0.1 * params[path] if update.ndim > 1 else 0
        expected = -0.01 * ratio * (first_direction(path, grads[path] / norm, name) + decay)
        assert np.linalg.norm(update - expected) <= 1e-4 * np.linalg.norm(expected), path


OPTIONS = {
    "name": "normuon",
    "rules": {"*/o_proj/*": "muon", "*/v_proj/*": "adamw"},
    "hyperball": {"*/down_proj/*": True},
    "learning_rate": 0.01,
    "adam_learning_rate": 0.03,
    "warmup_steps": 0,
    "final_lr_fraction": 1,
    "weight_decay": 0.4,
    "weight_decay_ratio": {"layers/1/*/kernel": 0.5, "norm/*": 2},
    "final_weight_decay_fraction": 0,
    "cautious_decay": True,
    "clip_norm": None,
    "momentum": 0.9,
    "initial_momentum": 0.5,
    "momentum_warmup_steps": 2,
    "nesterov": False,
    "scaling": "spectral",
    "scale": 0.7,
    "newton_schulz": {"steps": 3, "coefficients": [[2, -1.5, 0.5]]},
    "normuon_beta": 0.8,
    "mu_dtype": "bfloat16",
}
LLAMA = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}


def with_every_option(*overrides):
    settings = {"extends": "glm5-tiny", "output_dir": "a", "steps": 5, "model": LLAMA, "optimizer": OPTIONS}
    return load_config(settings, overrides)


def test_every_option_reaches_the_optimizer():
    config = with_every_option("mesh.stage=2", "mesh.data=2")
    model, rng = model_of(config), np.random.default_rng(0)
    pipe = model.pipe
    params, *grads = (
        jax.tree.map(lambda w: np.float32(rng.normal(size=w.shape)), pipe.abstract_params()) for _ in "pgg"
    )
    rules = {"*/o_proj/*": jaxmuon.Muon(), "*/v_proj/*": jaxmuon.AdamW()}
    rules |= {
        "*/down_proj/*": jaxmuon.Muon(normuon=True, hyperball=True),
        "layers/*/kernel": jaxmuon.Muon(normuon=True),
    }
    decays = {"layers/1/*/kernel": 0.2, "norm/*": 0.8, "*/scale": 0.0, "*": 0.4}
    by_hand = jaxmuon.muon(
        0.01,
        adam_learning_rate=0.03,
        rules=jaxmuon.by_path(rules),
        weight_decay=jaxmuon.by_path({glob: optax.linear_schedule(x, 0, 4) for glob, x in decays.items()}),
        cautious_decay=True,
        momentum=lambda step: 0.5 + 0.2 * step,
        nesterov=False,
        scaling="spectral",
        scale=0.7,
        newton_schulz=jaxmuon.NewtonSchulz(steps=3, coefficients=[(2, -1.5, 0.5)]),
        normuon_beta=0.8,
        adam_eps=1e-8,
        mu_dtype="bfloat16",
    )

    def second_update(tx, params, grads):
        update, state = jax.jit(tx.update), jax.jit(tx.init)(params)
        for grad in grads:
            updates, state = update(grad, state, params)
        return updates

    got = pipe.unstack(
        second_update(build_optimizer(step_spec(config), model, {}), pipe.stack(params), map(pipe.stack, grads))
    )
    chex.assert_trees_all_close(*map(leaves_by_path, (got, second_update(by_hand, params, grads))), atol=1e-5)


def test_plan_shows_what_each_weight_gets():
    config = with_every_option("optimizer.frozen.head/*=true", "optimizer.lr_ratio.embed/*=0.25")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in plan_run(config, weights=True)["weights"]}
    assert rows["layers/1/mlp/up_proj/kernel"] == "(16, 32) NorMuon 1 of 16x32 1 0.2 cautious 0.01 0.5 bfloat16"
    assert rows["embed/embedding"] == "(256, 16) AdamW 0.25 0.4 cautious 0.03 0.9 bfloat16"
    assert rows["head/kernel"] == "(16, 256) Frozen"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.rules.layers/0/mlp/*=adamw", "must treat like layers alike"),
        ("optimizer.rules.norm/*=muon", "optimizer.rules of norm/scale"),
        ("optimizer.rules.norm/*=sgd", r"For example, optimizer.rules.norm/\*=adamw"),
        ("optimizer.newton_schulz.coefficients=best", "optimizer.newton_schulz.coefficients must be rows"),
    ],
)
def test_a_bad_option_is_explained(override, message):
    with pytest.raises(ValueError, match=message):
        plan_run(with_every_option(override))


@pytest.mark.parametrize(
    ("steps", "warmup", "expected"),
    [(6, 4, [0.25, 0.5, 0.75, 1, 0.6, 0.2]), (3, 0, [1, 0.6, 0.2]), (2, 4, [0.25, 0.5]), (1, 0, [1])],
)
def test_schedule(steps, warmup, expected):
    config = load_config(
        "glm5-tiny", [f"steps={steps}", f"optimizer.warmup_steps={warmup}", "optimizer.learning_rate=1"]
    )
    np.testing.assert_allclose(schedule_of(config)(np.arange(steps)), expected, rtol=1e-6)
