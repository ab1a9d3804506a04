"""`jaxmuon generate`: what a run's model, or a Hugging Face one, writes after a prompt."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmuon.data import ChatTemplate, Tokenizer, load_tokenizer, stream_decoded
from jaxmuon.data.decoding import encode_prompt
from jaxmuon.models import load_pretrained
from jaxmuon.models.generation import Stopping, check_sampling, stopping_of, stream_tokens
from jaxmuon.models.hf import model_with, pretrained_config
from jaxmuon.training.checkpoint.finding import find_run, held_checkpoint
from jaxmuon.training.folder import RunFolder, files_in

_SEEDS = 2**32


def stream_text(
    name: str,
    prompt: str,
    *,
    chat: bool,
    max_tokens: int,
    temperature: float,
    top_p: float,
    seed: int,
    step: int | None,
) -> Iterator[str]:
    """The continuation's text, a piece at a time. A user's mistake raises `ValueError` at once, before any piece."""
    check_sampling(max_tokens, temperature, top_p)
    if not 0 <= seed < _SEEDS:
        raise ValueError(f"--seed is {seed}, but must be from 0 to {_SEEDS - 1}.")
    run, step = find_run(name, step)
    # The tokenizer and the prompt come first, as the weights may take minutes.
    revision = None if run else pretrained_config(name).revision
    tokenizer = _run_tokenizer(run) if run else _model_tokenizer(name, revision)
    ids, end_of_turn = _encode(prompt, tokenizer, chat)
    model = _run_model(run, step) if run else load_pretrained(name, revision=revision)

    # A run that names no stop token has learnt its tokenizer's, which its export gets too.
    own_stops = stopping_of(model).tokens or (tokenizer.end[-1:] if run else ())
    stopping = Stopping((*own_stops, *end_of_turn))
    columns = stream_tokens(model, np.array([ids]), max_tokens, temperature, top_p, jax.random.key(seed), stopping)
    return _text(columns, tokenizer, ids, stopping, max_tokens)


def _text(
    columns: Iterator[np.ndarray], tokenizer: Tokenizer, prompt: list[int], stopping: Stopping, max_tokens: int
) -> Iterator[str]:
    has_stopped = False

    def tokens() -> Iterator[int]:
        nonlocal has_stopped
        for column in columns:
            if not (has_stopped := column.item() in stopping.tokens):
                yield column.item()

    yield from stream_decoded(tokenizer, prompt, tokens())
    if not has_stopped:
        print(f"\n[Cut off by --max-tokens {max_tokens}.]", end="" if sys.stdout.isatty() else "\n", file=sys.stderr)


def _encode(prompt: str, tokenizer: Tokenizer, chat: bool) -> tuple[list[int], tuple[int, ...]]:
    """The prompt's tokens, and any that end the answer's turn."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("--prompt is not valid UTF-8.") from None
    if chat:
        template = ChatTemplate(tokenizer)
        ids, end_of_turn = template.prompt([{"role": "user", "content": prompt}]).tolist(), template.end_of_turn
    else:
        ids, end_of_turn = encode_prompt(tokenizer, prompt), ()
    if not ids:
        raise ValueError("--prompt has no tokens, and this tokenizer has none that starts a text. Give it some text.")
    return ids, end_of_turn


def _model_tokenizer(name: str, revision: str | None) -> Tokenizer:
    try:
        return load_tokenizer(name, revision)
    except ValueError as error:
        raise ValueError(f"To turn text into tokens, {name} needs a tokenizer.json. {error}") from None


def _run_tokenizer(run: RunFolder) -> Tokenizer:
    if not files_in(run.tokenizer):
        raise ValueError(
            f"{run.path} has no tokenizer, as when a run trains on prepared tokens. Copy the files of the one that "
            f"made them into {run.tokenizer}."
        )
    return load_tokenizer(str(run.tokenizer))


def _run_model(run: RunFolder, step: int | None) -> Any:
    with held_checkpoint(run, step) as saved:
        if step is None and saved.manifest.ruined:
            raise ValueError(
                f"{saved.path} may be ruined, as a loss, a gradient or a weight was not finite. Choose a checkpoint "
                f"with --step: an earlier one, or {saved.step} to use this one all the same."
            )
        companions = {name: path.read_bytes() for name, path in files_in(run.model_files).items()}
        return model_with(saved.manifest.stored_config().model, saved.weights(), jnp.float32, companions)
