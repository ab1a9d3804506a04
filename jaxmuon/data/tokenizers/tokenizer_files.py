"""Finds a tokenizer's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path

from jaxmuon.data.tokenizers.special_tokens import ADDED, GENERATION, MODEL_CONFIG, SETTINGS, SPEC, SPECIALS
from jaxmuon.data.tokenizers.tiktoken_format import spec_of
from jaxmuon.io.buckets import local_copy
from jaxmuon.io.hub import download
from jaxmuon.io.paths import as_path, is_in_bucket

__all__ = ["MAIN_FILES", "has_tokenizer"]

_CONFIGS = (SPEC, SETTINGS, SPECIALS, ADDED, GENERATION, MODEL_CONFIG)
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TIKTOKEN = ("tiktoken.model", "*.tiktoken")
MAIN_FILES = (SPEC, *_TIKTOKEN)
# Nothing here runs these. They go into an export for slow tokenizers, and for llama.cpp's converter.
_VOCABULARIES = ("tokenizer.model*", "spiece.model", "sentencepiece*.model", *_TIKTOKEN)
_OTHERS = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenization_*.py")
_PATTERNS = (*_CONFIGS, *_CHAT_TEMPLATES, *_VOCABULARIES, *_OTHERS)


def locate_tokenizer(name: str, revision: str | None) -> Path:
    """The `tokenizer.json` of a path or of a model on the hub, or failing that, its vocabulary in tiktoken's format."""
    path = as_path(name)
    if is_in_bucket(path) and not path.exists():
        raise ValueError(f"{name} does not exist.")
    if is_in_bucket(path):
        is_file = path.is_file()
        path = local_copy(path.parent, [*_PATTERNS, path.name]) / path.name if is_file else local_copy(path, _PATTERNS)
    if not path.exists() and path.suffix != ".json":
        path = download(name, revision, _PATTERNS, is_not="`bytes` or a file")
    if path.is_dir():
        path = _main_file(path) or path / SPEC
    if not path.is_file():
        raise ValueError(f"{path} does not exist.")
    return path


def read_tokenizer_files(path: Path) -> dict[str, bytes]:
    """A `tokenizer.json` and what is beside it, the model's config included, by their paths within its folder."""
    beside = sorted(file for pattern in _PATTERNS for file in path.parent.glob(pattern) if file.is_file())
    files = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in beside}
    if not any(map(path.match, _TIKTOKEN)):
        return files | {SPEC: path.read_bytes()}
    return files | {SPEC: json.dumps(spec_of(files, path.name)).encode()}


def has_tokenizer(folder: Path) -> bool:
    return _main_file(folder) is not None


def _main_file(folder: Path) -> Path | None:
    return next((path for pattern in MAIN_FILES for path in sorted(folder.glob(pattern))), None)
