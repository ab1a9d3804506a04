"""Turns a vocabulary in tiktoken's format, as Kimi's and Moonlight's are, into the `tokenizer.json` with its tokens.

Such a file has only the tokens' bytes and ranks. The pattern that splits words stands in the model's Python, which is
parsed here and never run.
"""

import ast
import base64
import binascii
from typing import Any

from jaxmuon.data.tokenizers.special_tokens import SETTINGS, Files, json_object

_PATTERN = "pat_str"
_MOST_RESERVED = 2**16
# As GPT-2's byte-level tokens are spelt: a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}


def spec_of(files: Files, vocabulary: str) -> dict[str, Any]:
    """`vocabulary` is the name of one of the `files`."""
    ranks = _ranks(files[vocabulary])
    model = {"type": "BPE", "vocab": ranks, "merges": _merges(ranks), "ignore_merges": True}
    words = {"type": "Split", "pattern": {"Regex": _pattern(files)}, "behavior": "Removed", "invert": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(files, len(ranks)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "model": model,
        "decoder": byte_level,
    }


def _ranks(content: bytes) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING)] = int(rank)
        except (ValueError, binascii.Error):
            raise ValueError(f"line {number} is not a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or sum(len(token) == 1 for token in ranks) < 256:
        raise ValueError("it does not rank every byte and token from 0 on, and may be cut short")
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins whichever neighbours make the token of lowest rank, so every way to make one is a merge."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        pairs = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        merges += [(left, right) for left, right in pairs if left in ranks and right in ranks]
    return merges


def _pattern(files: Files) -> str:
    stated = json_object(files, SETTINGS).get(_PATTERN)
    if isinstance(stated, str):
        return stated
    sources = [content for name, content in files.items() if name.endswith(".py")]
    assignments = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]
    named = [x.value for x in assignments if getattr(x.targets[0], "id", "").lower() == _PATTERN]
    patterns = {_literal_text(value) for value in named}
    if len(patterns) != 1 or None in patterns:
        raise ValueError(f'nothing says how it splits words. Add its regular expression to {SETTINGS} as "{_PATTERN}"')
    return patterns.pop() or ""


def _literal_text(node: ast.expr) -> str | None:
    """A string, or `"|".join` of a list of them."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [ast.List(items) | ast.Tuple(items)]):
            texts: list[Any] = list(map(_literal_text, items))
            return None if None in texts else separator.join(texts)
    return None


def _added_tokens(files: Files, first: int) -> list[dict[str, Any]]:
    """They follow the ranks. Numbers that the config leaves out are reserved, and must be there for the later ones."""
    named = {int(n): token for n, token in json_object(files, SETTINGS).get("added_tokens_decoder", {}).items()}
    if not all(first <= number < first + _MOST_RESERVED for number in named):
        raise ValueError(f"the added tokens in {SETTINGS} do not follow its {first:,} ranks, so it may be cut short")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return [
        {"content": f"<|reserved_token_{number}|>"} | flags | named.get(number, {}) | {"id": number}
        for number in range(first, max(named, default=0) + 1)
    ]
