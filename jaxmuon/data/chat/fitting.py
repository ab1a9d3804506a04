"""Puts messages in the form that a template reads, and finds what it would leave out with no complaint.

Templates are not read but tried: a marker goes in, and is looked for in what comes out.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmuon.data.chat.formats import ignoring
from jaxmuon.data.chat.template import MARKER, QUESTION, Arguments, ChatTemplate, Message
from jaxmuon.data.chat.template_process import TemplateFailure
from jaxmuon.data.chat.warnings import ChatWarning, ChatWarnings

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CALL_ID = "123456789"  # Mistral's templates refuse one of any other length.


class ChatFitter:
    """Fits one chat after another to a template. Unless it `is_strict`, it keeps to the second reader's rules."""

    def __init__(self, template: ChatTemplate, warnings: ChatWarnings, is_strict: bool) -> None:
        self._template = template
        self._warnings = warnings
        self._is_strict = is_strict
        self._reads_parts = {role: self._tries_parts(role) for role in _ROLES}
        arguments = json.dumps({"x": MARKER})
        call = self._try(_calling(arguments))
        self._reads_argument_strings = MARKER in call and not (is_strict and json.dumps(arguments) in call)
        self._shows_tools: dict[int, bool] = {}  # For each outline that has been checked.
        self._special_text = re.compile("|".join(map(re.escape, template.special_texts)) or "(?!)")

    def fit(self, messages: Sequence[Message], arguments: Arguments) -> list[Message]:
        """Changes only what the template would fail on or misprint, and refuses a chat that it would cut down."""
        fitted = [self._fit_message(message) for message in messages]
        # What a template leaves out depends on roles and keys, so one chat stands for all with its outline.
        turns = ((message["role"], bool(message.get("content")), *message) for message in fitted)
        has_tools = arguments.get("tools") is not None
        outline = hash((has_tools, *arguments, *turns))
        if outline not in self._shows_tools:
            self._check_nothing_is_dropped(fitted, arguments)
            without_tools = {**arguments, "tools": None}
            self._shows_tools[outline] = not has_tools or self._try(fitted, arguments) != self._try(
                fitted, without_tools
            )
        if self._is_strict and not self._shows_tools[outline]:
            raise ValueError(
                "The chat template has no place for the chat's 'tools'. Name a tokenizer with data.tokenizer whose "
                f"template has, or {ignoring('tools')}."
            )
        self._warnings[ChatWarning.ODD_ROLE] += any(message["role"] not in _ROLES for message in messages)
        self._warnings[ChatWarning.TOOLS_LOST] += not self._shows_tools[outline]
        special = next(filter(None, map(self._special_text.search, map(text_of, fitted))), None)
        if special:
            if self._template.escapes_special_text:
                raise ValueError(
                    f"A message spells {special[0]}, and the tokenizer's sanitize_control_tokens is not implemented."
                )
            self._warnings[ChatWarning.SPECIAL_TEXT] += 1
        return fitted

    def _fit_message(self, message: Message) -> Message:
        if isinstance(message.get("content"), list) and not self._reads_parts.get(message["role"]):
            message = {**message, "content": text_of(message)}
        if "tool_calls" in message and not self._reads_argument_strings:
            message = {**message, "tool_calls": [_with_parsed_arguments(call) for call in message["tool_calls"]]}
        return message

    def _tries_parts(self, role: str) -> bool:
        """Whether the template reads a list of text parts from `role`. Others fail, skip it, or print the list."""
        message = {"role": role, "content": [{"type": "text", "text": MARKER}], "tool_call_id": _CALL_ID}
        before = {"assistant": [QUESTION], "tool": _calling({"x": 1})}.get(role, [])
        text = self._try([*before, message, *([QUESTION] if role == "system" else [])])
        return MARKER in text and not re.search(f"""['"]{MARKER}['"]""", text)

    def _check_nothing_is_dropped(self, messages: Sequence[Message], arguments: Arguments) -> None:
        """A reply must show when it is the last message, and any other message in the prompt of the next reply."""
        marked = [_marked(message, _marker(n)) for n, message in enumerate(messages)]
        shown = set(re.findall(rf"{MARKER}\d+x", self._try(marked, arguments)))
        if len(shown) == sum(own is not message for own, message in zip(marked, messages, strict=True)):
            return  # The whole chat has them all, which spares rendering each of its beginnings.
        unchecked = 0
        for n, message in enumerate(messages):
            if message["role"] != "assistant" or n == 0:
                continue
            prompt = self._try(marked[:n], arguments, add_generation_prompt=True)
            whole = self._try(marked[: n + 1], arguments)
            for m in range(unchecked, n + 1):
                is_marked = marked[m] is not messages[m]
                if prompt and whole and is_marked and _marker(m) not in (whole if m == n else prompt):
                    raise _left_out(messages[m], m + 1)
            unchecked = n + 1

    def _try(self, messages: Sequence[Message], arguments: Mapping[str, Any] = {}, **further: Any) -> str:
        """A failure gives no text. If the chat itself fails, that is reported when its turns are rendered."""
        with contextlib.suppress(TemplateFailure):
            return self._template.render(messages, arguments, **further)
        return ""


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def with_text(message: Message, text: str) -> Message:
    """The message with another text, in the same form."""
    is_parts = isinstance(message.get("content"), list)
    return {**message, "content": [{"type": "text", "text": text}] if is_parts else text}


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The name and the arguments of a tool call, which are under `function` in OpenAI's form."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _with_function(call: Mapping[str, Any], **changes: Any) -> Mapping[str, Any]:
    function = function_of(call)
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function_of(call).get("arguments")
    if not isinstance(arguments, str):
        return call
    try:
        return _with_function(call, arguments=json.loads(arguments or "{}"))
    except (ValueError, RecursionError):
        raise ValueError(f"A tool call's arguments are not JSON: {arguments!r:.80}.") from None


def _left_out(message: Message, number: int) -> ValueError:
    part = "the tool calls of " if "tool_calls" in message else ""
    return ValueError(
        f"The chat template leaves out {part}message {number}, whose role is {message['role']!r:.40}. "
        "Change the chat, or name a tokenizer with data.tokenizer whose template has a place for that."
    )


def _calling(arguments: object) -> list[Message]:
    function = {"name": "f", "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function, **function}  # In both forms.
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]


def _marker(n: int) -> str:
    return f"{MARKER}{n}x"


def _marked(message: Message, marker: str) -> Message:
    """A turn that calls tools is marked in its last call, since many templates give it no text."""
    if "tool_calls" in message:
        *calls, last = message["tool_calls"]
        return {**message, "tool_calls": [*calls, _with_function(last, name=marker)]}
    return with_text(message, marker) if message.get("content") else message
