"""Reads a file of prompts, and turns a prompt or a chat into tokens."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.data.chat.fitting import ChatFitter
from jaxmuon.data.chat.formats import JSON, LISTS
from jaxmuon.data.chat.records import ChatRules, as_chat
from jaxmuon.data.chat.warnings import ChatWarnings
from jaxmuon.data.files.documents import check_text, decoding_text
from jaxmuon.data.files.kinds import check_format, kind_of
from jaxmuon.data.files.records import json_records
from jaxmuon.data.tokenizers.decoding import encode_prompt
from jaxmuon.inference.text_model import TextModel
from jaxmuon.io.paths import as_path, is_folder

_PROMPT_KEYS = (*LISTS, "prompt", "text")
_FOR_THE_TEMPLATE = ("system", "system_prompt", "tools", "chat_template_kwargs")


class Prompt(NamedTuple):
    """`content` is text or a list of messages, as it was given. A record's further `fields` go to the template."""

    where: str
    content: Any
    fields: dict[str, Any] = {}  # noqa: RUF012


class PromptEncoder:
    """A list of messages always goes through the chat template, and text does if it `is_chat`."""

    def __init__(self, model: TextModel, is_chat: bool) -> None:
        self._model = model
        self._is_chat = is_chat

    def is_chat(self, prompt: Prompt) -> bool:
        return self._is_chat or not isinstance(prompt.content, str)

    def encode(self, prompt: Prompt) -> list[int]:
        try:
            json.dumps(prompt.content, ensure_ascii=False).encode()
        except UnicodeError:
            raise ValueError(f"{prompt.where} is not valid UTF-8.") from None
        if self.is_chat(prompt):
            return self._encode_chat(prompt)
        if prompt.fields:
            raise ValueError(f"{prompt.where} has {min(prompt.fields)!r}, which only a chat has. Add --chat.")
        ids = encode_prompt(self._model.tokenizer, prompt.content)
        if not ids:
            raise ValueError(
                f"{prompt.where} has no tokens, and this tokenizer has none that starts a text. Give it some text."
            )
        return ids

    def _encode_chat(self, prompt: Prompt) -> list[int]:
        where, content, fields = prompt
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        chat = as_chat(fields | {"messages": turns}, where, ChatRules(self._model.template_kwargs))
        if not chat.messages or chat.messages[-1]["role"] == "assistant":
            raise ValueError(f"{where} leaves nothing to answer. End the chat with a turn that is not the assistant's.")
        template = self._model.template
        try:
            further = chat.arguments.keys() - self._model.template_kwargs.keys() - {"tools"}
            template.check_reads(dict.fromkeys(sorted(further)), "Its 'chat_template_kwargs'")
            return template.prompt(self._fitter.fit(chat.messages, chat.arguments), chat.arguments).tolist()
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    @functools.cached_property
    def _fitter(self) -> ChatFitter:
        return ChatFitter(self._model.template, ChatWarnings(), is_strict=True)


def read_prompts(name: str) -> list[Prompt]:
    """A file named as JSON has a record for each, and any other a line. Blank lines are skipped."""
    path = as_path(name)
    check_format(path)
    if is_folder(path) or kind_of(path) not in ("text", "json"):
        raise ValueError(f"{path} must be a text file with a prompt on each line, or JSON Lines.")
    with path.open("rb") as file, decoding_text(path, file) as decoded:
        if kind_of(path) == "json":
            prompts = [_of_record(record, where) for where, record in json_records(path, decoded, JSON)]
        else:
            prompts = list(_of_lines(path, decoded))
    if not prompts:
        raise ValueError(f"{path} has no prompts.")
    return prompts


def _of_lines(path: Path, lines: Iterable[str]) -> Iterator[Prompt]:
    for number, line in enumerate(lines, 1):
        check_text(line, path, number)
        if _is_record(line):
            raise ValueError(f"{path}, line {number} is a JSON record, in a file of text. Name the file *.jsonl.")
        if not line.isspace():
            yield Prompt(f"{path}, line {number}", line.removesuffix("\n"))


def _is_record(line: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return line.startswith("{") and not json.loads(line).keys().isdisjoint(_PROMPT_KEYS)
    return False


def _of_record(record: object, where: str) -> Prompt:
    if isinstance(record, str):
        return Prompt(where, record)
    fields = record if isinstance(record, dict) else {}
    content = next((fields[key] for key in _PROMPT_KEYS if fields.get(key) is not None), None)
    if not isinstance(content, str | list):
        raise ValueError(f"{where} must be a string, or an object with a 'prompt' or a list of 'messages'.")
    return Prompt(where, content, {key: fields[key] for key in _FOR_THE_TEMPLATE if fields.get(key)})
