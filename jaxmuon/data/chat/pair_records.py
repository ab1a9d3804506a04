"""Reads preferences as TRL stores them: a `chosen` and a `rejected` reply, to a prompt that is given or implied."""

import os
import reprlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from jaxmuon.data.chat.formats import LISTS, REPLIES, Fields, ignoring, is_read, objects
from jaxmuon.data.chat.records import Chat, ChatRules, as_chat, read_records
from jaxmuon.data.files.kinds import FileKind

_EXAMPLE = '{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}'
_SIDES = ("chosen", "rejected")
# Without a `prompt`, two texts would be taken to have theirs in them, and these would be left out.
_OTHER_PROMPTS = ("question", "query", "instruction", "input", *LISTS)


def read_pairs(path: Path, kind: FileKind, file: BinaryIO, rules: ChatRules) -> Iterator[Chat]:
    """Each pair as two chats, the chosen one first. Their prompts are not trained."""

    def choose_columns(names: list[str]) -> list[str]:
        _check_has_sides(names, str(path))
        return [name for name in names if is_read(name) or name in _OTHER_PROMPTS]

    for where, record in read_records(path, kind, file, choose_columns):
        if not isinstance(record, dict):
            raise ValueError(f"{where} is not a JSON object. Each record must be one, such as {_EXAMPLE}.")
        record = {key: value for key, value in record.items() if value is not None and key not in rules.ignored_fields}
        _check_has_sides(record, where)
        if record["chosen"] == record["rejected"]:
            raise equal_sides(where)
        prompt, replies = _split(record, where)
        # Many sets keep the chosen chat as `messages` too.
        rest = {key: value for key, value in record.items() if key not in (*LISTS, *REPLIES)}
        for reply in replies:
            chat = as_chat(rest | {"prompt": prompt, "completion": reply}, where, rules)
            yield chat._replace(is_implied=chat.is_plain and not record.get("prompt"))


def equal_sides(where: str) -> ValueError:
    return ValueError(f"{where}: 'chosen' and 'rejected' are equal, so neither is preferred. Remove that record.")


def _check_has_sides(names: Collection[str], where: str) -> None:
    for side in _SIDES:
        if side not in names:
            raise ValueError(
                f"{where} has no {side!r}, but {[name[:40] for name in names][:10]}. A pair is a record such as "
                f"{_EXAMPLE}, or the same with lists of messages."
            )


def _split(record: Fields, where: str) -> tuple[Any, list[Any]]:
    """The prompt and the two replies: all text, or all lists of messages."""
    prompt = _text_or_turns(record.get("prompt") or "", f"{where}: 'prompt'")
    sides = [_text_or_turns(record[side], f"{where}: {side!r}") for side in _SIDES]
    if isinstance(sides[0], str) != isinstance(sides[1], str):
        raise ValueError(f"{where}: 'chosen' and 'rejected' must both be text, or both be lists of messages.")
    if isinstance(sides[0], list):
        return _split_turns(prompt, sides, where)
    if isinstance(prompt, list):
        return prompt, [[{"role": "assistant", "content": side}] for side in sides]
    return (prompt, sides) if prompt else _split_texts(record, sides, where)


def _split_texts(record: Fields, sides: Sequence[Any], where: str) -> tuple[str, list[str]]:
    for name in _OTHER_PROMPTS:
        if record.get(name):
            raise ValueError(f"{where} has {name!r}, but no 'prompt'. Rename it to that, or {ignoring(name)}.")
    shared = os.path.commonprefix(sides)  # noqa: RUF071  They are no paths.
    prompt = shared.removesuffix(" ")  # That space is the start of the replies' first tokens.
    if not prompt or (shared.isascii() and shared.isalnum()):  # They differ within their first word.
        raise _other_prompts(where)
    return prompt, [side[len(prompt) :] for side in sides]


def _split_turns(prompt: str | list[Fields], sides: Sequence[Any], where: str) -> tuple[list[Fields], list[Any]]:
    """The sides may be replies alone, or whole chats. Beside those, a `prompt` of text only repeats their question."""
    for name, side in zip(_SIDES, sides, strict=True):
        if not side:
            raise ValueError(f"{where}: {name!r} has no messages.")
    if isinstance(prompt, str):
        are_replies = all(map(_begins_with_reply, sides))
        prompt = [{"role": "user", "content": prompt}] if prompt and are_replies else []
    chats = [side if side[: len(prompt)] == prompt else prompt + side for side in sides]
    shared = next((n for n, (one, other) in enumerate(zip(*chats, strict=False)) if one != other), None)
    if shared is None:
        raise ValueError(f"{where}: 'chosen' and 'rejected' have no reply in which they differ. Remove that record.")
    replies = [chat[shared:] for chat in chats]
    if not (shared and all(map(_begins_with_reply, replies))):
        raise _other_prompts(where)
    return chats[0][:shared], replies


def _begins_with_reply(turns: Sequence[Fields]) -> bool:
    return turns[0].get("role", turns[0].get("from")) in ("assistant", "gpt")


def _text_or_turns(value: object, subject: str) -> str | list[Fields]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError(f"{subject} must be text or a list of messages, but is {reprlib.repr(value):.80}.")
    return [{key: x for key, x in turn.items() if x is not None} for turn in objects(value, subject)]


def _other_prompts(where: str) -> ValueError:
    return ValueError(
        f"{where}: 'chosen' and 'rejected' have other prompts, or none. They must be the same up to a reply of the "
        "assistant's, or be the replies to a 'prompt'."
    )
