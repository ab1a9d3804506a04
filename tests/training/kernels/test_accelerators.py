"""The accelerators' path without an accelerator: run on CPU but for its kernels, lowered for TPU, compiled for H100."""

import importlib.util
import json
import subprocess
from pathlib import Path

import jax
import numpy as np
import overlap
import pytest
import roofline
from interpreters import ragged_all_to_all
from jax.sharding import AbstractDevice, AbstractMesh
from modelled import Figures
from runs import COMMAND
from steps import step_of

from jaxmuon.cli import main
from jaxmuon.models.ops.kernels import Kernels
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.mesh import abstract_mesh
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.kernels.checks import check_kernels, kernel_names
from jaxmuon.training.step.train_step import TrainStep

# The recipes with fewer layers and narrower, but still in sizes that every kernel takes.
SMALL = {
    "llama-1b": "model={vocab_size: 8192, hidden_size: 512, intermediate_size: 2048, num_hidden_layers: 2, "
    "num_attention_heads: 8, num_key_value_heads: 2}",
    "glm5-slice": "model={vocab_size: 8192, hidden_size: 512, intermediate_size: 512, num_hidden_layers: 2, "
    "num_attention_heads: 4, q_lora_rank: 128, kv_lora_rank: 128, index_n_heads: 4, index_topk: 64, "
    "moe_intermediate_size: 512}",
}
EVERY_AXIS = "mesh.stage=2 mesh.data=2 mesh.tensor=2 mesh.expert=4"
SPARSE = "model.num_hidden_layers=2 model.index_topk=4 data.seq_len=128 batch.size=4 batch.microbatches=2"

MODELLED = Path(roofline.__file__).with_name("modelled.py")

gpu_compiler = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra")


def first_moments(overrides, kernels):
    """After one step of AdamW they are a tenth of the gradients."""
    config = load_config("glm5-tiny", f"{SPARSE} optimizer.name=adamw optimizer.clip_norm=null {overrides}".split())
    train_step = step_of(config, kernels=kernels)
    state, metrics = train_step.step(
        train_step.init(), np.random.default_rng(0).integers(256, size=(4, 129), dtype=np.int32)
    )
    return (
        train_step,
        float(metrics["loss"]),
        jax.device_get(jax.tree.leaves(train_step.pipe.unstack(state.optimizer["muon"].mu))),
    )


@pytest.fixture(scope="module")
def reference():
    return first_moments("mesh.stage=1", Kernels(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        f"{EVERY_AXIS} pipeline.recompute=selective",
        "mesh.stage=1 mesh.data=2 mesh.tensor=2 mesh.expert=2 pipeline.recompute=full",
        "mesh.stage=1 mesh.data=2 mesh.tensor=2 mesh.expert=2 mesh.fsdp=true pipeline.recompute=selective",
    ],
)
def test_the_path_gives_the_references_gradients_on_every_axis(layout, reference, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    train_step, loss, moments = first_moments(layout, Kernels("tpu"))
    outcomes = {(outcome.name, outcome.problem) for outcome in check_kernels(train_step)}
    names = ["gathered attention", "ragged_dot", *(["ragged_all_to_all"] if "expert" in layout else [])]
    assert outcomes == {(name, "") for name in names}
    _, expected_loss, expected_moments = reference
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for got, expected in zip(moments, expected_moments, strict=True):
        assert np.linalg.norm(got - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layout", "names"),
    [
        ("llama-1b", "mesh.stage=1", "Pallas attention"),
        ("llama-1b", "mesh.stage=2 mesh.data=2 mesh.tensor=2 optimizer.qk_clip=100", "Pallas attention"),
        ("llama-1b", "mesh.data=2 mesh.tensor=2 mesh.fsdp=true", "Pallas attention"),
        ("glm5-slice", "mesh.stage=1 optimizer.qk_clip=100", "gathered attention, ragged_dot"),
        ("glm5-slice", f"{EVERY_AXIS} batch.microbatches=4", "gathered attention, ragged_all_to_all, ragged_dot"),
    ],
)
def test_the_recipes_lower_for_a_tpu(recipe, layout, names):
    config = load_config(recipe, [SMALL[recipe], *layout.split()])
    layout = Layout.smallest(config.layout)
    shape = abstract_mesh(layout)
    mesh = AbstractMesh(
        shape.axis_sizes, shape.axis_names, shape.axis_types, abstract_device=AbstractDevice("TPU v5", 1, "tpu")
    )
    train_step = TrainStep(step_spec(config), layout, mesh, kernels=Kernels("tpu"))
    assert ", ".join(kernel_names(train_step)) == f"{names}, Pallas symmetric product"
    traced = train_step.trace_step()
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert all(name in text for name in names.split(", ") if name.startswith("ragged"))


@pytest.mark.gpu_compiler
@gpu_compiler
@pytest.mark.parametrize(
    ("recipe", "most", "kernel_launches"),
    [("llama-1b", (23.5, 1400, 3.5), {"attention": 8}), ("glm5-slice", (124, 5100, 6.4), {"grouped matmul": 64})],
)
def test_the_recipes_compile_for_an_h100_within_their_counts(recipe, most, kernel_launches, tmp_path):
    command = [*COMMAND, "plan", recipe, SMALL[recipe], "--target", "h100", "--hlo", tmp_path / "step.txt", "--json"]
    assert json.loads(subprocess.check_output(command))["compiled"]["platform"] == "gpu"
    found = roofline.launches((tmp_path / "step.txt").read_text())
    assert not roofline.unknown_loops(found)
    gigabytes, launches, teraflops, _ = roofline.totals(found)
    assert np.all(np.less_equal((gigabytes, launches, teraflops), most))
    assert np.all(np.greater((gigabytes, launches, teraflops), np.multiply(most, 0.7)))  # Or the counter is broken.
    kernels = [launch for launch in found if launch.kind == "kernel"]
    assert any("symmetric product" in launch.op.scope for launch in kernels)
    for scope, count in kernel_launches.items():  # None is recomputed.
        assert sum(launch.times for launch in kernels if scope in launch.op.scope) == count


def modelled(*arguments):
    (figures,) = json.loads(subprocess.check_output([COMMAND[0], MODELLED, *arguments, "--json"]))
    return Figures(**figures)


@pytest.mark.gpu_compiler
@gpu_compiler
def test_stages_and_experts_on_several_hosts_hold_their_bytes():
    layout = "mesh.stage=2 mesh.data=8 mesh.tensor=2 mesh.expert=16 batch.size=32 pipeline.recompute=partial"
    sizes = "model.n_routed_experts=32", "model.num_hidden_layers=4", "pipeline.chunks_per_stage=3"
    figures = modelled("glm5-slice", SMALL["glm5-slice"], *sizes, *layout.split())
    moved, *_ = figures.totals
    assert 0.5 < figures.gibibytes <= 0.65
    assert 50 < moved <= 66
    # In each tick, a layer sends the other host its tokens or their gradients four times, and a few bytes of routing.
    ticks, tokens = 4 * 3, 4096 // 2
    to_experts, others = figures.sent
    assert 0.1 < others <= 0.15
    assert to_experts * 1e9 == pytest.approx(ticks * 4 * tokens * 512 * 2, rel=0.1)


@pytest.mark.gpu_compiler
@gpu_compiler
def test_the_full_size_recipe_holds_its_counts():
    figures = modelled("glm5-744b")
    moved, *_ = figures.totals
    to_experts, _ = figures.sent
    assert 60 < figures.gibibytes <= 67
    assert 15_000 < moved <= 19_000
    assert 50 < to_experts <= 70
    assert 790 <= figures.speed < 1000


@pytest.mark.gpu_compiler
@gpu_compiler
def test_float8_and_shared_sequences_compile_and_tokens_travel_as_bytes(tmp_path):
    layout = "dtype=float8", "mesh.context=2", "mesh.expert=2", "optimizer.name=adamw"
    layout += (
        "model={num_hidden_layers: 1, first_k_dense_replace: 0, num_nextn_predict_layers: 0}",
        "batch.microbatches=1",
    )
    command = [
        *COMMAND,
        "plan",
        "glm5-slice",
        SMALL["glm5-slice"],
        *layout,
        "--target=h100",
        "--hlo",
        tmp_path / "step",
    ]
    subprocess.check_output(command)
    found = roofline.launches((tmp_path / "step").read_text())
    in_float8 = {
        x.kind
        for x in found
        if x.flops and x.op.operands and any(y.results[0].dtype.startswith("f8") for y in x.op.operands)
    }
    assert in_float8 == {"kernel", "cuBLAS"}
    assert "u8" in {x.op.results[0].dtype for x in found if x.kind == "ragged-all-to-all"}


@pytest.mark.gpu_compiler
@gpu_compiler
def test_qk_clip_takes_its_logits_from_cudnn(tmp_path):
    overrides = SMALL["llama-1b"], "optimizer.qk_clip=100", "optimizer.name=adamw", "mesh.tensor=2"
    command = [*COMMAND, "plan", "llama-1b", *overrides, "--target", "h100", "--hlo", tmp_path / "step.txt"]
    subprocess.check_output(command)
    kernels = [launch for launch in roofline.launches((tmp_path / "step.txt").read_text()) if launch.kind == "kernel"]
    assert sum(launch.times for launch in kernels if "attention" in launch.op.scope) == 8  # As many as without it.


@pytest.mark.gpu_compiler
@gpu_compiler
@pytest.mark.parametrize(
    "layout",
    [
        "model.num_hidden_layers=6",
        "model.num_hidden_layers=16 mesh.stage=2 batch.size=32 batch.microbatches=4",
        "model.num_hidden_layers=16 mesh.stage=2 mesh.data=4 mesh.tensor=2 batch.size=32 batch.microbatches=4",
    ],
)
def test_fsdp_compiles_for_h100s_as_planned(layout, tmp_path):
    # With so small a vocabulary the blocks are nearly all, so that holding them whole would show.
    overrides = "model.vocab_size=8192", "optimizer.name=adamw", *layout.split()
    command = [*COMMAND, "plan", "llama-8b", *overrides, "--target", "h100", "--hlo", tmp_path / "step.txt", "--json"]
    plan = json.loads(subprocess.check_output(command))
    assert plan["estimated_peak_bytes"] == pytest.approx(plan["compiled"]["total"], rel=0.15)
    if "tensor" not in layout:
        overlapped, _ = overlap.shares((tmp_path / "step.txt").read_text())
        assert overlapped > 0.6


@pytest.mark.gpu_compiler
@gpu_compiler
@pytest.mark.parametrize("recipe", SMALL)
def test_the_comparisons_compile_for_h100s_on_every_axis(recipe):
    program = f"""
from jaxmuon.commands import plan
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.config import files, specs
from jaxmuon.training.kernels import checks
from jaxmuon.training.step import compiler
layout = "mesh.stage=2 mesh.data=2 mesh.tensor=2 batch.microbatches=2 mesh.expert={4 if "glm" in recipe else 1}"
config = files.load_config({recipe!r}, [{SMALL[recipe]!r}, *layout.split()])
trainer = plan.planned_step(specs.step_spec(config), Layout.smallest(config.layout), "h100", compile=True)
options = compiler.exchange_options(trainer.mesh) | compiler.ABSENT_GPU_OPTIONS
for comparison in checks.comparisons(trainer):
    with trainer.tracing():
        checks.on_every_device(comparison.measure, trainer.mesh).lower().compile(options)
"""
    subprocess.run([COMMAND[0], "-c", program], check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--target h1000", "must be one of h100, h200"), ("--target v5p --compile", "cannot compile for v5p")],
)
def test_a_target_that_cannot_be_had_is_refused(flags, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        main(["plan", "llama-1b", *flags.split()])


def test_hlo_replaces_no_other_kind_of_file(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("extends: glm5-tiny\n")
    with pytest.raises(SystemExit, match="not a compiled program"):
        main(["plan", str(path), "model.num_hidden_layers=2", "--hlo", str(path)])
    assert path.read_text() == "extends: glm5-tiny\n"


@pytest.mark.gpu_compiler
@gpu_compiler
def test_sharded_layers_on_one_stage_hold_no_more_than_the_estimate():
    """Among their collectives, the compiler is apt to put off all weights' gradients."""
    layout = "model.num_hidden_layers=6 mesh.data=1 mesh.tensor=4 mesh.fsdp=false batch.size=4 batch.microbatches=2"
    command = [*COMMAND, "plan", "llama-8b", *layout.split(), "optimizer.name=adamw", "--target", "h100", "--compile"]
    plan = json.loads(subprocess.check_output([*command, "--json"]))
    assert plan["compiled"]["total"] < 1.1 * plan["estimated_peak_bytes"]
