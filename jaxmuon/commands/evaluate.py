"""`jaxmuon eval`: a model's loss on all of `data.path`."""

import contextlib
import json
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmuon.commands import tasks
from jaxmuon.commands.errors import checking, tidying_on_signals
from jaxmuon.commands.processes import joining
from jaxmuon.data import BYTES, Catalog, ChatSource, Packed, Source, Tokenizer, held_out_batches
from jaxmuon.data.sampling.holding_out import longest_trained
from jaxmuon.io.console import show
from jaxmuon.training.checkpoint.finding import find_run, held_path
from jaxmuon.training.checkpoint.manifest import Manifest, manifest_without_orbax
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.launch import Join, load_together
from jaxmuon.training.cluster.layout import ONE_DEVICE
from jaxmuon.training.cluster.logger import log, logging_to_console
from jaxmuon.training.cluster.mesh import build_mesh, devices_for, is_main_process
from jaxmuon.training.cluster.sync import check_same, check_same_settings, main_process_first, raise_on_all_hosts
from jaxmuon.training.config.files import (
    outline_layout,
    read_overrides,
    read_settings,
    revised,
    stored_config,
    trained_model,
)
from jaxmuon.training.config.ops import check_op_names
from jaxmuon.training.config.settings import Config, LayoutSettings
from jaxmuon.training.config.specs import data_spec, step_spec
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.inputs.lineage import position_at_end
from jaxmuon.training.inputs.reference import ReferenceTable
from jaxmuon.training.inputs.sampling import Sampler, describe_source, new_sampler
from jaxmuon.training.inputs.scored import Trained
from jaxmuon.training.inputs.sources import (
    SourceFiles,
    TokenizedSource,
    find_sources,
    open_source,
)
from jaxmuon.training.inputs.tokens import check_tokens, choose_tokenizer
from jaxmuon.training.kernels.choice import with_chosen_kernels
from jaxmuon.training.migrate import names_documents
from jaxmuon.training.monitoring.console import counting
from jaxmuon.training.reference import Reference
from jaxmuon.training.resume import data_state_of
from jaxmuon.training.step.train_step import TrainStep
from jaxmuon.training.stored_model import Checkpointed, Pretrained, StoredModel

Score = dict[str, Any]

_KEYS = ("data", "batch", "mesh", "dtype", "kernels", "model.revision", "loss.dpo_beta", "loss.reference")
_SEQ_LEN = 1024  # For a Hugging Face model, unless it has fewer positions.
# A run's layout was for its cluster and its backward pass. Neither changes a loss.
_ONE_DEVICE = {"mesh": ONE_DEVICE, "pipeline": {"chunks_per_stage": 1}}


def run(arguments: Namespace) -> None:
    if arguments.tasks is not None:
        tasks.run(arguments)
        return
    with contextlib.ExitStack() as stack:
        with checking():
            for flag in ("include_path", "limit", "num_fewshot", "chat"):
                if getattr(arguments, flag) is not None and getattr(arguments, flag) is not False:
                    raise ValueError(f"--{flag.replace('_', '-')} goes with --tasks. Name some, or leave it out.")
            stack.enter_context(tidying_on_signals())
            options = (
                arguments.overrides,
                arguments.step,
                joining(arguments),
                arguments.past_max_positions,
                arguments.ema,
            )
            evaluate = stack.enter_context(open_evaluation(arguments.model, *options))
        score = evaluate()
    if is_main_process():
        show(json.dumps(score) if arguments.json else describe_score(score))


@contextlib.contextmanager
def open_evaluation(
    name: str,
    overrides: Sequence[str],
    step: int | None,
    join: Join | None,
    past_max_positions: bool = False,
    ema: bool = False,
) -> Iterator[Callable[[], Score]]:
    """Entering raises `ValueError` for a mistake, before anything compiles. It yields what does the work."""
    changes = _read_changes(overrides)
    folder, step = find_run(name, step, ema)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to_console(to_stderr=True))
        path = stack.enter_context(held_path(folder, step)) if folder else None
        config, processes = _load(name, path, changes, join)
        devices_for(config.layout, processes)
        check_same_settings(config.model_dump(mode="json"))
        with raise_on_all_hosts():
            train_step = TrainStep(step_spec(config), *build_mesh(config.layout, processes))
            saved = CheckpointReader(path) if path else None
            model = Checkpointed(folder, saved, ema=ema) if folder and saved else Pretrained(name, config.model)
            earlier = data_state_of(saved, folder, is_own=False) if saved and folder else None
            is_own_data = bool(saved) and not {"path", "format", "tokenizer"} & changes.get("data", {}).keys()
            found = find_sources(config.data, earlier, is_resumed=is_own_data)
        with main_process_first():  # Where hosts share the hub's cache, it downloads for all.
            model.open()
            stored = folder.tokenizer_copy() if folder and "tokenizer" not in changes.get("data", {}) else None
            tokenizer = _tokenizer(config, found, stored)
        with raise_on_all_hosts():
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxmuon-eval-")))
            opened = [open_source(own, tokenizer, config.data, cache, earlier) for own in found]
            check_tokens(opened, tokenizer, config.model.vocab_size, earlier)
            sampler = new_sampler(data_spec(config))
            sources = _samples(sampler, opened)
            if not past_max_positions:
                _check_positions(config, saved and saved.manifest, sources.values())
            counts = {"too_long": sum(map(sampler.count_too_long, opened))} if config.data.is_chat else {}
            if earlier:
                counts |= {
                    "step": earlier.step,
                    "trained_fraction": _trained_fraction(sources.values(), opened, earlier, cache),
                }
        facts = {"The checkpoint": saved and saved.step} | {f"The samples of {x}": len(y) for x, y in sources.items()}
        check_same(facts, "Give every process the same files, and --step if the run is live.")
        reference = None
        if config.data.is_preference:
            with main_process_first():
                reference = _open_reference(model, config, train_step, sources.values(), tokenizer, stack)
        yield lambda: _score(train_step, model, sources, reference) | counts


def describe_score(score: Score) -> str:
    def line(own: Score) -> str:
        if "pairs" in own:
            rewards = f"a preference accuracy of {own['reward_accuracy']:.4f}, a margin of {own['reward_margin']:.3f}"
            return f"{own['loss']:.4f} nats over {own['pairs']:,} pairs, {rewards}"
        perplexity = math.exp(own["loss"]) if own["loss"] < 700 else math.inf
        return f"{own['loss']:.4f} nats over {own['tokens']:,} tokens, a perplexity of {perplexity:,.2f}"

    several = score["sources"] if len(score["sources"]) > 1 else {}
    at = f", at step {score['step']}" if "step" in score else ""
    lines = [*(f"{name}: {line(own)}" for name, own in several.items()), f"Loss {line(score)}{at}."]
    if score.get("trained_fraction"):
        lines.append(
            f"That is no held-out loss: {score['trained_fraction']:.1%} of this data is in what the run trains on."
        )
    return "\n".join(lines)


def _read_changes(overrides: Sequence[str]) -> dict[str, Any]:
    for key in (override.partition("=")[0] for override in overrides if "=" in override):
        if key not in _KEYS and key.partition(".")[0] not in _KEYS:
            raise ValueError(f"{key} is not a setting of eval. It takes those of {', '.join(_KEYS)}.")
    changes = read_overrides(overrides)
    check_op_names(changes.get("kernels"))
    return changes


def _load(name: str, checkpoint: Path | None, changes: dict[str, Any], join: Join | None) -> tuple[Config, int | None]:
    def load() -> Config:
        if checkpoint:
            return _config(_run_settings(manifest_without_orbax(checkpoint), changes), changes)
        others = {key: value for key, value in changes.items() if key != "model"}
        return _config(_pretrained_settings(name, changes), others)

    def outline() -> LayoutSettings:
        if checkpoint or os.path.isdir(os.path.expanduser(name)):
            return load().layout
        return outline_layout({"model": {"pretrained": name}, "mesh": changes.get("mesh", {})})

    return load_together(load, outline, join)


def _run_settings(manifest: Manifest, changes: dict[str, Any]) -> dict[str, Any]:
    if "model" in changes:
        raise ValueError("model.revision is for a model on the hub. Choose among a run's checkpoints with --step.")
    config = stored_config(manifest.config)
    rows = config.batch.size // (config.batch.microbatches * config.mesh.replicas)
    # The optimizer is never built on the devices, and its settings for a weight may not suit another layout.
    own = {"batch": {"size": rows, "microbatches": 1}, "optimizer": {"learning_rate": 0}}
    data = changes.get("data")
    if isinstance(data, dict) and data.get("format", config.data.format) != config.data.format:
        own["loss"] = config.loss.model_dump(exclude={"dpo_beta", "reference", "z_weight"})  # They suit only its own.
    return config.model_dump() | own | _ONE_DEVICE


def _pretrained_settings(name: str, changes: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(changes.get("data"), dict) or not changes["data"].get("path"):
        raise ValueError("data.path is not set. Name what to score, as in data.path=test.txt, or give --tasks.")
    model = {"pretrained": name} | changes.get("model", {})
    settings = read_settings({"model": model, "output_dir": None}, [])
    seq_len = min(settings["model"].get("max_position_embeddings") or _SEQ_LEN, _SEQ_LEN)
    unused = {"output_dir": "unused", "steps": 1, "optimizer": {"learning_rate": 0}}
    return settings | unused | {"data": {"seq_len": seq_len}, "batch": {"size": 1}}


def _config(settings: dict[str, Any], changes: dict[str, Any]) -> Config:
    """Unless `batch.size` is given, each replica and microbatch gets as many rows as one had."""
    batch = changes.get("batch", {})
    if isinstance(batch, dict) and "size" not in batch:
        mesh = changes.get("mesh")
        counts = mesh.get("data") if isinstance(mesh, dict) else 1, batch.get("microbatches")
        size = settings["batch"]["size"] * math.prod(count for count in counts if type(count) is int and count > 0)
        changes = changes | {"batch": batch | {"size": size}}
    data = changes.get("data")
    if isinstance(data, dict) and data.get("format") == "text":  # A run's settings for chats would be refused.
        settings = settings | {"data": settings["data"] | {"chat_template_kwargs": {}, "ignored_fields": []}}
    return revised(settings, changes)


def _tokenizer(config: Config, found: Sequence[SourceFiles], stored: Path | None) -> Tokenizer | None:
    name = config.data.tokenizer or config.model.pretrained
    if not (stored or name):  # The run had ready-made tokens.
        return None
    is_bytes = (name or BYTES) == BYTES
    return choose_tokenizer(data_spec(config), found, None if is_bytes else stored)


def _samples(sampler: Sampler, opened: Sequence[TokenizedSource]) -> dict[str, Source]:
    sources = {}
    for source in opened:
        samples, _ = sampler.scored(source)
        sources[source.found.name] = samples
        log.info(f"Data     {describe_source(source, [samples])}")
        warning = sampler.describe_too_long(source)
        if warning:
            log.warning(f"Note     {warning}")
    return sources


def _check_positions(config: Config, run: Manifest | None, sources: Iterable[Source]) -> None:
    model = trained_model(run.config) if run else config.model
    limit = model.max_positions()
    longest = (x.split.catalog.lengths.max() if isinstance(x, ChatSource) else x.split.catalog.tokens for x in sources)
    if limit and min(config.data.seq_len, max(longest) - 1) > limit:
        raise ValueError(
            f"data.seq_len is {config.data.seq_len}, but the model has {limit} positions. Set it to {limit}, or to "
            "score beyond those, add --past-max-positions."
        )


def _trained_fraction(
    sources: Iterable[Source], opened: Sequence[TokenizedSource], earlier: DataState, cache: Path
) -> float | None:
    """How much of the data is in what the run or its parents train on. None if its folder does not tell."""
    if not all(map(names_documents, earlier.records)):
        return None
    scored = Catalog.joined([source.split.catalog for source in sources])
    try:
        listed = position_at_end(earlier, opened, cache).history.trained
        trained = [*listed, Trained(listed, earlier.large_files(), cache).in_large_files([scored])]
    except ValueError:
        return None
    return float(np.minimum(longest_trained(trained, scored.hashes), scored.lengths).sum() / scored.tokens)


def _open_reference(
    model: StoredModel,
    config: Config,
    train_step: TrainStep,
    sources: Collection[Source],
    tokenizer: Tokenizer | None,
    held: contextlib.ExitStack,
) -> Reference:
    """By default the weights that the model was tuned from. A run on pairs has kept their scores of its own."""

    def rows() -> Iterator[Packed]:
        return (source.read_packed(index) for source in sources for index in range(len(source)))

    table = ReferenceTable()
    if isinstance(model, Checkpointed):
        trained = stored_config(model.saved.manifest.config)
        if trained.data.is_preference and (trained.loss.reference, trained.dtype) == (
            config.loss.reference,
            config.dtype,
        ):
            table = ReferenceTable(model.folder.reference)
    reference = Reference(table, rows)
    source = (config.loss.reference, None) if config.loss.reference else model.start()
    if source is None and isinstance(model, Pretrained):
        log.warning("Note     The model is its own reference, so every reward is 0. Name another with loss.reference.")
    elif not reference.is_complete:
        if source is None:
            raise ValueError("The run began from random weights. Name a model to compare it with, as loss.reference.")
        reference.open(source, train_step, tokenizer, held)
    return reference


def _score(train_step: TrainStep, model: StoredModel, sources: dict[str, Source], reference: Reference | None) -> Score:
    stored = model.saved.manifest.kernel_choice if isinstance(model, Checkpointed) else None
    train_step, _ = with_chosen_kernels(train_step, stored, may_time=False)  # The times would include a backward pass.
    if reference:
        reference.fill_from_stored(train_step)
    state = model.state(train_step)
    if reference and not reference.is_complete:
        reference.fill(train_step, state)
    size = train_step.spec.batch.size
    unit = "pairs" if reference else "tokens"
    means = {}
    for name, source in sources.items():
        batches = held_out_batches(source, size, rows=train_step.own_rows())
        if reference:
            batches = (batch._replace(rows=reference.table.attach(batch.rows)) for batch in batches)
        means[name] = train_step.weighted_metrics(state, counting(batches, math.ceil(len(source) / size), "Scoring"))
        if not math.isfinite(means[name]["loss"]):
            raise FloatingPointError(f"The loss on {name} is {means[name]['loss']}. The model's weights may be ruined.")
    counts = {name: sum(map(source.target_count, range(len(source)))) for name, source in sources.items()}
    total = sum(counts.values())
    overall = {
        key: sum(means[name][key] * counts[name] for name in sources) / total for key in next(iter(means.values()))
    }
    return overall | {unit: total, "sources": {name: means[name] | {unit: counts[name]} for name in sources}}
