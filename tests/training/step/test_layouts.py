"""Every layout trains the plain one-device model."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from phases import dataset
from runs import DATA
from steps import step_of

from jaxmuon.data.sampling.batches import shuffled_batches
from jaxmuon.data.sampling.sizes import BatchSizes
from jaxmuon.models.family import abstract_model
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.config.files import load_config
from jaxmuon.training.run_folder import RunFolder

pytestmark = pytest.mark.slow

# Layouts round differently, so a choice of expert or key between scores within 1e-7 sets two runs apart by more than
# the tolerances. These five steps have no such tie. Other text or settings may, so the text is one that nobody edits.
TEXT = DATA / "layouts.txt"
SHORT = ["steps=5", "batch.size=8", "data.seq_len=48", f"data.path={TEXT}"]
ONE_DEVICE = "mesh.stage=1 batch.microbatches=1"
EVERY_AXIS = "mesh.stage=2 mesh.context=2 mesh.tensor=2 mesh.expert=4 pipeline.chunks_per_stage=2"
LAYOUTS = [  # test_accelerators.py has those of one stage.
    EVERY_AXIS,
    "mesh.stage=2 pipeline.chunks_per_stage=4 pipeline.schedule=gpipe pipeline.recompute=none",  # One is empty.
    "mesh.stage=2 mesh.data=2 mesh.context=2 mesh.expert=2 mesh.fsdp=true batch.microbatches=2",
]


@functools.cache
def batches():
    with tempfile.TemporaryDirectory() as cache:
        shuffled = shuffled_batches(
            dataset(load_config("glm5-tiny", SHORT), RunFolder(cache)).training, BatchSizes(8), seed=0
        )
        return [shuffled[step] for step in range(5)]


def plain_weights(stacks, places):
    stacks = jax.device_get(stacks)
    return {
        path: stacks[stack] if stage is None else stacks[stack][stage, slot]
        for path, (stack, stage, slot) in places.items()
        if stack in stacks
    }


@functools.cache
def five_steps(overrides):
    """The metrics of each step, and the weights before and after."""
    config = load_config("glm5-tiny", [*SHORT, *overrides.split()])
    train_step = step_of(config)
    state, steps = train_step.init(), []
    before = jax.tree.map(np.copy, plain_weights(state.params, train_step.pipe.places))
    for batch in batches():
        state, metrics = train_step.step(state, batch[train_step.own_rows()])
        steps.append({name: value.tolist() for name, value in metrics.items()})
    return steps, before, plain_weights(state.params, train_step.pipe.places)


def assert_trains_as_one_device(steps, after):
    expected_steps, before, expected_after = five_steps(ONE_DEVICE)
    for name in ("loss", "grad_norm"):
        assert steps[0][name] == pytest.approx(expected_steps[0][name], rel=1e-5)
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected_steps], rel=1e-4)
    for path, expected in expected_after.items():
        assert np.linalg.norm(after[path] - expected) < 1e-3 * np.linalg.norm(expected - before[path]), path


def plain_loss(model, tokens):
    def cross_entropy(hidden, targets):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ model.head.kernel[...], targets).mean()

    def run(block, hidden, loss):
        hidden, indexer_loss, routing, _ = block(hidden)
        return hidden, loss + indexer_loss + (1e-2 * routing.balance_loss if routing else 0)

    hidden, loss = model.embed(tokens[:, :-1]), 0
    for block in model.layers:
        hidden, loss = run(block, hidden, loss)
    loss += cross_entropy(model.norm(hidden), tokens[:, 1:])
    next_tokens = jnp.pad(tokens[:, 1:-1], [(0, 0), (0, 1)])
    hidden, loss = run(model.mtp.block, model.mtp.projection(model.embed(next_tokens), hidden), loss)
    return loss + 0.3 * cross_entropy(model.mtp.norm(hidden)[:, :-1], tokens[:, 2:])


def test_one_device_equals_the_plain_model():
    steps, before, _ = five_steps(ONE_DEVICE)
    model = abstract_model(load_config("glm5-tiny").model)
    for keys, variable in nnx.to_flat_state(nnx.state(model)):
        variable.set_value(jnp.asarray(before.get("/".join(map(str, keys)), np.zeros(variable.shape, np.float32))))
    loss, grads = nnx.jit(nnx.value_and_grad(plain_loss))(model, batches()[0])
    norm = np.sqrt(sum(np.sum(np.float64(grad) ** 2) for grad in jax.tree.leaves(grads)))
    assert (steps[0]["loss"], steps[0]["grad_norm"]) == pytest.approx((float(loss), norm), rel=1e-5)
    assert steps[-1]["loss"] < 0.97 * steps[0]["loss"]
    # So that comparison would notice an embedding that counted twice.
    assert np.hypot(norm, np.linalg.norm(leaves_by_path(grads)["embed/embedding"])) > 1.01 * norm


def test_fresh_weights_are_independent_draws():
    _, weights, _ = five_steps(ONE_DEVICE)
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    assert [weight.std() for weight in matrices] == pytest.approx([0.02] * len(matrices), rel=0.15)
    assert len({weight.flat[0] for weight in matrices}) == len(matrices)
    assert all(np.all(weight == path.endswith("/scale")) for path, weight in weights.items() if weight.ndim == 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_as_one_device(layout):
    steps, before, after = five_steps(layout)
    for name in (
        "grad_norm/by_layer",
        "weight_norm/by_layer",
        "balance_loss",
        "indexer_loss",
        "update_rms/muon",
        "update_rms/adamw",
        "max_attention_logit/by_layer",
        "max_expert_load/by_layer",
        "activation_rms/by_layer",
    ):
        assert steps[0][name] == pytest.approx(five_steps(ONE_DEVICE)[0][0][name], rel=1e-4), name
    for path, weight in five_steps(ONE_DEVICE)[1].items():
        np.testing.assert_allclose(before[path], weight, rtol=1e-6, err_msg=path)
    assert_trains_as_one_device(steps, after)


def test_float8_and_the_bfloat16_around_it_follow_float32():
    half, full = ([step["loss"] for step in five_steps(x)[0]] for x in (f"{EVERY_AXIS} dtype=float8", ONE_DEVICE))
    assert half == pytest.approx(full, rel=5e-3)
    assert half != pytest.approx(full, abs=1e-5)
