"""A kernel that is wrong, or does not compile, is named and does not touch the run."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from runs import assert_same_course, train
from steps import step_of

from jaxmuon.cli import main
from jaxmuon.commands.check import machine_config
from jaxmuon.models.layers.experts import dispatch
from jaxmuon.models.ops.attention.dense import attention, attention_with_logsumexp
from jaxmuon.models.ops.comparison import worst_row_error
from jaxmuon.models.ops.experts.grouped_matmul import grouped_matmul
from jaxmuon.models.ops.kernels import Kernel, Kernels
from jaxmuon.optim.newton_schulz import kernels
from jaxmuon.optim.newton_schulz.symmetric import symmetric_product
from jaxmuon.training.config.files import load_config
from jaxmuon.training.kernels.checks import check_kernels, kernel_names
from jaxmuon.training.kernels.choice import with_chosen_kernels

SHORT = "steps=2", "mesh.stage=1", "data.held_out=0", "optimizer.name=adamw"
LLAMA = "model.model_type=llama", "model.num_hidden_layers=1", "mesh.stage=1"


def right(*arguments, **options):
    return attention.reference(*arguments, **options)


def wrong_in_one_row(*arguments, **options):
    return right(*arguments, **options).at[0, -1, 0].multiply(-1)


def wrong_gradient(queries, keys, *arguments, **options):
    return right(queries, jax.lax.stop_gradient(keys), *arguments, **options)


def not_a_number(*arguments, **options):
    return right(*arguments, **options).at[0, 0, 0, 0].set(jnp.nan)


def typed_as_replicated(*arguments, **options):
    return jax.lax.pmean(right(*arguments, **options), "tensor")  # Every device is given the same sample.


def cannot_be_traced(*arguments, **options):
    raise NotImplementedError("No such layout.\nA long trace.")


def cannot_be_compiled(queries, *arguments, **options):
    like = jax.ShapeDtypeStruct(queries.shape, queries.dtype)
    return right(queries + jax.ffi.ffi_call("absent", like)(), *arguments, **options)


def plant(monkeypatch, run):
    def with_logsumexp(*arguments, **options):
        return run(*arguments, **options), attention_with_logsumexp.reference(*arguments, **options)[1]

    planted = Kernel("a planted kernel", ("cpu",), with_logsumexp, lambda *_, **__: True)
    op = dataclasses.replace(attention_with_logsumexp, kernels=(planted,))
    monkeypatch.setattr("jaxmuon.models.ops.attention.dense.attention_with_logsumexp", op)


def step_for(*overrides, **options):
    config = load_config("glm5-tiny", overrides)
    return step_of(config, **options)


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (right, ""),
        (wrong_in_one_row, "differs from its reference"),
        (wrong_gradient, "differs from its reference"),
        (not_a_number, "differs from its reference by inf"),
        (typed_as_replicated, "does not compile (TypeError: its results do not vary"),
        (cannot_be_traced, "does not compile (NotImplementedError: No such layout.)"),
        (cannot_be_compiled, "does not"),
    ],
)
def test_each_fault_is_found(run, problem, monkeypatch):
    plant(monkeypatch, run)
    train_step = step_for(*LLAMA, "mesh.data=2", "mesh.tensor=2", "dtype=bfloat16")
    (outcome,) = check_kernels(train_step)
    assert (outcome.name, outcome.shapes) == ("a planted kernel", "2x64x2x24, 2x64x2x24")
    assert outcome.problem.startswith(problem)
    assert bool(outcome.problem) == bool(problem)


@pytest.mark.parametrize(
    "fault",
    [
        lambda tiles, weights, counts: (1.03 * tiles, weights, counts),
        lambda tiles, weights, counts: (tiles, weights, jnp.array([1, 0]) * counts.sum()),
    ],
    ids=["3% too large", "always the first expert"],
)
def test_small_faults_of_a_grouped_matmul_are_found(fault, monkeypatch):
    planted = Kernel("planted", ("cpu",), lambda *x: grouped_matmul.reference(*fault(*x)), lambda *_: True)
    monkeypatch.setattr(dispatch, "grouped_matmul", dataclasses.replace(grouped_matmul, kernels=(planted,)))
    train_step = step_for("mesh.stage=1", "model.num_hidden_layers=2", "model.n_routed_experts=2", "dtype=bfloat16")
    assert next(check_kernels(train_step)).problem.startswith("differs")


@pytest.mark.slow
def test_a_run_goes_on_with_the_reference(tmp_path, monkeypatch, capsys):
    plant(monkeypatch, wrong_gradient)
    expected = train(tmp_path / "xla", *SHORT, "kernels=xla")
    assert "Kernels" not in capsys.readouterr().out
    assert_same_course(train(tmp_path / "auto", *SHORT), expected)
    assert "Kernels  a planted kernel differs from its reference" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_muons_kernel_is_checked_too(is_wrong, monkeypatch):
    def planted(product):
        lower = symmetric_product(product, blocks=4)
        result = jnp.tril(lower) + jnp.tril(lower, -1).mT  # As the kernels do, it mirrors the addend too.
        return result.at[..., -128:, -128:].multiply(1.01) if is_wrong else result

    monkeypatch.setattr(kernels, "on_hopper", planted)
    sizes = "dtype=bfloat16", "model.hidden_size=512", "model.intermediate_size=1024"
    train_step = step_for(*LLAMA, *sizes, kernels=Kernels("hopper", ops_off=frozenset(["attention"])))
    outcomes = list(check_kernels(train_step))
    assert [(x.shapes, bool(x.problem)) for x in outcomes] == [
        (x, is_wrong) for x in ("512x512", "512x1024", "1024x512")
    ]
    assert kernel_names(with_chosen_kernels(train_step)[0]) == ([] if is_wrong else ["Mosaic symmetric product"])


@pytest.mark.parametrize("layout", ["mesh.tensor=3", "mesh.data=7", "mesh.data=2048 mesh.expert=512", "mesh.stage=99"])
def test_the_command_has_a_model_for_any_mesh(layout):
    key, size = layout.split()[0].removeprefix("mesh.").split("=")
    assert getattr(machine_config(layout.split()).mesh, key) == int(size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["glm5-tiny", "optimizer.lr_ratio={nope: 2}"], "nope"),
        (["mesh.data=0"], "mesh.data"),
        (["mseh.data=2"], "mseh"),
    ],
)
def test_the_command_names_a_mistake_in_one_line(arguments, message):
    with pytest.raises(SystemExit, match=f"^jaxmuon: .*{message}.*$"):
        main(["check", *arguments])


def test_rows_of_zeros_are_no_error_unless_they_differ():
    zeros = jnp.zeros((3, 2))
    assert worst_row_error(zeros, zeros) == 0
    assert worst_row_error(zeros.at[0].set(1e-3), zeros) > 1


@pytest.mark.slow
def test_the_command_checks_kernels_and_the_mesh(capsys):
    main(["check", "mesh.stage=2", "mesh.data=2", "mesh.tensor=2", "mesh.expert=4"])
    _, _, _, *rows = capsys.readouterr().out.splitlines()
    assert [(row.split("  ")[0], row.split()[-1]) for row in rows] == [
        ("sparse attention", "ok"),
        ("a small step", "ok"),
    ]
    assert "gathered attention" in rows[0]
    assert all(float(milliseconds) > 0 for milliseconds in rows[0].split()[-3:-1])
    assert "stage=2 data=2 tensor=2 expert=4" in rows[-1]


@pytest.mark.slow
def test_the_command_fails_on_a_wrong_kernel_and_on_a_wrong_collective(monkeypatch, capsys):
    plant(monkeypatch, wrong_gradient)
    scatter = jax.lax.psum_scatter
    monkeypatch.setattr(
        jax.lax,
        "psum_scatter",
        lambda *arguments, **options: scatter(*arguments, **options) / jax.lax.axis_size(arguments[1]),
    )
    with pytest.raises(SystemExit, match="1"):
        main(["check", "glm5-tiny", *LLAMA, "mesh.data=2"])
    *_, kernel, step, _, _, choice = capsys.readouterr().out.splitlines()
    assert choice == "  attention: the reference"
    assert "FAILED: it differs from its reference" in kernel
    assert "FAILED: it differs from one device's" in step
