"""Which kernels a run takes: those that the config allows, that are right, and that are fastest. Times are made up."""

import dataclasses
import functools
import importlib
import json
import math
import pkgutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from runs import DATA, train
from steps import abstract_step_of, step_of

from jaxmuon.cli import main
from jaxmuon.models import ops
from jaxmuon.models.layers.experts import dispatch
from jaxmuon.models.ops.attention.dense import attention_with_logsumexp
from jaxmuon.models.ops.experts import grouped_matmul as grouped
from jaxmuon.models.ops.kernels import Kernel, Kernels, Op, normal_like
from jaxmuon.models.ops.varying import vary
from jaxmuon.training.checkpoint.manifest import manifest_without_orbax
from jaxmuon.training.config.files import load_config, stored_config
from jaxmuon.training.kernels import checks
from jaxmuon.training.kernels import choice as kernel_choice
from jaxmuon.training.kernels.checks import Outcome, Timing, comparisons, kernel_names
from jaxmuon.training.kernels.choice import goes_by_time, with_chosen_kernels
from jaxmuon.training.kernels.op_calls import rival_calls
from jaxmuon.training.state import KernelChoice
from jaxmuon.training.step.train_step import available_kernels

LLAMA = "model.model_type=llama", "model.num_hidden_layers=1", "mesh.stage=1"
WIDE = "dtype=bfloat16", "model.hidden_size=512", "model.intermediate_size=1024"


def step_for(*overrides, architecture="cpu"):
    config = load_config("glm5-tiny", overrides)
    return step_of(config, kernels=available_kernels(config.kernels, architecture))


def always(*_, **__):
    return True


def plant_two(monkeypatch):
    """The layer goes round this op when it has no kernel, so its reference is never called in a step."""
    kernels = tuple(Kernel(name, ("cpu",), attention_with_logsumexp.reference, always) for name in ("first", "second"))
    op = dataclasses.replace(attention_with_logsumexp, kernels=kernels)
    monkeypatch.setattr("jaxmuon.models.ops.attention.dense.attention_with_logsumexp", op)


@pytest.fixture(scope="module")
def llama():
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant_two(monkeypatch)
        train_step = step_for(*LLAMA)
        for names in ([], ["first"], ["first", "second"]):  # It keeps these traces.
            train_step.dry_run_with(train_step.kernels.leaving_out(("attention", name) for name in names))
    return train_step


@pytest.fixture
def device(monkeypatch):
    """An accelerator on which each kernel takes its `seconds`, and those that are `wrong` fail their comparison."""
    device = types.SimpleNamespace(seconds={}, wrong=set(), compared=[], timed=[])

    def check_call(train_step, kernels, call):
        device.compared.append(call.kernel)
        return Outcome(call.op, call.kernel, call.shapes, (0.0,), "differs" if call.kernel in device.wrong else "")

    def time_call(train_step, kernels, call):
        device.timed.append(call)
        seconds = float(device.seconds[call.kernel])
        return Timing(seconds, "does not run" if seconds == math.inf else "")

    monkeypatch.setattr(kernel_choice, "check_call", check_call)
    monkeypatch.setattr(kernel_choice, "time_call", time_call)
    monkeypatch.setattr(kernel_choice, "goes_by_time", always)
    plant_two(monkeypatch)
    return device


def chosen(train_step, stored=None):
    train_step, choice = with_chosen_kernels(train_step, stored)
    assert kernel_names(train_step) == [name for names in choice.ops.values() for name in names]
    return choice.ops


@pytest.mark.parametrize(
    ("first", "second", "reference", "wrong", "expected"),
    [
        (1, 2, 3, [], ["first"]),
        (2, 1, 3, [], ["second"]),
        (2, 3, 1, [], []),
        (1.04, 1.02, 1, [], ["first"]),
        (1.06, 1.02, 1, [], ["second"]),
        (1, 2, 3, ["first"], ["second"]),
        (3, 1, 2, ["second"], []),
        (1, 2, 3, ["first", "second"], []),
        (math.inf, 2, math.inf, [], ["second"]),
    ],
)
def test_the_fastest_right_one_wins_unless_it_is_close(first, second, reference, wrong, expected, llama, device):
    device.seconds = {"first": first, "second": second, None: reference}
    device.wrong = set(wrong)
    assert chosen(llama) == {"attention": expected}
    assert device.compared == ["first", "second"]
    assert len(device.timed) == len(set(device.timed))


@pytest.mark.parametrize(("wrong", "expected"), [([], ["first"]), (["first"], ["second"]), (["first", "second"], [])])
def test_a_cpu_times_nothing_and_compares_whatever_steps_in(wrong, expected, llama, device, monkeypatch):
    monkeypatch.setattr(kernel_choice, "goes_by_time", goes_by_time)
    device.wrong = set(wrong)
    assert chosen(llama) == {"attention": expected}
    assert device.compared == wrong + expected
    assert device.timed == []


@pytest.mark.parametrize(
    ("kind", "names", "wrong", "expected", "compared"),
    [
        ("cpu", ["second"], [], ["second"], ["second"]),
        ("cpu", [], [], [], []),
        ("cpu", ["second"], ["second"], ["first"], ["second", "first"]),
        ("cpu", ["one that is gone"], [], ["first"], ["first", "second"]),
        ("NVIDIA H200", ["second"], [], ["first"], ["first", "second"]),
    ],
)
def test_a_stored_choice_stands_if_it_can(kind, names, wrong, expected, compared, llama, device):
    device.seconds = {"first": 1, "second": 2, None: 3}
    device.wrong = set(wrong)
    assert chosen(llama, KernelChoice(kind, {"attention": names})) == {"attention": expected}
    assert device.compared == compared
    assert bool(device.timed) == (names != expected)


def test_the_setting_beats_a_stored_choice(device):
    assert chosen(step_for(*LLAMA, "kernels={attention: xla}"), KernelChoice("cpu", {"attention": ["first"]})) == {}
    assert device.compared == []


def test_the_reference_is_timed_at_its_own_tiles(device, monkeypatch):
    op = dataclasses.replace(
        grouped.grouped_matmul, kernels=(Kernel("tiled", ("cpu",), grouped.grouped_matmul.reference, always),)
    )
    monkeypatch.setattr(grouped, "grouped_matmul", op)
    monkeypatch.setattr(dispatch, "grouped_matmul", op)
    device.seconds = {"tiled": 2, None: 1}
    train_step = step_for("mesh.stage=1", "model.num_hidden_layers=2", "kernels={sparse attention: xla}")
    assert chosen(train_step) == {"grouped matmul": []}
    rows = {(call.kernel, int(call.shapes.split("x")[1]) == grouped.KERNEL_TILE) for call in device.timed}
    assert rows == {("tiled", True), (None, False)}


@pytest.mark.parametrize(("seconds", "expected"), [(1, ["Pallas symmetric product"]), (3, [])])
def test_muons_kernel_must_be_faster_too(seconds, expected, device):
    device.seconds = {"Pallas symmetric product": seconds, None: 2}
    assert chosen(step_for(*LLAMA, *WIDE, architecture="tpu")) == {"symmetric product": expected}


def test_muons_matrices_are_timed_as_many_as_a_device_has():
    train_step = step_for(*LLAMA, *WIDE, "model.num_hidden_layers=3", "mesh.data=2", architecture="tpu")
    calls = rival_calls(train_step, "symmetric product", train_step.kernels, train_step.kernels)
    batches = {call.shapes: len(jax.eval_shape(call.workload.sample)) for call in calls}
    assert (batches["512x1024"], batches["1024x512"]) == (3, 2)  # Of six gate and up projections, and three down.


def test_a_checkpoint_keeps_the_choice(device, tmp_path, capsys):
    def stored(step):
        return manifest_without_orbax(tmp_path / "checkpoints" / str(step)).kernels

    short = "mesh.stage=1", "data.held_out=0", "optimizer.name=adamw"
    device.seconds = {"first": 2, "second": 1, None: 3}
    train(tmp_path, *short, "steps=1", "kernels={expert exchange: xla}")
    assert stored(1) == {"device_kind": "cpu", "ops": {"attention": ["second"]}}
    device.seconds["first"] = 0.5
    train(tmp_path, *short, "steps=2")
    assert stored(2) == stored(1)
    assert "Kernels  attention: second, as in the checkpoint" in capsys.readouterr().out


@pytest.mark.parametrize("run", ["run-v1", "run-v2"])
def test_earlier_checkpoints_have_no_choice(run):
    for path in (DATA / run / "checkpoints").iterdir():
        manifest = manifest_without_orbax(path)
        assert manifest.kernel_choice is None
        assert stored_config(manifest.config).kernels == "auto"


def test_a_stored_config_loads_whatever_became_of_its_ops():
    manifest = manifest_without_orbax(next((DATA / "run-v2" / "checkpoints").iterdir()))
    config = json.loads(json.dumps(manifest.config)) | {"kernels": {"gone": "xla"}}
    assert stored_config(config).kernels == {"gone": "xla"}


@pytest.mark.parametrize("off", ["expert exchange", "symmetric product"])
def test_one_op_can_be_turned_off(off):
    layout = "mesh.stage=1", "mesh.data=2", "mesh.expert=2", "model.num_hidden_layers=2"
    config = load_config("glm5-tiny", [*layout, *WIDE, f"kernels={{{off}: xla, grouped matmul: auto}}"])
    train_step = abstract_step_of(config, kernels=available_kernels(config.kernels, "tpu"))
    some = {"expert exchange", "grouped matmul", "symmetric product"}
    assert some - {call.op for call in comparisons(train_step)} == {off}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            ["train", "glm5-tiny", "kernels={exchange: xla}"],
            "'exchange', which is not an op.*expert exchange.*symmetric",
        ),
        (["check", "kernels.ragged_dot=xla"], "'ragged_dot', which is not an op"),
        (["eval", str(DATA / "run-v2"), "kernels={exchange: xla}"], "'exchange', which is not an op"),
        (["plan", "glm5-tiny", "kernels={attention: off}"], "kernels is {'attention': 'off'}, but must be auto, xla"),
    ],
)
def test_a_mistake_in_the_setting_is_named(command, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        main(command)


def test_no_op_waits_for_a_late_import_to_be_named():
    before = ops.op_names()
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    assert ops.op_names() == before


def call_on_two_devices(reference, run, *arguments):
    """The first argument differs between the devices, and the others do not."""

    def sample(key, *types):
        return normal_like(jax.random.fold_in(key, 1), types)

    op = Op("attention", reference, sample, (Kernel("planted", ("cpu",), run, always),), 1e-3)
    mesh = Mesh(np.reshape(jax.devices()[:2], (2, 1)), ("data", "tensor"))

    def layer():
        op(vary(arguments[0], frozenset(["data"])), *arguments[1:])

    with ops.use_kernels(Kernels("cpu")), ops.record_kernel_calls() as calls:
        jax.eval_shape(jax.shard_map(layer, mesh=mesh, in_specs=(), out_specs=jax.P()))
    return calls[0], mesh


@pytest.mark.parametrize(
    ("reference", "dtype", "passes"),
    [
        (lambda x: (jnp.sin(x), jnp.argmax(x, -1), jnp.sum(x**2)), jnp.float32, 2),
        (lambda x: jnp.argmax(x, -1), jnp.float32, 1),
        (lambda x: x + 0.5, jnp.int32, 1),
    ],
    ids=["some results have no gradient", "none has", "no argument has"],
)
def test_integers_are_compared_and_timed_too(reference, dtype, passes):
    def errors(run):
        call, mesh = call_on_two_devices(reference, run, jnp.zeros((8, 4), dtype))
        sampling, running = ops.workload_programs(ops.workload_of(call), mesh)
        assert len(running(sampling())) == passes
        return ops.on_every_device(functools.partial(ops.compare_call, call), mesh)()

    assert errors(reference).tolist() == [0] * passes
    assert errors(lambda x: reference(x[::-1])).min() > 0.1


def test_what_is_timed_is_both_passes_and_no_sampling():
    call, mesh = call_on_two_devices(jnp.matmul, lambda x, w: 2 * x @ w, jnp.zeros((3, 4)), jnp.zeros((4, 5)))
    sampling, running = ops.workload_programs(ops.workload_of(call), mesh)
    inputs = sampling()
    (x, w), (cotangent,) = jax.device_get(inputs)
    result, (_, weight_gradient) = running(inputs)
    np.testing.assert_allclose(result, 2 * x @ w, atol=1e-5)
    np.testing.assert_allclose(weight_gradient[0], 2 * (x.mT @ cotangent).sum(0), atol=1e-5)
    assert "random" not in str(running.trace(inputs).jaxpr)


def test_the_time_is_the_best_after_a_warm_up(monkeypatch):
    durations = iter([0.5, 4, 3, 2, 5, 6])
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    class Pending:
        def block_until_ready(self):
            clock.now += next(durations)

    monkeypatch.setattr(checks, "time", clock)
    assert checks.best_seconds(Pending) == 2


def test_a_time_is_the_slowest_processes(llama, monkeypatch):
    (call,) = comparisons(llama)
    monkeypatch.setattr(checks, "best_seconds", lambda run: float(len(run())))
    monkeypatch.setattr("jaxmuon.training.cluster.sync.from_all_processes", lambda own: [own, 3 * own])
    assert checks.time_call(llama, llama.kernels, call) == Timing(6.0)  # Its two passes count as a second each.
