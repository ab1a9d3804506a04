"""A stored model with its tokenizer, its chat template and its stop tokens."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmuon.data import ChatTemplate
from jaxmuon.inference.placement import stage_meshes, weight_shardings
from jaxmuon.inference.settings import InferenceSettings
from jaxmuon.models.decoder.model import Decoder
from jaxmuon.models.generation import GenerationSettings, Stopping, parse_generation_config, stopping_of, stream_tokens
from jaxmuon.models.hf import model_with
from jaxmuon.training.stored_model import Checkpointed, StoredModel, stored_model


class Request(NamedTuple):
    """A prompt's tokens, and how to go on from them. It ends at its further `stops`, or once `is_done` says so."""

    prompt: Sequence[int]
    max_tokens: int
    settings: GenerationSettings
    stops: tuple[int, ...] = ()
    is_done: Callable[[list[int]], bool] | None = None


class Completion(NamedTuple):
    """The new tokens, without any stop token. Unless it `has_ended`, `max_tokens` has cut it off."""

    tokens: list[int]
    has_ended: bool


class TextModel:
    """All but the weights is there at once. Those may take minutes, and wait for `load`."""

    def __init__(self, stored: StoredModel, settings: InferenceSettings, meshes: list[jax.sharding.Mesh]) -> None:
        self._stored = stored
        self._settings = settings
        self.name = stored.name
        self.config = stored.config
        self.tokenizer = stored.tokenizer()
        self._companions = stored.companions()
        self.generation_config = parse_generation_config(self._companions)
        self.template_kwargs: Mapping[str, Any] = {**stored.template_kwargs, **settings.data.chat_template_kwargs}
        self._shardings = weight_shardings(self.config, meshes)
        self.model: Any = None

    @functools.cached_property
    def template(self) -> ChatTemplate:
        template = ChatTemplate(self.tokenizer)
        template.check_reads(self._settings.data.chat_template_kwargs, "data.chat_template_kwargs")
        return template

    def load(self) -> None:
        weights = self._stored.weights()
        self.model = model_with(self.config, weights, self._settings.dtype, self._companions, self._shardings)

    @functools.cached_property
    def stops(self) -> tuple[int, ...]:
        """A run that names none has learnt its tokenizer's end token, which its export gets too."""
        is_run = isinstance(self._stored, Checkpointed)
        return stopping_of(self.model).tokens or (self.tokenizer.end[-1:] if is_run else ())

    def stream(self, requests: Sequence[Request], key: jax.Array) -> Iterator[np.ndarray]:
        """Each row's next token, step by step. The `requests` differ only in their prompts."""
        lengths = np.array([len(request.prompt) for request in requests])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        prompts = np.zeros(is_real.shape, np.int64)
        prompts[is_real] = np.concatenate([request.prompt for request in requests])
        _, max_tokens, settings, stops, _ = requests[0]
        return stream_tokens(self.model, prompts, is_real, max_tokens, settings, key, Stopping((*self.stops, *stops)))

    def complete(self, requests: Sequence[Request], key: jax.Array) -> Iterator[tuple[int, Completion]]:
        """Each with its number, a batch at a time. The longest go first, so that a lack of memory shows early."""
        alike = collections.defaultdict(list)
        for number in sorted(range(len(requests)), key=lambda n: -len(requests[n].prompt)):
            request = requests[number]
            alike[request.max_tokens, request.settings.model_dump_json(), request.stops].append(number)
        most = self._settings.batch.size if isinstance(self.model, Decoder) else 1
        for numbers in alike.values():
            size = math.ceil(len(numbers) / math.ceil(len(numbers) / most))  # One for all, as each is compiled.
            for first in range(0, len(numbers), size):
                own = numbers[first : first + size]
                batch = [requests[number] for number in own]
                yield from zip(own, self._complete_batch(batch, size, jax.random.fold_in(key, own[0])), strict=True)

    def _complete_batch(self, requests: Sequence[Request], size: int, key: jax.Array) -> list[Completion]:
        stops = {*self.stops, *requests[0].stops}
        written: list[list[int]] = [[] for _ in requests]
        live = set(range(len(requests)))
        for column in self.stream([*requests, *[requests[-1]] * (size - len(requests))], key):
            for row in list(live):
                token = int(column[row])
                is_done = requests[row].is_done
                if token not in stops:
                    written[row].append(token)
                if token in stops or (is_done and is_done(written[row])):
                    live.remove(row)
            if not live:
                break
        return [Completion(tokens, has_ended=row not in live) for row, tokens in enumerate(written)]


@contextlib.contextmanager
def open_text_model(
    name: str, settings: InferenceSettings, *, step: int | None = None, ema: bool = False
) -> Iterator[TextModel]:
    """Load it before the block is left, since a live run may then drop its checkpoint."""
    meshes = stage_meshes(settings.mesh)
    with stored_model(name, settings.model.revision, step=step, ema=ema) as stored:
        yield TextModel(stored, settings, meshes)
