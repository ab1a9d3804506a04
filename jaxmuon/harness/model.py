"""A model as lm-evaluation-harness asks for one. It makes the tokens that the harness's transformers back end does."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxmuon.data.chat.template import find_templates
from jaxmuon.data.tokenizers.decoding import decode, encode_prompt
from jaxmuon.data.tokenizers.special_tokens import named_tokens
from jaxmuon.inference.settings import inference_settings
from jaxmuon.inference.text_model import Request, open_text_model
from jaxmuon.models.generation import Continuation, choose_settings, likelihoods
from jaxmuon.models.inputs import check_vocabulary
from jaxmuon.training.monitoring.console import counting

_DEFAULT_POSITIONS = 2048
_DEFAULT_MAX_TOKENS = 256
_TASK_SETTINGS = ("temperature", "top_p", "top_k", "repetition_penalty")

_log = logging.getLogger(__name__)


@register_model("jaxmuon")
class JaxmuonLM(TemplateLM):
    """For `lm_eval.simple_evaluate`. Its arguments are those of `--model_args`.

    Args:
        pretrained: Any model that `jaxmuon eval` takes.
        overrides: Each `KEY=VALUE`, as that command takes them with `--tasks`.
        step: Which of a run's checkpoints.
        ema: Whether to take a run's average of its weights.
        max_length: The most tokens that the model reads. By default its `max_position_embeddings`.
        batch_size: How many prompts are continued at once.
        seed: For tasks that sample.
        settings: Further overrides, such as `dtype="bfloat16"`. JAX chooses the device, so a `device` is ignored.
    """

    def __init__(
        self,
        pretrained: str,
        overrides: Sequence[str] = (),
        *,
        step: int | None = None,
        ema: bool = False,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        further = [f"{key}={value}" for key, value in settings.items() if key not in ("device", "max_batch_size")]
        sizes = [] if str(batch_size).startswith("auto") else [f"batch.size={batch_size}"]
        chosen = inference_settings([*sizes, *overrides, *further])
        with open_text_model(str(pretrained), chosen, step=step, ema=ema) as self._model:
            self._model.load()
        self._key = jax.random.key(seed)
        self._named = named_tokens(self._model.tokenizer.files)
        self._uses_template = False
        self.max_length = max_length or getattr(self._model.config, "max_position_embeddings", _DEFAULT_POSITIONS)

    @property
    def eot_token_id(self) -> int:
        """A tokenizer of bytes has none, and there a text follows a line end."""
        tokens = self._named_token("eos_token") or self._model.stops or self._encode_plain("\n")
        return tokens[-1]

    @property
    def prefix_token_id(self) -> int:
        return (self._named_token("bos_token") or [self.eot_token_id])[-1]

    @property
    def tokenizer_name(self) -> str:
        return self._model.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        """A text that a chat template has begun gets no second start token."""
        has_start = "bos_token" in self._named and string.startswith(self._named["bos_token"])
        if add_special_tokens or (add_special_tokens is None and not has_start):
            return encode_prompt(self._model.tokenizer, string)
        return self._encode_plain(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return find_templates(self._model.tokenizer.files).get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open."""
        self._uses_template = True
        model = self._model
        text = model.template.render(chat_history, model.template_kwargs, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        if content.strip() not in text:
            raise ValueError("The chat template changes the task's last message, so that it cannot be continued.")
        last = content if content in text else content.strip()
        return text[: text.rindex(last) + len(last)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [request.args[0] for request in requests]
        windows = [
            (number, make_disjoint_window(window))
            for number, text in enumerate(texts)
            for window in get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        ]
        totals = [0.0] * len(texts)
        scores = self._loglikelihood_tokens([(None, *window) for _, window in windows])
        for (number, _), (log_prob, _) in zip(windows, scores, strict=True):
            totals[number] += log_prob
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        arguments = [request.args for request in requests]
        options = [normalize_gen_kwargs(own, _DEFAULT_MAX_TOKENS) for _, own in arguments]
        asked = [self._request(context, own) for (context, _), own in zip(arguments, options, strict=True)]
        texts = [""] * len(asked)
        for number, completion in counting(self._model.complete(asked, self._key), len(asked), "Writing"):
            text = decode(self._model.tokenizer, completion.tokens)
            texts[number] = postprocess_generated_text(text, options[number].get("until"), None)
            self.cache_hook.add_partial("generate_until", arguments[number], texts[number])
        return texts

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        continuations = [self._continuation(context, ending) for _, context, ending in requests]
        scores = [(0.0, True)] * len(requests)
        for number, score in counting(likelihoods(self._model.model, continuations), len(requests), "Scoring"):
            if math.isnan(score.log_prob):
                raise FloatingPointError("A log-probability is not a number. The model's weights may be ruined.")
            scores[number] = score.log_prob, score.is_greedy
            if requests[number][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[number][0], scores[number])
        return scores

    def _continuation(self, context: list[int], ending: list[int]) -> Continuation:
        if not 0 < len(ending) <= self.max_length:
            raise ValueError(f"A task scores {len(ending)} tokens, but the model can score 1 to {self.max_length}.")
        return Continuation(tuple(self._last(context + ending, self.max_length + 1)), len(ending))

    def _request(self, context: str, options: Mapping[str, Any]) -> Request:
        until = [text for text in options["until"] if text]
        max_tokens = options["max_gen_toks"]
        unknown = options.keys() - {*_TASK_SETTINGS, "until", "max_gen_toks", "do_sample"}
        if {key: options[key] for key in unknown} not in ({}, {"num_beams": 1}):
            raise ValueError(f"A task's generation_kwargs has {', '.join(sorted(unknown))}, which is not implemented.")
        if max_tokens >= self.max_length:
            raise ValueError(f"A task asks for {max_tokens} tokens, but the model has {self.max_length} positions.")
        asked = {key: options.get(key) for key in _TASK_SETTINGS}
        settings = choose_settings(self._model.generation_config, asked, sample=options["do_sample"])
        # Special tokens are not in the decoded text, so those among the stop strings are looked for as tokens.
        stops = [
            ids[0] for ids in map(self._encode_plain, until) if len(ids) == 1 and not decode(self._model.tokenizer, ids)
        ]
        stops += [*self._named_token("eos_token"), *(self._model.template.end_of_turn if self._uses_template else ())]

        def is_done(tokens: list[int]) -> bool:
            text = decode(self._model.tokenizer, tokens)
            return any(stop in text for stop in until)

        prompt = self._last(self.tok_encode(context) or [self.prefix_token_id], self.max_length - max_tokens)
        return Request(prompt, max_tokens, settings, tuple(stops), is_done)

    def _last(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count:
            _log.warning(f"A task's {len(tokens):,} tokens are too many for the model, which reads the last {count:,}.")
        check_vocabulary(np.array(tokens), np.ones(len(tokens), bool), self._model.config.vocab_size)
        return tokens[-count:]

    def _named_token(self, name: str) -> list[int]:
        return self._encode_plain(self._named[name]) if name in self._named else []

    def _encode_plain(self, text: str) -> list[int]:
        return encode_prompt(self._model.tokenizer, text)[len(self._model.tokenizer.start) :]
