"""Finds a tokenizer's files, in a folder or on the Hugging Face hub."""

import errno
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm

from jaxmuon.data.files import refuse_url
from jaxmuon.data.special_tokens import ADDED, GENERATION, MODEL_CONFIG, SETTINGS, SPEC, SPECIALS

_CONFIGS = (SPEC, SETTINGS, SPECIALS, ADDED, GENERATION, MODEL_CONFIG)
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# Nothing here reads or runs these. They go into an export for slow tokenizers, and for llama.cpp's converter.
_VOCABULARIES = ("tokenizer.model*", "spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken")
_OTHERS = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenization_*.py")
_PATTERNS = (*_CONFIGS, *_CHAT_TEMPLATES, *_VOCABULARIES, *_OTHERS)


class _HiddenBar(tqdm):
    """The hub's bars show for cached files too, and a tokenizer's few megabytes need none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def locate_tokenizer(name: str, revision: str | None) -> Path:
    """The `tokenizer.json` of a path or of a model on the hub."""
    refuse_url("The tokenizer", name)
    path = Path(os.path.expanduser(name))
    if not path.exists() and path.suffix != ".json":
        path = _download(name, revision)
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


def _download(name: str, revision: str | None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(_PATTERNS), tqdm_class=_HiddenBar
            )
        )
    except (OSError, ValueError) as error:
        raise _explained(error, name) from None


def _explained(error: Exception, name: str) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return OSError(error.errno, error.strerror, huggingface_hub.constants.HF_HUB_CACHE)
    if isinstance(error, GatedRepoError):
        return ValueError(f"{name} is gated. Ask for access on its page of the hub, and log in with `hf auth login`.")
    reason = str(error).partition("\n")[0]
    if isinstance(error, RepositoryNotFoundError):
        reason = "it shows no such model. If that is private, log in with `hf auth login`."
    return ValueError(f"{name} is not `bytes` or a file, and the hub did not give it: {reason}")
