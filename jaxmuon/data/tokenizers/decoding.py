"""A prompt to tokens, and the tokens that follow it to text, as they come.

The `DecodeStream` of tokenizers will not do. Its byte fallback spoils a whole run of bytes if one is invalid, and under
the tokenizer `bytes` that run is all the text.
"""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.tokenizers.special_tokens import SPEC, added_tokens, json_object
from jaxmuon.data.tokenizers.tokenizer import Tokenizer

__all__ = ["encode_prompt", "stream_decoded"]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of a document that begins with `text`, and has not ended."""
    (ids,) = tokenizer.encode([TextChunk(context="", text=text, is_last=False)])
    return [*tokenizer.start, *ids.tolist()]


def stream_decoded(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to `prompt`, in whole characters.

    A last character that is incomplete is left out. So are tokens that the tokenizer lacks, as a model's vocabulary is
    often padded.
    """
    core, byte_of = _load(tokenizer)
    context = list(prompt[-1:])  # Many decoders drop a space that begins the text.

    def added_text(new: list[int]) -> str:
        before, after = (core.decode(ids, skip_special_tokens=False) for ids in (context, context + new))
        return after[len(before) :]

    from_bytes = functools.partial(_from_bytes, byte_of)
    from_subwords = functools.partial(_from_subwords, added_text)
    known = (token for token in tokens if core.id_to_token(token) is not None)
    for are_bytes, run in itertools.groupby(known, byte_of.__contains__):
        pieces = (from_bytes if are_bytes else from_subwords)(run)
        for text, last in pieces:
            context = [last]
            if text:
                yield text


def decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """As transformers does it for a text on its own, without special tokens."""
    core, _ = _load(tokenizer)
    return core.decode([token for token in tokens if core.id_to_token(token) is not None], skip_special_tokens=True)


@functools.lru_cache(maxsize=1)
def _load(tokenizer: Tokenizer) -> tuple[Any, dict[int, bytes]]:
    """The tokenizer as the library has it, and the tokens of its byte fallback."""
    spec = json_object(tokenizer.files, SPEC)
    core: Any = tokenizers.Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
    core.add_tokens(list(added_tokens(tokenizer.files, spec)))
    if hasattr(core, "compile"):  # From tokenizers 1.0 on.
        core = core.compile()
    matches = {token: _BYTE_TOKEN.fullmatch(name) for name, token in core.get_vocab().items()}
    return core, {token: bytes.fromhex(match[1]) for token, match in matches.items() if match}


def _from_bytes(byte_of: dict[int, bytes], tokens: Iterable[int]) -> Iterator[tuple[str, int]]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return ((decoder.decode(byte_of[token]), token) for token in tokens)


def _from_subwords(added_text: Callable[[list[int]], str], tokens: Iterable[int]) -> Iterator[tuple[str, int]]:
    """Pieces of text, each with its last token. A token of byte-level BPE may end inside a character."""
    pending = []
    for token in tokens:
        pending.append(token)
        text = added_text(pending)
        if not text.endswith(_REPLACEMENT):
            yield text, token
            pending = []
    if pending:
        yield added_text(pending).removesuffix(_REPLACEMENT), pending[-1]
