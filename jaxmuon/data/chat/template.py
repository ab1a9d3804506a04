"""A model's chat template: messages to the text and the tokens that transformers' `apply_chat_template` gives."""

import contextlib
import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmuon.data.chat import template_process
from jaxmuon.data.chat.template_process import Prefixes, TemplateFailure
from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.tokenizers.special_tokens import SETTINGS, SPEC, Files, added_tokens, json_object, named_tokens
from jaxmuon.data.tokenizers.tokenizer import FileTokenizer, Ids, Tokenizer

Message = Mapping[str, Any]
Arguments = Mapping[str, Any]
"""What a template is given beside the messages, such as `tools`."""

# Stands in for a message's text, to see where a template puts it. No filter changes lower-case letters and digits.
MARKER = "zq7marker7qz"
QUESTION = {"role": "user", "content": "?"}

_TEMPLATE_FILE = re.compile(r"chat_template\.jinja|additional_chat_templates/(.+)\.jinja")
_NO_TEMPLATE = (
    "The tokenizer has no default chat template. Name one that has with data.tokenizer, such as that of the model's "
    "instruction-tuned release, or put a chat_template.jinja beside its tokenizer.json."
)
_OWN_NAMES = {"messages", "raise_exception", "strftime_now"}
_REPLY = {"role": "assistant", "content": MARKER}


class ChatTemplate:
    """The chat template that comes with a tokenizer.

    Args:
        tokenizer: Its files hold the template.
        today: The date for a template that prints it. By default it is today's.

    Attributes:
        tokenizer: The one that was given.
        special_texts: The spellings of the special tokens.
        escapes_special_text: Whether the tokenizer asks for those to be read as plain text within a message.
    """

    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        if not isinstance(tokenizer, FileTokenizer):
            raise ValueError(_NO_TEMPLATE)
        self.tokenizer = tokenizer
        files = tokenizer.files
        self._today = today or datetime.date.today()
        self._sources = find_templates(files)
        self._read_names = {name for text in self._sources.values() for name in template_process.variables_of(text)}
        self._defaults = {**named_tokens(files), "tools": None, "documents": None, "add_generation_prompt": False}
        spec = json_object(files, SPEC)
        added = added_tokens(files, spec)
        is_special = {token["content"]: token.get("special") for token in spec.get("added_tokens") or ()}
        is_special |= {token.content: token.special for token in added}
        # Gemma has runs of spaces and of newlines among its added tokens.
        self._added_texts = [text for text in is_special if text.strip()]
        self.special_texts = [text for text in self._added_texts if is_special[text]]
        self.escapes_special_text = bool(json_object(files, SETTINGS).get("sanitize_control_tokens"))

    def check_reads(self, arguments: Arguments, subject: str) -> None:
        for name in arguments:
            if name not in self._read_names:
                known = ", ".join(sorted(self._read_names - self._defaults.keys() - _OWN_NAMES)) or "none"
                raise ValueError(f"{subject} has {name}, which the chat template does not read. It reads: {known}.")

    def prompt(self, messages: Sequence[Message], arguments: Mapping[str, Any] = {}) -> Ids:
        """The tokens after which the model writes its reply to `messages`."""
        return self.encode([self.render(messages, arguments, add_generation_prompt=True)])[0]

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any] = {}, **further: Any) -> str:
        return self.render_prefixes(messages, arguments, [(len(messages), further)])[0]

    def render_prefixes(self, messages: Sequence[Message], arguments: Arguments, prefixes: Prefixes) -> list[str]:
        has_tools = arguments.get("tools") is not None
        source = self._sources.get("tool_use" if has_tools and "tool_use" in self._sources else "default")
        if source is None:
            only_for_tools = "The tokenizer's only chat template is for chats with tools."
            raise TemplateFailure(only_for_tools if self._sources else _NO_TEMPLATE)
        variables = {**self._defaults, **arguments, "messages": messages}
        return template_process.render(source, self._today, variables, prefixes)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """The tokens of rendered texts. Nothing is put round them, since a template writes its own special tokens."""
        return self.tokenizer.encode([TextChunk("", text, is_last=True) for text in texts])

    @functools.cached_property
    def token_widths(self) -> Int[np.ndarray, " vocab"]:
        """The length of each token's spelling in the vocabulary. However a text is split, these have the same sum."""
        vocabulary = self.tokenizer.vocabulary()
        widths = np.zeros(self.tokenizer.size, np.int64)
        widths[list(vocabulary.values())] = list(map(len, vocabulary))
        return widths

    @functools.cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """The special tokens at which a reply ends. There are none if the template marks its turns with plain text."""
        endings = [self._closing] if self._closing else self.next_turn_openings.values()
        return tuple(dict.fromkeys(int(ids[-1]) for ids in self.encode(list(endings))))

    @functools.cached_property
    def next_turn_openings(self) -> dict[str, str]:
        """The text that opens a turn of `user` and of `tool`, up to its special token, if only that can end a reply.

        GLM has no token that closes a turn: the model stops by writing the `<|user|>` of the next.
        """
        if self._closing:
            return {}
        openings = {role: self._after_reply({"role": role, "content": MARKER}) for role in ("user", "tool")}
        return {role: text for role, text in openings.items() if text}

    @functools.cached_property
    def _closing(self) -> str:
        """What follows a reply that ends a chat, up to its first special token."""
        return self._after_reply()

    def _after_reply(self, *later: Message) -> str:
        """The text from the end of a reply to the end of the next special token, or "" if none comes in time."""
        after = ""
        with contextlib.suppress(TemplateFailure):  # Many templates know no tools.
            after = self.render([QUESTION, _REPLY, *later]).partition(MARKER)[2].partition(MARKER)[0]
        return min(
            (after[: after.find(text)] + text for text in self._added_texts if text in after), key=len, default=""
        )


def find_templates(files: Files) -> dict[str, str]:
    """The templates `default` and `tool_use`, where they exist. Files of their own go before the tokenizer's config."""
    try:
        sources = {
            match[1] or "default": content.decode()
            for name, content in files.items()
            if (match := _TEMPLATE_FILE.fullmatch(name))
        }
        listed = None if sources else json_object(files, SETTINGS).get("chat_template")
        if listed:
            if isinstance(listed, list):
                listed = {entry["name"]: entry["template"] for entry in listed}
            sources = listed if isinstance(listed, dict) else {"default": listed}
        sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        if not all(isinstance(source, str) for source in sources.values()):
            raise TypeError
    except (UnicodeError, KeyError, TypeError):
        raise ValueError(
            "The tokenizer's chat template is neither UTF-8 text nor a list of objects with a `name` and a `template`."
        ) from None
    return sources
