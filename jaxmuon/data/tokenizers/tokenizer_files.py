"""Finds a tokenizer's files, in a folder or on the Hugging Face hub."""

import os
from pathlib import Path

from jaxmuon.data.tokenizers.special_tokens import ADDED, GENERATION, MODEL_CONFIG, SETTINGS, SPEC, SPECIALS
from jaxmuon.io.hub import download
from jaxmuon.io.paths import require_local

_CONFIGS = (SPEC, SETTINGS, SPECIALS, ADDED, GENERATION, MODEL_CONFIG)
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# Nothing here reads or runs these. They go into an export for slow tokenizers, and for llama.cpp's converter.
_VOCABULARIES = ("tokenizer.model*", "spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken")
_OTHERS = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenization_*.py")
_PATTERNS = (*_CONFIGS, *_CHAT_TEMPLATES, *_VOCABULARIES, *_OTHERS)


def locate_tokenizer(name: str, revision: str | None) -> Path:
    """The `tokenizer.json` of a path or of a model on the hub."""
    require_local("The tokenizer", name)
    path = Path(os.path.expanduser(name))
    if not path.exists() and path.suffix != ".json":
        path = download(name, revision, _PATTERNS, is_not="`bytes` or a file")
    if path.is_dir():
        path /= SPEC
    if not path.is_file():
        raise ValueError(f"{path} does not exist.")
    return path


def read_tokenizer_files(path: Path) -> dict[str, bytes]:
    """A `tokenizer.json` and what is beside it, the model's config included, by their paths within its folder."""
    beside = sorted(file for pattern in _PATTERNS for file in path.parent.glob(pattern) if file.is_file())
    files = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in beside}
    return files | {SPEC: path.read_bytes()}
