"""The added tokens and the end-of-sequence token of a tokenizer, from wherever transformers finds them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import AddedToken

SPEC = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIALS = "special_tokens_map.json"
ADDED = "added_tokens.json"
GENERATION = "generation_config.json"
MODEL_CONFIG = "config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # It takes tokenizer.json as written.
SPLITTING_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer")

_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GPT2_CLASSES = ("GPT2Tokenizer", "GPT2TokenizerFast")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END_OF_TEXT = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_SENTENCEPIECE = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# What transformers' classes assume where the files are silent, by the start of the class's name or of the model type.
_CLASS_DEFAULTS = {
    "gpt2": _END_OF_TEXT,
    "gptneo": _END_OF_TEXT,
    "codegen": _END_OF_TEXT,
    "qwen": {"eos_token": "<|endoftext|>"},
    "llama": _SENTENCEPIECE,
    "codellama": _SENTENCEPIECE,
    "mistral": _SENTENCEPIECE,
    "gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
_EARLY_LLAMA_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}

Files = Mapping[str, bytes]


def json_object(files: Files, name: str) -> dict[str, Any]:
    """A file that is absent counts as empty."""
    try:
        content = json.loads(files.get(name, b"{}"))
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{name} is not a JSON object")
    return content


def content_of(token: str | dict[str, Any] | None) -> str | None:
    """A token is written as its text, or as an object with flags. Early Llamas have an empty text for none."""
    return (token["content"] if isinstance(token, dict) else token) or None


def eos_token(files: Files) -> str | None:
    return content_of(_settings(files).get("eos_token"))


def named_tokens(files: Files) -> dict[str, str]:
    """The special tokens that have a name, such as `bos_token`, by which a chat template may refer to them."""
    settings = _settings(files)
    named = {key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str | dict)}
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        named |= extra
    texts = {key: content_of(token) for key, token in named.items()}
    return {key: text for key, text in texts.items() if text}


def added_tokens(files: Files, spec: Mapping[str, Any]) -> list[AddedToken]:
    """What the configs add to `tokenizer.json` or change in it, in the order in which new ones get their numbers."""
    settings = _settings(files)
    if settings.get("split_special_tokens"):
        raise ValueError("split_special_tokens is not implemented. Set it to false to read each as one token")
    specials = [token for token in _special_tokens(settings) if content_of(token)]
    known = {token["content"] for token in spec.get("added_tokens") or ()}
    if "added_tokens_decoder" in settings:
        numbered = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        special_texts = set(map(content_of, specials))
        taken = {token["id"] for token in spec.get("added_tokens") or ()}
        numbered = {
            number: {"content": text, "special": text in special_texts}
            for text, number in json_object(files, ADDED).items()
            if number not in taken
        }
    tokens = [numbered[number] for number in sorted(numbered)]
    known.update(map(content_of, tokens))
    for token in specials:
        if content_of(token) not in known:
            known.add(content_of(token))
            tokens.append((token if isinstance(token, dict) else {"content": token}) | {"special": True})
    return [AddedToken(token["content"], **{key: token[key] for key in _FLAGS if key in token}) for token in tokens]


def self_contained(files: Files, spec: Mapping[str, Any]) -> dict[str, bytes]:
    """The files without the model's `config.json`, and with what it or the tokenizer's class implies written out.

    A copy then gives the same tokens on its own, and beside a model of another type.
    """
    written = json_object(files, SETTINGS)
    settings = _settings(files)
    config = {} if written.get("tokenizer_class") else json_object(files, MODEL_CONFIG)
    class_name = written.get("tokenizer_class") or config.get("tokenizer_class")
    implied = {} if written.get("tokenizer_class") else {"tokenizer_class": GENERIC_CLASS}
    for key, default in _class_defaults(class_name or config.get("model_type") or "", spec).items():
        if not content_of(settings.get(key)) and settings.get(key, "") is not None:  # A null turns a default off.
            implied[key] = default
    if not content_of((settings | implied).get("eos_token")) and (eos := _eos_of_last_resort(files, spec)):
        implied["eos_token"] = eos
    result = {name: content for name, content in files.items() if name != MODEL_CONFIG}
    if implied:
        result[SETTINGS] = json.dumps(written | implied, indent=2).encode()
    if class_name in ("LlamaTokenizer", "LlamaTokenizerFast") and spec.get("normalizer") == _EARLY_LLAMA_NORMALIZER:
        result[SPEC] = json.dumps({**spec, "normalizer": None, "pre_tokenizer": _metaspace(settings)}).encode()
    splitter = spec.get("pre_tokenizer") or {}
    is_gpt2 = class_name in _GPT2_CLASSES and splitter.get("type") == "ByteLevel"
    if is_gpt2 and settings.get("add_prefix_space") and not splitter.get("add_prefix_space"):
        result[SPEC] = json.dumps({**spec, "pre_tokenizer": splitter | {"add_prefix_space": True}}).encode()
    return result


def as_its_class_splits(files: Files, spec: Mapping[str, Any], classes: Collection[str]) -> Mapping[str, Any]:
    """These `classes` of transformers split words in their own way, whatever `tokenizer.json` says."""
    settings = json_object(files, SETTINGS)
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = bool(settings.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": True}
    if name not in classes:
        return spec
    if name == "GPT2Tokenizer":
        return {**spec, "normalizer": None, "pre_tokenizer": byte_level}
    if name == "Qwen2Tokenizer":
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [words, byte_level | {"use_regex": False}]}
        return {**spec, "normalizer": {"type": "NFC"}, "pre_tokenizer": splitter}
    if "ByteLevel" in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")]):  # It only borrows Llama's class.
        return spec
    return {**spec, "normalizer": None, "pre_tokenizer": _metaspace(settings)}


def _metaspace(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers puts in the place of an early Llama's normalizer, which hides a `</s>` that follows a word."""
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def _settings(files: Files) -> dict[str, Any]:
    """`special_tokens_map.json` overrides the config, unless that is of the later kind that lists its added tokens."""
    settings = json_object(files, SETTINGS)
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" in settings:
        return settings
    specials = json_object(files, SPECIALS)
    return settings | {key: token for key, token in specials.items() if key not in _NAMED or content_of(token)}


def _special_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """The seven that every tokenizer may name, then those that a model names for itself, then those without names."""
    own = [token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str | dict)]
    extra = settings.get("extra_special_tokens", settings.get("additional_special_tokens")) or []
    return [*map(settings.get, _NAMED), *own, *(extra.values() if isinstance(extra, dict) else extra)]


def _class_defaults(name: str, spec: Mapping[str, Any]) -> dict[str, str]:
    """Only those in the vocabulary, since many tokenizers borrow a class for its code and have other tokens."""
    plain_name = name.lower().replace("_", "")
    defaults = next((tokens for start, tokens in _CLASS_DEFAULTS.items() if plain_name.startswith(start)), {})
    vocab = spec["model"].get("vocab", {})
    texts = {*(vocab if isinstance(vocab, dict) else (text for text, _ in vocab))}  # Unigram's is a list with scores.
    texts.update(token["content"] for token in spec.get("added_tokens") or ())
    return {key: text for key, text in defaults.items() if text in texts}


def _eos_of_last_resort(files: Files, spec: Mapping[str, Any]) -> str | None:
    """The first that the model stops at, if that is an added token. A config's default of 2 may be any letter."""
    texts = {token["id"]: token["content"] for token in spec.get("added_tokens") or ()}
    texts |= {number: text for text, number in json_object(files, ADDED).items()}
    for number, token in json_object(files, SETTINGS).get("added_tokens_decoder", {}).items():
        texts[int(number)] = token["content"]
    eos = content_of(json_object(files, SPECIALS).get("eos_token"))
    if eos:
        return eos
    for name in (GENERATION, MODEL_CONFIG):
        stops = json_object(files, name).get("eos_token_id")
        for number in stops if isinstance(stops, list) else [stops]:
            if number in texts:
                return texts[number]
    return None
