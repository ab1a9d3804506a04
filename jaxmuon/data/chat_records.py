"""Finds files of chats, and reads their records as the messages and tools that a template takes."""

import collections
import json
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxmuon.data.chat_template import Message, Tools
from jaxmuon.data.documents import decoding_text
from jaxmuon.data.files import FoundFiles, find_files
from jaxmuon.data.kinds import FileKind
from jaxmuon.data.records import json_records

_CHAT_KINDS = ("json", "parquet", "arrow")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
_SHAREGPT = "Rename ShareGPT's `conversations` to `messages`, `from` to `role` (user, assistant), `value` to `content`."
# A template such as ChatML prints any role, so these turns would go untrained with no complaint from it.
_OTHER_NAMES_FOR_ASSISTANT = ("assistant", "gpt", "model", "bot", "chatbot", "ai")


class Chat(NamedTuple):
    """One record, and where it is, for errors. `messages` is None if the record has a null there."""

    where: str
    messages: list[Message] | None
    tools: Tools


def find_chat_files(names: Sequence[str]) -> FoundFiles:
    """As `find_files`, but files that cannot hold chats are skipped in a folder or a glob, and refused if named."""
    found = find_files(names)
    for name in names:
        files = found.files if len(names) == 1 else find_files([name]).files
        if not any(kind in _CHAT_KINDS for kind in files.values()):
            raise _no_chats_in(next(iter(files)))
    chats: dict[Path, FileKind] = {path: kind for path, kind in found.files.items() if kind in _CHAT_KINDS}
    return FoundFiles(chats, [*found.skipped, *(path for path in found.files if path not in chats)], found.metadata)


def read_chats(path: Path, kind: FileKind, file: BinaryIO) -> Iterator[Chat]:
    """Streams a file's chats in order, and may close `file` at the end."""
    if kind not in _CHAT_KINDS:
        raise _no_chats_in(path)
    if kind == "json":
        with decoding_text(path, file) as decoded:
            for where, record in json_records(path, decoded, _JSON):
                yield _chat(record, where)
        return
    from jaxmuon.data.tables import table_records  # pyarrow takes a while, and most runs need none.

    for where, record in table_records(path, kind, file, lambda names: _chat_fields(names, str(path))):
        # A column has one type, so each object in it has the keys of all the others, with nulls.
        yield _chat({key: _without_nulls(value) for key, value in record.items()}, where)


def _no_chats_in(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not named as JSON Lines, JSON, Parquet or Arrow, which data.format=chat reads. "
        f"Each line of a .jsonl file is a chat, such as {_EXAMPLE}. For plain text, set data.format=text."
    )


def _chat_fields(names: list[str], where: str) -> list[str]:
    if "messages" not in names:
        advice = _SHAREGPT if "conversations" in names else f"A chat is a record such as {_EXAMPLE}."
        advice += " For plain text, set data.format=text." if "text" in names else ""
        raise ValueError(f"{where} has no 'messages', but {[name[:40] for name in names[:10]]}. {advice}")
    return [name for name in ("messages", "tools") if name in names]


def _chat(record: object, where: str) -> Chat:
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object. Each record must be one, such as {_EXAMPLE}.")
    _chat_fields(list(record), where)
    if record["messages"] is None:
        return Chat(where, None, None)
    listed = _objects(record["messages"], f"{where}: 'messages'")
    messages = [_message(message, f"{where}: message {n}") for n, message in enumerate(listed, 1)]
    tools = _objects(record.get("tools") or [], f"{where}: 'tools'")
    return Chat(where, messages, tools or None)


def _message(fields: dict[str, Any], subject: str) -> Message:
    """Checks a message. As in transformers, its nulls are dropped, and its reasoning goes by every template's name."""
    message = {key: value for key, value in fields.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        advice = _SHAREGPT if "from" in message else "Give it one, such as system, user or assistant."
        raise ValueError(f"{subject} has no 'role'. {advice}")
    if role != "assistant" and role.strip().lower() in _OTHER_NAMES_FOR_ASSISTANT:
        raise ValueError(f"{subject} has the role {role!r}, but only the turns of 'assistant' are trained. Rename it.")
    if calls := _objects(message.pop("tool_calls", None) or [], f"{subject}'s 'tool_calls'"):
        message["tool_calls"] = calls
    if reasoning_keys := [key for key in _REASONING_KEYS if key in message]:
        message["reasoning_content"] = message[reasoning_keys[0]]
        message.setdefault("thinking", message["reasoning_content"])
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{subject}'s 'weight' must be 0 or 1, but is {reprlib.repr(message['weight']):.40}.")
    if content is None and not calls:
        raise ValueError(f"{subject} has no 'content', but {[key[:40] for key in message][:10]}.")
    if not (content is None or isinstance(content, str) or _is_text_parts(content)):
        raise ValueError(
            f"{subject}'s 'content' must be text or a list of text parts, but is {reprlib.repr(content):.80}."
        )
    return message


def _is_text_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    )


def _objects(value: object, subject: str) -> list[dict[str, Any]]:
    """A list of objects. The list or its items may be JSON in a string, as tables store what varies in shape."""
    try:
        if isinstance(items := _parsed(value), list):
            objects = list(map(_parsed, items))
            if all(isinstance(item, dict) for item in objects):
                return objects
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"{subject} must be a list of objects, or its JSON, but is {reprlib.repr(value):.80}.")


def _parsed(value: object) -> Any:
    return _JSON.decode(value) if isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A plain dict would keep the last of two contents, and lose a turn unnoticed."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has {key!r:.40} twice")
    return fields


_JSON = json.JSONDecoder(object_pairs_hook=_object_of)
