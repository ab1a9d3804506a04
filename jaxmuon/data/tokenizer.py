"""Text to tokens: UTF-8 bytes, or a Hugging Face `tokenizer.json`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers
from jaxtyping import Integer

from jaxmuon.data.documents import Piece

BYTES = "bytes"
_SPEC, _SETTINGS, _SPECIALS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_FILES = (_SPEC, _SETTINGS, _SPECIALS, "chat_template.jinja", "generation_config.json")

Ids = Integer[np.ndarray, " length"]


class ByteTokenizer:
    """A document's tokens are its bytes, and nothing marks its start or its end."""

    size, start, end = 256, (), ()

    @property
    def files(self) -> dict[str, bytes]:
        """The same tokenizer for transformers: with no character in its vocabulary, all fall back to their bytes."""
        model = {"type": "BPE", "vocab": {f"<0x{n:02X}>": n for n in range(256)}, "merges": [], "byte_fallback": True}
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        spec = {"version": "1.0", "added_tokens": [], "model": model, "decoder": decoder}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        return {_SPEC: json.dumps(spec).encode(), _SETTINGS: json.dumps(settings).encode()}

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]:
        return [np.frombuffer(piece.text.encode(), np.uint8) for piece in pieces]


class FileTokenizer:
    """A document gets the `start` and `end` that the tokenizer puts round a text, or else its end-of-sequence token."""

    def __init__(self, path: Path) -> None:
        self.files = {name: (path.parent / name).read_bytes() for name in _FILES if (path.parent / name).is_file()}
        self.files[_SPEC] = path.read_bytes()
        try:
            spec = json.loads(self.files[_SPEC]) | {"truncation": None, "padding": None}
            core: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            settings = json.loads(self.files.get(_SPECIALS, "{}")) | json.loads(self.files.get(_SETTINGS, "{}"))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ValueError(f"{path}, or a config beside it, is not a tokenizer's: {error}") from None
        self.files.setdefault(_SETTINGS, ByteTokenizer().files[_SETTINGS])
        if hasattr(core, "compile"):
            core = core.compile()
            self._encode_batch, self._to_array = core.encode_batch, lambda x: np.from_dlpack(x.ids_dlpack)
        else:  # transformers still holds tokenizers below 1.0.
            self._encode_batch, self._to_array = core.encode_batch_fast, lambda x: np.array(x.ids, np.int32)
        self.size = max(core.get_vocab().values()) + 1
        marked, (plain,) = core.encode("a").ids, self._ids(["a"])
        first = marked.index(plain[0]) if len(plain) else len(marked)
        self.start, self.end = tuple(marked[:first]), tuple(marked[first + len(plain) :])
        if not self.end and (eos := settings.get("eos_token")):
            if (number := core.token_to_id(eos["content"] if isinstance(eos, dict) else eos)) is None:
                raise ValueError(f"{path} does not have the eos_token {eos!r} of the config beside it.")
            self.end = (number,)

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]:
        encoded = self._ids([piece.context + piece.text for piece in pieces])
        # Some tokenizers put a space before any text, so a later piece is read after its context, then cut from it.
        later = [n for n, piece in enumerate(pieces) if piece.context]
        for n, context in zip(later, self._ids([pieces[n].context for n in later]), strict=True):
            is_boundary = np.array_equal(encoded[n][: len(context)], context)
            encoded[n] = encoded[n][len(context) :] if is_boundary else self._ids([pieces[n].text])[0]
        return encoded

    def _ids(self, texts: list[str]) -> list[Ids]:
        return [self._to_array(encoding) for encoding in self._encode_batch(texts, add_special_tokens=False)]


Tokenizer = ByteTokenizer | FileTokenizer


def describe_ending(tokenizer: Tokenizer) -> str:
    return f"each document ending in token {tokenizer.end[-1]}" if tokenizer.end else "with none between documents"


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a `tokenizer.json`, its folder, or a model on the Hugging Face hub."""
    if name == BYTES:
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))
    if not path.exists() and path.suffix != ".json":
        try:
            path = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_FILES)))
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"{name} is not `bytes` or a file, and the hub did not give it: {reason}") from None
    if not (path := path / _SPEC if path.is_dir() else path).is_file():
        raise ValueError(f"{path} does not exist.")
    return FileTokenizer(path)
