"""`jaxmuon generate`: what a run's model, or a Hugging Face one, writes after a prompt."""

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmuon.commands.errors import checking
from jaxmuon.data import ChatTemplate, Tokenizer, load_tokenizer, stream_decoded
from jaxmuon.data.tokenizers.decoding import encode_prompt
from jaxmuon.io.console import show
from jaxmuon.models import ModelConfig
from jaxmuon.models.generation import (
    Stopping,
    check_asked,
    choose_settings,
    parse_generation_config,
    stopping_of,
    stream_tokens,
    token_budget,
)
from jaxmuon.models.hf import PretrainedWeights, companion_files, model_with, pretrained_config
from jaxmuon.training.checkpoint.finding import find_run, held_checkpoint
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.devices import raise_gpu_fraction
from jaxmuon.training.config.files import stored_config, trained_model
from jaxmuon.training.run_folder import RunFolder

_SEEDS = 2**32
_DEFAULT_MAX_TOKENS = 256


class Request(NamedTuple):
    """The command's flags. Those that are None are left to the model."""

    prompt: str
    chat: bool
    max_tokens: int | None
    sample: bool
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int
    ignore_generation_config: bool
    past_max_positions: bool
    ema: bool = False


class _Model(NamedTuple):
    """All but the weights, which may take minutes. `template_kwargs` are those that a run trained with."""

    config: ModelConfig
    tokenizer: Tokenizer
    companions: Mapping[str, bytes]
    template_kwargs: Mapping[str, Any]


def run(arguments: Namespace) -> None:
    """Python handles no signal while its main thread compiles or waits for a device, so another does the work."""
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(_write_continuation, arguments).result()
        except KeyboardInterrupt:
            print("\njaxmuon: interrupted.", file=sys.stderr, flush=True)
            os._exit(130)


def _write_continuation(arguments: Namespace) -> None:
    raise_gpu_fraction()
    with checking():
        request = Request(*(getattr(arguments, name) for name in Request._fields))
        pieces = stream_text(arguments.model, arguments.step, request)
    for piece in pieces:
        if not show(piece, end=""):
            return
    show("")


def stream_text(name: str, step: int | None, request: Request) -> Iterator[str]:
    """The continuation's text, a piece at a time. A user's mistake raises `ValueError` at once, before any piece."""
    asked = {key: getattr(request, key) for key in ("temperature", "top_p", "top_k", "repetition_penalty")}
    check_asked(asked | {"max_tokens": request.max_tokens})
    if not 0 <= request.seed < _SEEDS:
        raise ValueError(f"--seed is {request.seed}, but must be from 0 to {_SEEDS - 1}.")
    folder, step = find_run(name, step, request.ema)
    with held_checkpoint(folder, step) if folder else contextlib.nullcontext() as saved:
        if saved and request.ema:
            saved.check_has_average()
        described = _of_run(folder, saved, is_chosen=step is not None) if folder and saved else _of_folder(name)
        config, tokenizer, companions, template_kwargs = described
        ids, end_of_turn = _encode(request.prompt, tokenizer, template_kwargs if request.chat else None)
        stored = {} if request.ignore_generation_config else parse_generation_config(companions)
        settings = choose_settings(stored, asked, sample=request.sample)
        limit = None if request.past_max_positions else config.max_positions()
        max_tokens = token_budget(request.max_tokens, _DEFAULT_MAX_TOKENS, len(ids), settings, limit)
        weights = saved.weights(ema=request.ema) if saved else PretrainedWeights(name, config).read_all()
        model = model_with(config, weights, jnp.float32, companions)

    # A run that names no stop token has learnt its tokenizer's, which its export gets too.
    own_stops = stopping_of(model).tokens or (tokenizer.end[-1:] if folder else ())
    stopping = Stopping((*own_stops, *end_of_turn))
    prompts = np.array([ids])
    key = jax.random.key(request.seed)
    columns = stream_tokens(model, prompts, np.ones_like(prompts, bool), max_tokens, settings, key, stopping)
    return _text(columns, tokenizer, ids, stopping, max_tokens)


def _text(
    columns: Iterator[np.ndarray], tokenizer: Tokenizer, prompt: list[int], stopping: Stopping, max_tokens: int
) -> Iterator[str]:
    has_stopped = False

    def tokens() -> Iterator[int]:
        nonlocal has_stopped
        for column in columns:
            has_stopped = column.item() in stopping.tokens
            if not has_stopped:
                yield column.item()

    yield from stream_decoded(tokenizer, prompt, tokens())
    if not has_stopped:
        print(f"\n[Cut off by --max-tokens {max_tokens}.]", end="" if sys.stdout.isatty() else "\n", file=sys.stderr)


def _encode(
    prompt: str, tokenizer: Tokenizer, template_kwargs: Mapping[str, Any] | None
) -> tuple[list[int], tuple[int, ...]]:
    """The prompt's tokens, and any that end the answer's turn. With `template_kwargs`, it is a chat."""
    try:
        prompt = prompt.encode(errors="surrogateescape").decode()  # Under an ASCII locale, UTF-8 comes as escapes.
    except UnicodeError:
        raise ValueError("--prompt is not valid UTF-8.") from None
    if template_kwargs is None:
        ids = encode_prompt(tokenizer, prompt)
        end_of_turn = ()
    else:
        template = ChatTemplate(tokenizer)
        ids = template.prompt([{"role": "user", "content": prompt}], template_kwargs).tolist()
        end_of_turn = template.end_of_turn
    if not ids:
        raise ValueError("--prompt has no tokens, and this tokenizer has none that starts a text. Give it some text.")
    return ids, end_of_turn


def _of_folder(name: str) -> _Model:
    config = pretrained_config(name)
    try:
        tokenizer = load_tokenizer(name, config.revision)
    except ValueError as error:
        raise ValueError(f"To turn text into tokens, {name} needs a tokenizer.json. {error}") from None
    return _Model(config, tokenizer, companion_files(name, config.revision), {})


def _of_run(folder: RunFolder, saved: CheckpointReader, *, is_chosen: bool) -> _Model:
    if not folder.tokenizer_copy():
        raise ValueError(
            f"{folder.path} has no tokenizer, as when a run trains on prepared tokens. Copy the files of the one that "
            f"made them into {folder.tokenizer}."
        )
    if saved.manifest.ruined and not is_chosen:
        raise ValueError(
            f"{saved.path} may be ruined, as a loss, a gradient or a weight was not finite. Choose a checkpoint "
            f"with --step: an earlier one, or {saved.step} to use this one all the same."
        )
    settings = saved.manifest.config
    tokenizer = load_tokenizer(str(folder.tokenizer))
    template_kwargs = stored_config(settings).data.chat_template_kwargs
    return _Model(trained_model(settings), tokenizer, folder.kept_files(folder.model_files), template_kwargs)
