"""Finds files of chats, and reads their records as the messages and tools that a template takes."""

import difflib
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxmuon.data.chat.formats import EXAMPLE, JSON, check_has_chat, is_read, objects, standard_record
from jaxmuon.data.chat.template import Message
from jaxmuon.data.files.documents import decoding_text
from jaxmuon.data.files.finding import FoundFiles, find_files
from jaxmuon.data.files.kinds import FileKind
from jaxmuon.data.files.readers import READER
from jaxmuon.data.files.records import json_records

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CHAT_KINDS = ("json", "parquet", "arrow")
# A template such as ChatML prints any role, so these turns would go untrained with no complaint from it.
_OTHER_NAMES_FOR_ASSISTANT = ("assistant", "gpt", "model", "bot", "chatbot", "ai")


class ChatRules(NamedTuple):
    """How a run reads its chats: `data.chat_template_kwargs`, `data.ignored_fields`, and the reader's version."""

    template_kwargs: Mapping[str, Any] = {}
    ignored_fields: Sequence[str] = ()
    reader: int = READER


class Chat(NamedTuple):
    """One record.

    Attributes:
        where: Its file and line, for errors.
        messages: None if the record has a null there.
        arguments: For the template, with any `tools`.
        is_plain: Whether the two messages are a prompt and its completion, which no template renders.
        is_implied: Whether that prompt is only what the text has in common with another.
    """

    where: str
    messages: list[Message] | None
    arguments: Mapping[str, Any] = {}
    is_plain: bool = False
    is_implied: bool = False


def find_chat_files(names: Sequence[str], *, is_resumed: bool = False) -> FoundFiles:
    """As `find_files`, but files that cannot hold chats are skipped in a folder or a glob, and refused if named."""
    found = find_files(names, is_resumed=is_resumed)
    for name in names:
        files = found.files if len(names) == 1 else find_files([name], is_resumed=is_resumed).files
        if not any(kind in _CHAT_KINDS for kind in files.values()):
            raise _no_chats_in(next(iter(files)))
    chats: dict[Path, FileKind] = {path: kind for path, kind in found.files.items() if kind in _CHAT_KINDS}
    return FoundFiles(chats, [*found.skipped, *(path for path in found.files if path not in chats)], found.metadata)


def read_chats(path: Path, kind: FileKind, file: BinaryIO, rules: ChatRules) -> Iterator[Chat]:
    """Streams a file's chats in order, and may close `file` at the end."""

    def choose_columns(names: list[str]) -> list[str]:
        check_has_chat(names, str(path))
        return [name for name in names if is_read(name) and name not in rules.ignored_fields]

    return (as_chat(record, where, rules) for where, record in read_records(path, kind, file, choose_columns))


def read_records(
    path: Path, kind: FileKind, file: BinaryIO, choose_columns: Callable[[list[str]], list[str]]
) -> Iterator[tuple[str, Any]]:
    """Each with its place, for errors."""
    if kind not in _CHAT_KINDS:
        raise _no_chats_in(path)
    if kind == "json":
        with decoding_text(path, file) as decoded:
            yield from json_records(path, decoded, JSON)
        return
    from jaxmuon.data.files.tables import table_records  # pyarrow takes a while, and most runs need none.

    for where, record in table_records(path, kind, file, choose_columns):
        # A column has one type, so each object in it has the keys of all the others, with nulls.
        yield where, {key: _without_nulls(value) for key, value in record.items()}


def _no_chats_in(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not named as JSON Lines, JSON, Parquet or Arrow, in which chats and pairs are read. "
        f"Each line of a .jsonl file is a record, such as {EXAMPLE}. For plain text, set data.format=text."
    )


def as_chat(record: object, where: str, rules: ChatRules) -> Chat:
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object. Each record must be one, such as {EXAMPLE}.")
    if rules.reader == READER:
        record = standard_record(record, rules.ignored_fields, where)
    else:
        record = {key: record.get(key) for key in ("messages", "tools")}
    if "completion" in record:
        turns = [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record["completion"]}]
        return Chat(where, list(turns), is_plain=True)
    if record["messages"] is None:
        return Chat(where, None)
    listed = objects(record["messages"], f"{where}: 'messages'")
    messages = [_message(message, f"{where}: message {n}", rules) for n, message in enumerate(listed, 1)]
    tools = objects(record["tools"] or [], f"{where}: 'tools'")
    own_arguments: Any = record.get("chat_template_kwargs", {})
    return Chat(where, messages, {**rules.template_kwargs, **own_arguments, "tools": tools or None})


def _message(fields: Mapping[str, Any], subject: str, rules: ChatRules) -> Message:
    """Checks a message. As in transformers, its nulls are dropped, and its reasoning goes by every template's name."""
    message = {key: value for key, value in fields.items() if value is not None}
    role = message.get("role")
    content = message.get("content")
    if not isinstance(role, str) or not role:
        raise ValueError(f"{subject} has no 'role'. Give it one, such as system, user or assistant.")
    if role not in ("user", "assistant") and _means_assistant(role.strip().lower(), rules):
        raise ValueError(f"{subject} has the role {role!r}, but only the turns of 'assistant' are trained. Rename it.")
    calls = objects(message.pop("tool_calls", None) or [], f"{subject}'s 'tool_calls'")
    if calls:
        message["tool_calls"] = calls
    reasoning_keys = [key for key in REASONING_KEYS if key in message]
    if reasoning_keys:
        message["reasoning_content"] = message[reasoning_keys[0]]
        message.setdefault("thinking", message["reasoning_content"])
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


def _means_assistant(role: str, rules: ChatRules) -> bool:
    is_misspelt = rules.reader == READER and bool(difflib.get_close_matches(role[:40], ["assistant"], cutoff=0.8))
    return is_misspelt or role in _OTHER_NAMES_FOR_ASSISTANT


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
