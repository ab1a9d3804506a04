"""How tokens are chosen: what a caller asks for, over what the model's `generation_config.json` says."""

import json
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeInt

from jaxmuon.models.hf.generation import GENERATION_CONFIG

Sequences = list[Annotated[list[NonNegativeInt], Field(min_length=1)]]

# The settings that are not implemented, each with the value at which it changes nothing.
_REFUSED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("stop_strings", "max_time", "sequence_bias", "exponential_decay_length_penalty")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OF_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class GenerationSettings(pydantic.BaseModel):
    """Under their names in transformers. A `temperature` of 0 is greedy, and a `top_k` of 0 keeps every token."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: NonNegativeInt = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None
    max_length: NonNegativeInt | None = None
    max_new_tokens: NonNegativeInt | None = None
    suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    begin_suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    bad_words_ids: Sequences = Field(default_factory=list)


def generation_config_of(model: Any) -> dict[str, Any]:
    return parse_generation_config(dict(getattr(model, "companion_files", ())))


def parse_generation_config(companions: Mapping[str, bytes]) -> dict[str, Any]:
    return json.loads(companions.get(GENERATION_CONFIG, "{}"))


def choose_settings(stored: Mapping[str, Any], asked: Mapping[str, Any], *, sample: bool) -> GenerationSettings:
    """What is `asked` wins, unless it is None. It is greedy unless that, or `sample`, asks for sampling."""
    check_asked(asked)
    asked = {name: value for name, value in asked.items() if value is not None}
    is_truncated = asked.get("top_k", 0) > 0 or asked.get("top_p", 1) < 1
    is_sampled = bool(asked.get("temperature", sample or is_truncated))
    stored = {name: value for name, value in stored.items() if value not in (None, [], {})}
    refused = _REFUSED | (_REFUSED_IN_SAMPLING if is_sampled else {})
    names = [name for name, neutral in refused.items() if stored.get(name, neutral) != neutral]
    way_out = "--ignore-generation-config, or use_generation_config=False, does without that file's settings."
    if names:
        raise ValueError(
            f"The model's {GENERATION_CONFIG} sets {', '.join(names)}, which is not implemented. {way_out}"
        )
    if is_sampled:
        stored = {"temperature": 1, **stored, "top_k": stored.get("top_k") or 0}
    else:
        stored = {name: value for name, value in stored.items() if name not in _OF_SAMPLING}
    try:
        return GenerationSettings.model_validate(stored | asked)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        raise ValueError(
            f"In the model's {GENERATION_CONFIG}, {details['loc'][0]} has {reprlib.repr(details['input'])}, but "
            f"{details['msg'].removeprefix('Input ')}. {way_out}"
        ) from None


def check_asked(asked: Mapping[str, Any]) -> None:
    rules = {
        "max_tokens": (numbers.Integral, lambda x: x >= 0, "an integer, 0 or more"),
        "temperature": (numbers.Real, lambda x: 0 <= x < math.inf, "0, which is greedy, or a finite number above"),
        "top_p": (numbers.Real, lambda x: 0 < x <= 1, "above 0 and at most 1, which keeps every token"),
        "top_k": (numbers.Integral, lambda x: x >= 0, "an integer above 0, or 0 to keep every token"),
        "repetition_penalty": (numbers.Real, lambda x: 0 < x < math.inf, "above 0, where 1 is no penalty"),
    }
    for name, value in asked.items():
        kind, is_in_range, wanted = rules[name]
        if value is not None and (isinstance(value, bool) or not (isinstance(value, kind) and is_in_range(value))):
            raise ValueError(f"{name} is {value!r}, but must be {wanted}.")
