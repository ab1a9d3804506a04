"""A model that the trainer has never heard of, through the public names."""

import logging
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from phases import dataset
from runs import DATA, assert_same_course, read_metrics, saved_steps, saved_weights
from steps import save_config, step_of

import jaxmuon
from jaxmuon.cli import main
from jaxmuon.models import ModelConfig, PipelineLayer, declare, load_pretrained, register
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training import export, train
from jaxmuon.training.config.files import load_config
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step import train_step as step


class Count(nnx.Variable):
    pass


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        self.fault, self.deterministic = config.fault, False
        self.mix = nnx.Linear(8, 8, rngs=rngs)
        self.table = nnx.Param(jnp.ones((8, 8)))  # Named and shaped like no norm.
        self.bias = nnx.Param(jnp.full(8, 0.5), **declare(float32=True))
        self.by_adam = nnx.Param(jnp.ones((8, 8)), **declare(rule="adamw"))
        self.fixed = nnx.Param(jnp.ones(8), **declare(rule=jaxmuon.Frozen()))
        self.steps = Count(jnp.int32(7))
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs) if config.dropout else None

    def __call__(self, x):
        if self.fault == "call":
            raise ValueError("a slip")
        self.sow(nnx.Intermediate, "step" if self.fault == "taken name" else "is_training", not self.deterministic)
        if self.fault == "later names":
            self.sow(nnx.Intermediate, "tokens_seen", 2.0)
            self.sow(nnx.Intermediate, "max_attention_logit", 3.0)
        self.sow(nnx.Intermediate, "bias_bits", jnp.finfo(self.bias.dtype).bits)
        self.sow(nnx.Intermediate, "table_bits", jnp.finfo(self.table.dtype).bits)
        mixed = jnp.tanh(self.mix(x) @ (self.table[...] * self.by_adam[...]) / 8 + self.bias[...]) * self.fixed[...]
        return x + (self.dropout(mixed) if self.dropout else mixed).astype(x.dtype)


def score(embed, x, batch):
    return jnp.mean(batch.weights * optax.softmax_cross_entropy_with_integer_labels(embed.attend(x), batch.targets))


@register
class Toy(ModelConfig):
    model_type: str = "toy"
    dropout: float = 0.0
    fault: (
        Literal["build", "call", "forgotten", "misnamed", "no loss", "taken name", "later names", "lone weight"] | None
    ) = None
    shifts: tuple[int, ...] = (1, 2)
    pairs: tuple[tuple[int, int], ...] = ()

    def build(self, rngs, axes):
        if self.fault == "build":
            raise ValueError("a slip")
        layers = nnx.List(Layer(self, rngs) for _ in range(self.num_hidden_layers))
        return nnx.Dict(embed=nnx.Embed(self.vocab_size, 8, rngs=rngs), layers=layers)

    def pipeline_layers(self, model, loss):
        if self.fault == "lone weight":
            PipelineLayer(model.embed.embedding)
        name, used = "blocks" if self.fault == "misnamed" else "layers", model.layers[self.fault == "forgotten" :]
        layers = {f"{name}/{n}": PipelineLayer(layer) for n, layer in enumerate(used)}
        head = {} if self.fault == "no loss" else {"head": PipelineLayer(model.embed, score, cost=1)}
        return {"embed": PipelineLayer(model.embed, cost=0)} | layers | head

    def after_step(self, state, stats, microbatches, loss):
        return {path: count + stats["layers/0/bias_bits"] // (32 * microbatches) for path, count in state.items()}


def settings(folder):
    return {
        "output_dir": str(folder),
        "steps": 4,
        "model": {"model_type": "toy", "vocab_size": 256, "num_hidden_layers": 3},
        "data": {"seq_len": 8, "path": str(DATA / "README.md")},
        "batch": {"size": 4, "microbatches": 2},
        "mesh": {"stage": 2},
        "optimizer": {"learning_rate": 0.01, "final_lr_fraction": 1.0},
    }


def test_weights_get_what_they_declare_and_otherwise_what_the_module_gave_them(tmp_path):
    config = load_config(settings(tmp_path), ["dtype=bfloat16", "optimizer.weight_decay=0"])
    train_step = step_of(config)
    before = leaves_by_path(train_step.pipe.unstack(train_step.init().params))
    assert [np.unique(before[f"layers/2/{name}"]).tolist() for name in ("table", "bias")] == [[1], [0.5]]
    assert len({float(before[f"layers/{n}/mix/kernel"][0, 0]) for n in range(3)}) == 3
    state, metrics = train_step.step(
        train_step.init(), np.random.default_rng(0).integers(256, size=(4, 9), dtype=np.int32)
    )
    moved = {
        path: np.abs(after - before[path])
        for path, after in leaves_by_path(train_step.pipe.unstack(state.params)).items()
    }
    # Only Adam's first step moves every entry by just the rate.
    assert [np.allclose(moved[f"layers/2/{name}"], 0.01, rtol=0.05) for name in ("by_adam", "table")] == [True, False]
    assert moved["layers/2/table"].any()
    assert not moved["layers/2/fixed"].any()
    assert (metrics["bias_bits"], metrics["table_bits"]) == (3 * 32, 3 * 16)
    assert "max_attention_logit" not in metrics


def test_chats_share_a_row_only_if_the_model_says_that_it_keeps_them_apart(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": "{n}", "completion": "a"}}\n' for n in range(8)))
    chats = f"data.path={tmp_path}/a.jsonl", "data.format=chat", f"data.tokenizer={DATA}/tokenizers/byte_level"

    def rows(*overrides):
        config = load_config(settings(tmp_path), ["model.vocab_size=512", "data.held_out=0", *overrides])
        return len(dataset(config, RunFolder(tmp_path)).training[0])

    assert rows(*chats) == 8
    with pytest.raises(ValueError, match="keeps_documents_apart = True"):
        rows("data.mask_documents=true")
    monkeypatch.setattr(Toy, "keeps_documents_apart", True)
    assert rows(*chats) == 2


def test_it_trains_with_dropout_resumes_and_exports(tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "jaxmuon")
    steps, whole = [], train(settings(tmp_path / "whole"), "model.dropout=0.5")
    for last in (2, 4):
        run = train(settings(tmp_path / "run"), "model.dropout=0.5", f"steps={last}", on_step=steps.append)
    assert_same_course(steps, read_metrics(whole))
    assert "Resuming from step 2" in caplog.text
    assert capsys.readouterr().out == ""
    export(run, tmp_path / "model")
    model = load_pretrained(tmp_path / "model")
    assert model.layers[1].steps[...] == 7 + 4
    chex.assert_trees_all_equal(leaves_by_path(nnx.state(model, (nnx.Param, Count))), saved_weights(run, 4))
    assert model.layers[0].dropout(jnp.ones((1, 8))).all()
    model.train()
    assert not model.layers[0].dropout(jnp.ones((8, 8))).all()


def test_an_error_in_the_callback_saves_the_run_first(tmp_path):
    def on_step(metrics):
        raise KeyError(metrics["step"])

    with pytest.raises(KeyError, match="1"):
        train(settings(tmp_path), "mesh.stage=1", "data.held_out=0", on_step=on_step)
    assert saved_steps(tmp_path) == [len(read_metrics(tmp_path))] == [2]


def test_evaluation_mode_needs_no_random_stream(tmp_path):
    config = load_config(settings(tmp_path), ["mesh.stage=1"])
    train_step = step_of(config)
    arguments = train_step.pipeline_arguments(train_step.init(), np.zeros((4, 9), np.int32))
    pipes = train_step.pipe, train_step.model.evaluation_pipe
    assert [pipe.evaluate(**arguments)[1]["layers/0/is_training"] for pipe in pipes] == [2, 0]


def test_a_name_of_the_trainers_cannot_be_sown(tmp_path):
    with pytest.raises(ValueError, match="sows or logs step"):
        train(settings(tmp_path), "model.fault=taken name")


def test_a_model_keeps_a_name_that_the_trainer_took_later(tmp_path):
    (line,) = read_metrics(train(settings(tmp_path), "model.fault=later names", "mesh.stage=1", "steps=1"))
    assert (line["tokens_seen"], line["max_attention_logit"]) == (3 * 2, 3 * 3)


def test_settings_that_a_checkpoint_would_lose_are_refused(tmp_path, no_compiling):
    config = settings(tmp_path)
    config["model"]["pairs"] = ((1, 2),)
    with pytest.raises(ValueError, match="do not survive that: pairs"):
        train(config)


@pytest.mark.slow
def test_dropout_differs_between_steps_and_is_off_in_evaluation(tmp_path):
    def losses(dropout):
        config = load_config(
            settings(tmp_path), [f"model.dropout={dropout}", "optimizer.learning_rate=0", "mesh.stage=1"]
        )
        train_step, tokens = step_of(config), np.arange(36, dtype=np.int32).reshape(4, 9)
        state, first = train_step.step(train_step.init(), tokens)
        return (
            float(train_step.evaluate(state, tokens)["loss"]),
            float(first["loss"]),
            float(train_step.step(state, tokens)[1]["loss"]),
        )

    strong, weak = losses(0.5), losses(1e-9)
    assert len(set(strong)) == 3
    assert weak == pytest.approx([strong[0]] * 3, rel=1e-6)


@pytest.fixture
def with_more_state(monkeypatch):
    """State for each weight that does not start at 0, state for each row, and a count that belongs to no weight."""
    build = step.build_optimizer

    def update(grads, state, params):
        rows = jax.tree.map(lambda total, grad: total + jnp.abs(grad).sum(-1, keepdims=True), state, grads)
        return jax.tree.map(jnp.divide, grads, rows), rows

    by_row = optax.GradientTransformation(
        lambda params: jax.tree.map(lambda w: jnp.ones_like(w[..., :1]), params), update
    )
    extra = optax.chain(optax.scale_by_rss(0.1), by_row, optax.scale_by_schedule(lambda count: 0.5**count))
    monkeypatch.setattr(step, "build_optimizer", lambda *x: optax.named_chain(("extra", extra), ("own", build(*x))))
    monkeypatch.setattr(step, "update_count", count := lambda state: state["own"]["muon"].count)
    monkeypatch.setattr("jaxmuon.training.checkpoint.save.update_count", count)


@pytest.mark.slow
def test_any_optimizer_state_is_saved_and_moves_to_another_layout(tmp_path, with_more_state, monkeypatch):
    whole, run = train(settings(tmp_path / "whole")), train(settings(tmp_path / "run"), "steps=2")
    train(settings(run), "mesh.stage=1", "mesh.data=2")
    chex.assert_trees_all_close(saved_weights(run, 4), saved_weights(whole, 4), atol=1e-5)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"optimizer/extra/2/count is absent, but int32\[\] in"):
        train(settings(run), "steps=5")


@pytest.mark.parametrize(("fault", "note"), [("call", "layers/0"), ("build", "own code")])
def test_an_error_in_the_model_keeps_its_traceback_and_its_layer(fault, note, tmp_path):
    save_config(load_config(settings(tmp_path / "run"), [f"model.fault={fault}"]), tmp_path / "toy.yaml")
    with pytest.raises(ValueError, match="a slip") as raised:
        main(["train", str(tmp_path / "toy.yaml")])
    assert note in " ".join(raised.value.__notes__)
    assert str(raised.traceback[-1].path) == __file__


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.fault=forgotten", "layers/2/bias of toy is not among its pipeline_layers"),
        ("model.fault=misnamed", "which have blocks/0/bias instead"),
        ("model.fault=no loss", "must return a scalar loss"),
        ("mesh.tensor=2", "toy shards no weight"),
        ("model.fault=lone weight", "takes an nnx.Module, not a Param"),
        ("model.shitfs=3", "model.shitfs is not a setting. Did you mean model.shifts"),
    ],
)
def test_a_mistake_in_a_family_is_named(override, message, tmp_path, no_compiling, no_type_checks):
    with pytest.raises(ValueError, match=message):
        train(settings(tmp_path / "run"), override)


def test_a_built_in_family_cannot_be_replaced():
    class Impostor(ModelConfig):
        model_type: str = "llama"

    with pytest.raises(ValueError, match="one of jaxmuon's own"):
        register(Impostor)


def test_a_field_that_an_export_would_overwrite_is_refused():
    class Typed(ModelConfig):
        model_type: str = "typed"
        dtype: str = "bfloat16"

    with pytest.raises(ValueError, match="Rename the field dtype"):
        register(Typed)
