"""A model's settings for generating text, such as its stop tokens. They change no logit."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from jaxmuon.models.family import ModelConfig
from jaxmuon.models.hf.json_files import read_json, to_json

GENERATION_CONFIG = "generation_config.json"

# The fields of transformers' GenerationConfig that older models have in config.json.
_SAMPLING = {
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
}
_LENGTH = {"max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"}
_SEARCH = {"num_beams", "num_beam_groups", "early_stopping", "num_return_sequences", "guidance_scale"}
_PENALTIES = {
    "diversity_penalty",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "length_penalty",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "repetition_penalty",
}
_FORCED_AND_BARRED = {
    "bad_words_ids",
    "begin_suppress_tokens",
    "decoder_start_token_id",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_decoder_ids",
    "forced_eos_token_id",
    "sequence_bias",
    "suppress_tokens",
}
_OTHERS = {
    "cache_implementation",
    "output_logits",
    "output_scores",
    "remove_invalid_values",
    "renormalize_logits",
    "return_dict_in_generate",
    "token_healing",
}
GENERATION_KEYS = frozenset(_SAMPLING | _LENGTH | _SEARCH | _PENALTIES | _FORCED_AND_BARRED | _OTHERS)
_SPECIAL_TOKENS = {"bos_token_id", "eos_token_id", "pad_token_id"}


def with_special_tokens(files: Mapping[str, bytes], before: ModelConfig, now: ModelConfig) -> dict[str, bytes]:
    """A model's further files, once its config has changed. A generation config goes before `config.json`."""
    old, new = (config.model_dump(mode="json", include=_SPECIAL_TOKENS) for config in (before, now))
    changed = {key: token for key, token in new.items() if token != old.get(key)}
    if not (changed and GENERATION_CONFIG in files):
        return dict(files)
    return {**files, GENERATION_CONFIG: to_json(json.loads(files[GENERATION_CONFIG]) | changed)}


def generation_config(folder: Path) -> bytes | None:
    """The folder's `generation_config.json`. Without one, transformers looks in `config.json`, and so do we."""
    path = folder / GENERATION_CONFIG
    if os.path.lexists(path):
        read_json(path)  # A damaged file is better found now than by whoever serves the export.
        return path.read_bytes()
    settings = {key: value for key, value in read_json(folder / "config.json").items() if value is not None}
    if GENERATION_KEYS.isdisjoint(settings):
        return None
    # Once there is such a file, the stop tokens are read from it alone.
    return to_json({key: settings[key] for key in settings.keys() & (GENERATION_KEYS | _SPECIAL_TOKENS)})
