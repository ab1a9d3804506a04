"""`jaxmuon plan`, and `train`'s refusal of a run that does not fit. Compiling takes a process of its own."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest
from steps import abstract_model_of, abstract_step_of

from jaxmuon.cli import main
from jaxmuon.commands.plan import plan_run
from jaxmuon.models.ops import NVIDIA, Kernels, architecture_of
from jaxmuon.training.cluster.devices import raise_gpu_fraction
from jaxmuon.training.cluster.hardware import TARGETS, Links, has_float8, peak_flops, target_of
from jaxmuon.training.config.files import load_config
from jaxmuon.training.planning.limits import check_fits, device_limit
from jaxmuon.training.planning.report import describe_plan
from jaxmuon.training.planning.targets import Figures, described_target

GIB = 2**30


def plan(*arguments):
    return subprocess.check_output([Path(sys.executable).with_name("jaxmuon"), "plan", *arguments], text=True)


SCRIPT = "mesh.stage=8 mesh.data=32 mesh.expert=64 batch.microbatches=64 pipeline.recompute=full"


@pytest.mark.slow
def test_the_full_size_recipe_has_the_layout_that_ranks_first():
    full = json.loads(plan("glm5-744b", "--json", "--target", "h100", "--devices", "512"))
    assert full["fits"]
    assert (full["parameters"], full["devices"]) == (753_864_119_552, 512)
    assert full["idle_fraction"] <= 0.07
    blocks = [path for stage in full["layers_per_stage"] for chunk in stage for path in chunk if "layers/" in path]
    assert sorted(blocks) == sorted(f"layers/{n}" for n in range(78))
    assert full["layouts"][0]["overrides"] == []


def test_the_scripts_own_layout_is_balanced():
    config = load_config("glm5-744b", SCRIPT.split())
    assert abstract_model_of(config).pipe.idle_fraction <= 0.10


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def one_proposal(monkeypatch):
    """Each further one would be traced."""
    monkeypatch.setattr("jaxmuon.commands.plan._PROPOSALS", 1)


def plan_8b(*overrides, **options):
    return plan_run(load_config("llama-8b", overrides), "h100", **options)


def test_the_verdict_and_the_totals(no_compiling):
    found = plan_8b()
    assert found["parameters"] == 8_030_261_248  # As in Meta's model card.
    assert found["bytes_per_device"]["total"] < found["estimated_peak_bytes"] < 28 * GIB
    assert "On 8 x h100, this layout fits: " in describe_plan(found)
    # Weights and momentum, and a second moment for the embedding, the head and the norms.
    assert found["checkpoint_bytes"] == pytest.approx(8 * 8.03e9 + 4 * 2 * 128256 * 4096, rel=1e-3)
    per_token = 6 * (8.03e9 - 128256 * 4096) + 6 * 32 * 4096 * 8192
    assert found["flops_per_step"] == pytest.approx(8 * 8192 * per_token, rel=1e-3)
    assert found["run_seconds"] == pytest.approx(100 * 8192 * per_token / (0.4 * 989e12), rel=1e-3)
    # Two gathers in bfloat16 and a reduce-scatter in float32, of the other devices' shards.
    sent = pytest.approx(7 / 8 * 8.03e9 * (2 + 2 + 4), rel=1e-3)
    assert found["traffic_bytes"] == {"stage": 0, "data": sent, "context": 0, "tensor": 0, "expert": 0}


def test_a_run_that_fits_only_a_larger_allocator_is_told_so(monkeypatch):
    overrides = "mesh.fsdp=false", "batch.size=16", "batch.microbatches=2"
    assert "JAX may use 71.20 GiB" in describe_plan(plan_8b(*overrides))  # 90% of 79.11.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    found = plan_8b(*overrides)
    assert not found["fits"]
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 lets JAX use 72.78 GiB" in describe_plan(found)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    assert plan_8b(*overrides)["fits"]


@pytest.mark.slow
def test_each_proposed_layout_is_as_its_own_plan_says():
    asked = "model.num_hidden_layers=8", "mesh.data=auto", "mesh.fsdp=false", "batch.size=32"
    found = plan_run(load_config("llama-8b", asked), "v6e", devices=4)
    assert (found["devices"], found["fits"]) == (4, False)
    assert found["layouts"]
    for layout in found["layouts"]:
        assert " ".join(layout["overrides"]) in describe_plan(found)
        own = plan_run(load_config("llama-8b", [*asked, *layout["overrides"]]), "v6e")
        assert (own["devices"], own["tokens_per_step"]) == (4, found["tokens_per_step"])
        assert own["estimated_peak_bytes"] == layout["estimated_peak_bytes"] <= 0.95 * own["limit_bytes"]


@pytest.mark.slow
def test_replicas_that_divide_no_weight_are_named_and_avoided():
    found = plan_8b("mesh.data=auto", "batch.size=48", devices=24)
    assert not found["fits"]
    assert "no axis of theirs divides by mesh.data = 24" in describe_plan(found)
    assert len(found["layouts"]) == 3


@pytest.mark.slow
def test_layouts_are_listed_even_if_auto_cannot_take_the_devices(one_proposal):
    found = plan_8b("mesh.data=auto", devices=6)
    assert "Set batch.size to 12" in describe_plan(found)
    assert (found["devices"], found["estimated_peak_bytes"]) == (6, found["layouts"][0]["estimated_peak_bytes"])


@pytest.mark.slow
def test_the_verdict_and_the_time_are_for_the_devices_that_are_asked_for(one_proposal):
    sizes = "model.num_hidden_layers=2", "batch.size=16"
    two, four = (plan_run(load_config("llama-8b", sizes), "h100", devices=count) for count in (2, 4))
    assert (two["devices"], two["fits"], two["run_seconds"]) == (2, True, pytest.approx(2 * four["run_seconds"]))
    too_small = plan_run(load_config("llama-8b", sizes), "h100", figures=Figures(memory=8), devices=1)
    assert not too_small["fits"]
    assert "On 1 x h100, it does not fit" in describe_plan(too_small)


@pytest.mark.slow
def test_a_sequence_that_no_device_can_hold_is_shared(one_proposal):
    found = plan_8b("model.num_hidden_layers=2", "data.seq_len=2097152", "batch.size=1", "mesh.data=1", devices=32)
    assert found["fits"]
    assert found["mesh"]["context"] > 1
    assert found["traffic_bytes"]["context"] > 0


def test_float8_is_refused_on_a_device_without_it(no_compiling):
    with pytest.raises(SystemExit, match=r"dtype is float8, but NVIDIA A100.* has no products in FP8"):
        main(["plan", "llama-8b", "dtype=float8", "--target", "a100-80"])
    kinds = [
        types.SimpleNamespace(platform="gpu", device_kind="", compute_capability=x) for x in ("8.6", "8.9", "gfx90a")
    ]
    assert list(map(has_float8, kinds)) == [False, True, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--devices 8", "Give their kind too"), ("--target h100 --devices 0", "must be from 1 to 131,072")],
)
def test_a_count_of_devices_that_cannot_be_planned_for_is_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", "llama-8b", *flags.split()])


def gpu(stats, kind="NVIDIA H100 80GB HBM3"):
    return types.SimpleNamespace(platform="gpu", device_kind=kind, memory_stats=lambda: stats)


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 0}], ids=["platform", "no limit", "cuda_async"])
def test_an_allocator_that_states_no_limit_may_take_the_whole_device(stats):
    assert device_limit([gpu(stats)]).bytes == TARGETS["h100"].memory_bytes
    assert device_limit([gpu(stats, "NVIDIA T4")]) is None


@pytest.mark.parametrize(
    ("kind", "capability", "architecture", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", "ampere", 312),
        ("NVIDIA L40S", "8.9", "ampere", 362),
        ("NVIDIA H200", "9.0", "hopper", 989),
        ("NVIDIA B200", "10.0", "blackwell", 2250),
        ("NVIDIA GB200", "10.0", "blackwell", 2500),
    ],
)
def test_a_gpu_is_planned_for_as_it_runs(kind, capability, architecture, teraflops):
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    assert architecture_of(device) == target_of(device).architecture == architecture
    assert architecture in NVIDIA
    assert peak_flops(device) == teraflops * 1e12


def test_a_device_of_a_tpu7x_is_half_a_chip():
    target = target_of(types.SimpleNamespace(device_kind="TPU7x"))
    assert (2 * target.peak_flops, 2 * target.memory_bytes) == (2307e12, 192 * GIB)


def test_flags_describe_any_device(capsys):
    main(["plan", "glm5-tiny", "model.num_hidden_layers=2", "mesh.stage=1", "--memory=20", "--peak=50", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["limit_bytes"] == 18 * GIB
    assert found["step_seconds"] == pytest.approx(found["flops_per_step"] / (0.4 * 50e12))
    assert "On 1 x custom, this layout fits" in describe_plan(found)


def test_flags_replace_only_their_own_figures():
    target = described_target("h100", Figures(network=25.0, link_group=4), needs_links=True)
    assert target == TARGETS["h100"]._replace(links=Links(450e9, 4, 25e9))
    target = described_target("mine", Figures(1.5, 2.0, 3.0, None, 4.0, "tpu"), needs_links=True)
    assert target[1:-1] == ("tpu", 1.5 * GIB, 2e12, Links(3e9, 8, 4e9))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 0 --peak 1", "--memory is 0, but must be a positive number of GiB"),
        ("--memory 80 --peak 989e12", "--peak is 9.89e.14, but must be a positive number of TFLOP/s"),
        ("--target h100 --link nan", "--link is nan"),
        ("--target h100 --network -1", "--network is -1"),
        ("--target h100 --link-group 0", "--link-group is 0"),
        ("--target h100 --architecture cpu", "must be one of ampere, hopper, blackwell, tpu, other"),
        ("--target mi300 --memory 192", r"give its --peak \(TFLOP/s\) too"),
        ("--memory 80 --peak 100 --devices 8", "give its --link .* and --network"),
        ("--memory 80 --peak 100 --compile", "cannot compile for custom"),
        ("--target mi300", "For another device, give --memory and --peak"),
    ],
)
def test_a_bad_figure_is_named(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", "llama-8b", *flags.split()])


def test_a_run_takes_nine_tenths_of_a_gpu_unless_the_user_has_chosen():
    program = """
import os, jax
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
from jaxmuon.training.cluster import devices
os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.5"
devices.raise_gpu_fraction()
assert options()["memory_fraction"] == 0.5
del os.environ["XLA_CLIENT_MEM_FRACTION"]
assert len(devices.start_devices(1)) == 1
assert options()["memory_fraction"] == 0.9
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_once_jax_has_started_its_own_share_stands():
    jax.devices()
    raise_gpu_fraction()
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ
    assert device_limit([gpu({"bytes_limit": 75 * GIB})]).largest == pytest.approx(92 * GIB)


def check_on_h100s(limit_gib, *overrides):
    config = load_config("llama-8b", ["mesh.fsdp=false", *overrides])
    train_step = abstract_step_of(config, kernels=Kernels("hopper"))
    devices = [gpu({"bytes_limit": limit_gib * GIB})]
    train_step.mesh = types.SimpleNamespace(
        size=train_step.mesh.size, shape=train_step.mesh.shape, local_devices=devices
    )
    check_fits(train_step)


@pytest.mark.slow
def test_a_refusal_names_the_ways_out():
    with pytest.raises(ValueError, match=r"cannot fit.*MEM_FRACTION=0\.92") as refusal:
        check_on_h100s(54)
    overrides = str(refusal.value).partition("This layout would fit")[2].partition(": ")[2].split()
    assert "mesh.fsdp=true" in overrides
    check_on_h100s(54, *overrides)


@pytest.mark.slow
def test_a_refusal_says_how_many_devices_would_do():
    with pytest.raises(ValueError, match="No layout fits these devices, but on 4 this would fit"):
        check_on_h100s(40, "mesh.data=1")


@pytest.mark.slow
def test_a_run_that_only_the_estimate_rules_out_is_warned(caplog):
    check_on_h100s(16, "mesh.fsdp=true")
    assert "A device needs an estimated" in caplog.text


def test_a_run_that_cannot_fit_this_machine_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot fit\. A device needs at least [\d,.]+ GiB \(weights.*No layout fits"):
        main(
            [
                "train",
                "glm5-tiny",
                "model.hidden_size=1000000",
                "model.vocab_size=1000000",
                f"output_dir={tmp_path / 'run'}",
            ]
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_warm_up_holds_moments_and_gradients_for_the_indexers_alone():
    text = plan("glm5-744b-indexer-warmup")
    assert "753,864,119,552" in text
    assert "MiB  optimizer state" in text
    assert "0.21 GiB  float32 gradients" in text  # 11 slots of 5.2 million weights.
