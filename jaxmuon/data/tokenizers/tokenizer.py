"""Text to tokens: UTF-8 bytes, or a Hugging Face `tokenizer.json`."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Integer

from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.tokenizers.special_tokens import (
    GENERIC_CLASS,
    SETTINGS,
    SPEC,
    SPLITTING_CLASSES,
    added_tokens,
    as_its_class_splits,
    eos_token,
    json_object,
    self_contained,
)
from jaxmuon.data.tokenizers.tokenizer_files import locate_tokenizer, read_tokenizer_files

BYTES = "bytes"
_SAMPLE = "The Caf\u00e9's menu,\nin 2024: \u65e5\u672c (Japan)."  # Prepared pairs record its tokens.

Ids = Integer[np.ndarray, " _length"]  # The underscore lets those of one call differ in length.


class TokenizerId(NamedTuple):
    """The `name` that a user gave a tokenizer, and a `digest` of what its tokens mean. Both are empty if unknown."""

    name: str = ""
    digest: str = ""


class ByteTokenizer:
    """A document's tokens are its bytes, and nothing marks its start or its end."""

    name = BYTES
    size = 256
    start = ()
    end = ()

    @property
    def files(self) -> dict[str, bytes]:
        """Files with which transformers gives the same tokens: a BPE model that has nothing but its byte fallback."""
        model = {"type": "BPE", "vocab": {f"<0x{n:02X}>": n for n in range(256)}, "merges": [], "byte_fallback": True}
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        spec = {"version": "1.0", "added_tokens": [], "model": model, "decoder": decoder}
        settings = {"tokenizer_class": GENERIC_CLASS}
        return {SPEC: json.dumps(spec).encode(), SETTINGS: json.dumps(settings).encode()}

    def encode(self, chunks: Sequence[TextChunk]) -> list[Ids]:
        return [np.frombuffer(chunk.text.encode(), np.uint8) for chunk in chunks]


class FileTokenizer:
    """A Hugging Face `tokenizer.json`, with the configs beside it.

    Attributes:
        name: Where it came from.
        size: One more than its largest token.
        vocabulary: Lists the tokens by their spellings.
        start: The special tokens that it puts before a text.
        end: Those that it puts after a text, or if there are none, its end-of-sequence token.
        files: What a run stores and an export gets, by POSIX paths within their folder. They give the same tokens.
    """

    def __init__(
        self,
        name: str,
        files: dict[str, bytes],
        spec: Mapping[str, Any],
        added: Sequence[tokenizers.AddedToken],
        eos: str | None,
    ) -> None:
        self.name = name
        self.files = files
        core: Any = tokenizers.Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
        core.add_tokens(list(added))
        if hasattr(core, "compile"):
            core = core.compile()
            self._encode_batch = core.encode_batch
            self._to_array = lambda encoding: np.from_dlpack(encoding.ids_dlpack)
        else:  # transformers still holds tokenizers below 1.0.
            self._encode_batch = core.encode_batch_fast
            self._to_array = lambda encoding: np.array(encoding.ids, np.int32)
        self.vocabulary: Callable[[], dict[str, int]] = core.get_vocab
        self.size = max(core.get_vocab().values()) + 1
        self.start, self.end = self._special_tokens(core)
        if not self.end and eos:
            eos_id = core.token_to_id(eos)
            if eos_id is None:
                raise ValueError(f"the eos_token {eos!r} is not in its vocabulary")
            self.end = (eos_id,)

    def encode(self, chunks: Sequence[TextChunk]) -> list[Ids]:
        """Each chunk's tokens, without special ones.

        Some tokenizers put a space before any text. So a chunk that continues a document is encoded after its
        context, whose tokens are then dropped.
        """
        encoded = self._ids([chunk.context + chunk.text for chunk in chunks])
        continued = [n for n, chunk in enumerate(chunks) if chunk.context]
        contexts = self._ids([chunks[n].context for n in continued])
        for n, context in zip(continued, contexts, strict=True):
            if np.array_equal(encoded[n][: len(context)], context):
                encoded[n] = encoded[n][len(context) :]
            else:  # A token spans the cut.
                (encoded[n],) = self._ids([chunks[n].text])
        return encoded

    def _special_tokens(self, core: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What goes before and after a text, found by encoding one with and without special tokens."""
        marked = core.encode("a").ids
        (plain,) = self._ids(["a"])
        first = marked.index(plain[0]) if len(plain) else len(marked)
        return tuple(marked[:first]), tuple(marked[first + len(plain) :])

    def _ids(self, texts: list[str]) -> list[Ids]:
        return [self._to_array(encoding) for encoding in self._encode_batch(texts, add_special_tokens=False)]


Tokenizer = ByteTokenizer | FileTokenizer


def describe_ending(tokenizer: Tokenizer) -> str:
    """What separates documents, as the end of a sentence about their tokens."""
    return f"each document ending in token {tokenizer.end[-1]}" if tokenizer.end else "with none between documents"


def first_difference(one: Tokenizer, other: Tokenizer) -> int | None:
    """The lowest token that the two spell differently."""
    ours = _spellings(one)
    theirs = _spellings(other)
    return min((token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]), default=None)


def identify(tokenizer: Tokenizer) -> TokenizerId:
    """Tokenizers have the same digest if they spell their tokens, split a sample of text and mark documents alike."""
    (sample,) = tokenizer.encode([TextChunk("", _SAMPLE, is_last=True)])
    meaning = json.dumps([sorted(_spellings(tokenizer).items()), sample.tolist(), tokenizer.start, tokenizer.end])
    return TokenizerId(tokenizer.name, hashlib.sha256(meaning.encode()).hexdigest())


def _spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """Without the added tokens, which a model's releases rename."""
    spec = json_object(tokenizer.files, SPEC)
    vocab = spec["model"]["vocab"]
    added = {token["id"] for token in spec.get("added_tokens") or []}
    pairs = vocab.items() if isinstance(vocab, dict) else ((text, n) for n, (text, _) in enumerate(vocab))
    return {token: text for text, token in pairs if token not in added}


def load_tokenizer(name: str, revision: str | None = None, classes: Collection[str] = SPLITTING_CLASSES) -> Tokenizer:
    """`name` is `bytes`, a `tokenizer.json`, its folder, or a model on the Hugging Face hub, at `revision`.

    One of transformers' `classes` splits words as it does there.
    """
    if name == BYTES:
        return ByteTokenizer()
    path = locate_tokenizer(name, revision)
    with explaining_faults(path):
        files = read_tokenizer_files(path)
        files = self_contained(files, json_object(files, SPEC))
        spec = as_its_class_splits(files, json_object(files, SPEC), classes)
        return FileTokenizer(name, files, spec, added_tokens(files, spec), eos_token(files))


@contextlib.contextmanager
def explaining_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower, and a config may hold anything anywhere.
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ValueError(f"{path}, or a config beside it, is not a tokenizer's: {reason:.200}") from None
