"""`jaxmuon generate`: what a run's model, or a Hugging Face one, writes after a prompt, or after each of a file's."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxmuon.commands.errors import checking
from jaxmuon.data import stream_decoded
from jaxmuon.inference.prompts import Prompt, PromptEncoder, read_prompts
from jaxmuon.inference.settings import inference_settings
from jaxmuon.inference.text_model import Request, TextModel, open_text_model
from jaxmuon.io.console import show
from jaxmuon.models.generation import check_asked, choose_settings, token_budget
from jaxmuon.models.inputs import check_vocabulary
from jaxmuon.training.monitoring.console import counting

_SEEDS = 2**32
_DEFAULT_MAX_TOKENS = 256
_BATCHES_SORTED_TOGETHER = 32  # The output keeps the file's order, and so waits for all of these.
_ON_ONE_LINE = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def run(arguments: Namespace) -> None:
    """Python handles no signal while its main thread compiles or waits for a device, so another does the work."""
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(_write_continuation, arguments).result()
        except KeyboardInterrupt:
            print("\njaxmuon: interrupted.", file=sys.stderr, flush=True)
            os._exit(130)


def _write_continuation(arguments: Namespace) -> None:
    with checking():
        asked = {key: getattr(arguments, key) for key in ("temperature", "top_p", "top_k", "repetition_penalty")}
        check_asked(asked | {"max_tokens": arguments.max_tokens})
        if not 0 <= arguments.seed < _SEEDS:
            raise ValueError(f"--seed is {arguments.seed}, but must be from 0 to {_SEEDS - 1}.")
        settings = inference_settings(arguments.overrides)
        prompts = [_given(arguments.prompt)] if arguments.prompts is None else read_prompts(arguments.prompts)
        if (
            settings.data.chat_template_kwargs
            and not arguments.chat
            and all(isinstance(x.content, str) for x in prompts)
        ):
            raise ValueError("data.chat_template_kwargs is set, but only a chat has a template. Add --chat.")
        with open_text_model(arguments.model, settings, step=arguments.step, ema=arguments.ema) as model:
            requests = _requests(model, prompts, asked, arguments)
            model.load()
        key = jax.random.key(arguments.seed)
        if arguments.prompts is None and not arguments.json:
            pieces = _streamed(model, requests[0], model.stream(requests, key))
        else:
            pieces = _lines(
                model, prompts, requests, key, _BATCHES_SORTED_TOGETHER * settings.batch.size, arguments.json
            )
    for piece in pieces:
        if not show(piece, end=""):
            return


def _given(text: str) -> Prompt:
    try:
        return Prompt("--prompt", text.encode(errors="surrogateescape").decode())  # An ASCII locale escapes UTF-8.
    except UnicodeError:
        raise ValueError("--prompt is not valid UTF-8.") from None


def _requests(model: TextModel, prompts: Sequence[Prompt], asked: dict, arguments: Namespace) -> list[Request]:
    stored = {} if arguments.ignore_generation_config else model.generation_config
    settings = choose_settings(stored, asked, sample=arguments.sample)
    limit = None if arguments.past_max_positions else model.config.max_positions()
    encoder = PromptEncoder(model, arguments.chat)
    requests = []
    for prompt in prompts:
        ids = encoder.encode(prompt)
        try:
            check_vocabulary(np.array(ids), np.ones(len(ids), bool), model.config.vocab_size)
            max_tokens = token_budget(arguments.max_tokens, _DEFAULT_MAX_TOKENS, len(ids), settings, limit)
        except ValueError as error:
            raise ValueError(f"{prompt.where}: {error}") from None
        requests.append(
            Request(ids, max_tokens, settings, model.template.end_of_turn if encoder.is_chat(prompt) else ())
        )
    return requests


def _streamed(model: TextModel, request: Request, columns: Iterator[np.ndarray]) -> Iterator[str]:
    has_stopped = False

    def tokens() -> Iterator[int]:
        nonlocal has_stopped
        for column in columns:
            has_stopped = column.item() in (*model.stops, *request.stops)
            if not has_stopped:
                yield column.item()

    yield from stream_decoded(model.tokenizer, request.prompt, tokens())
    yield "\n"
    if not has_stopped:
        print(f"[Cut off by --max-tokens {request.max_tokens}.]", file=sys.stderr)


def _lines(
    model: TextModel, prompts: Sequence[Prompt], requests: Sequence[Request], key: jax.Array, window: int, as_json: bool
) -> Iterator[str]:
    cut_off = 0
    for first in range(0, len(requests), window):
        own = requests[first : first + window]
        completions = dict(counting(model.complete(own, jax.random.fold_in(key, first)), len(own), "Writing"))
        for number, request in enumerate(own):
            tokens, has_ended = completions[number]
            text = "".join(stream_decoded(model.tokenizer, request.prompt, tokens))
            cut_off += not has_ended
            reason = "stop" if has_ended else "length"
            record = {"prompt": prompts[first + number].content, "completion": text, "finish_reason": reason}
            yield f"{json.dumps(record) if as_json else text.translate(_ON_ONE_LINE)}\n"
    if cut_off:
        print(f"[--max-tokens cut off {cut_off:,} of the {len(requests):,}.]", file=sys.stderr)
