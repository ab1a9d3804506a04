"""Decides which text of a chat is trained: what the template adds for each reply, after its generation prompt.

Each reply is rendered as the end of a chat, which is how the model meets it when it generates. Replies share a sequence
only if the later one's text starts with all of the earlier one's. So a template that rewrites earlier turns, as Qwen3's
does in dropping their reasoning, costs more sequences and never gives a wrong mask.

That takes time with the square of the turns. So in a long chat each reply is first rendered after only the one before
it, and if the pieces then add up to the whole chat's text, they stand.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxmuon.data.chat.fitting import function_of, text_of, with_text
from jaxmuon.data.chat.formats import ignoring
from jaxmuon.data.chat.records import REASONING_KEYS
from jaxmuon.data.chat.template import MARKER, Arguments, ChatTemplate, Message
from jaxmuon.data.chat.template_process import TemplateFailure
from jaxmuon.data.chat.warnings import ChatWarning, ChatWarnings

# Variables by which templates choose between a generation prompt that opens the reasoning and one that skips it.
_THINKING_SWITCHES = [{name: value} for name in ("enable_thinking", "thinking") for value in (False, True)]
_FEW_REPLIES = 8


class Turn(NamedTuple):
    prompt: str
    reply: str
    is_switched: bool = False


class Transcript(NamedTuple):
    """The text of one sequence, and the start and the end of each stretch of it that is trained. It ends with one."""

    text: str
    spans: list[tuple[int, int]]
    is_plain: bool = False
    where: str = ""


class TurnFinder:
    """Turns a chat into transcripts, and counts in `warnings` what was unusual. `is_strict` is as in `ChatFitter`."""

    def __init__(self, template: ChatTemplate, arguments: Arguments, warnings: ChatWarnings, is_strict: bool) -> None:
        self._template = template
        self._arguments = arguments
        self._warnings = warnings
        self._is_strict = is_strict

    def transcripts(self, messages: Sequence[Message]) -> list[Transcript]:
        """A chat's sequences, in the order of their last replies. One with nothing to train has none."""
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n > 0]
        trained = [n for n in replies if messages[n].get("weight") != 0]
        self._warnings[ChatWarning.OPENING_REPLY] += bool(messages) and messages[0]["role"] == "assistant"
        self._warnings[ChatWarning.UNWEIGHTED] += len(replies) - len(trained)
        self._warnings[ChatWarning.NO_REPLY] += not trained
        if len(trained) > _FEW_REPLIES:
            joined = self._piece_by_piece(messages, [n for n in replies if n <= trained[-1]])
            if joined:
                return [joined]
        transcripts: list[Transcript] = []
        for prompt, reply, _ in self._turns_from_last(messages, trained):
            text = prompt + reply
            host = next((later for later in transcripts if later.text.startswith(text)), None)
            if host is None:
                host = Transcript(text, [])
                transcripts.insert(0, host)
            host.spans.insert(0, (len(prompt), len(text)))
        self._warnings[ChatWarning.SPLIT] += len(transcripts) > 1
        return transcripts

    def _render(self, messages: Sequence[Message], **further: Any) -> str:
        return self._template.render(messages, self._arguments, **further)

    def _piece_by_piece(self, messages: Sequence[Message], replies: Sequence[int]) -> Transcript | None:
        """The chat as one sequence, in linear time. None if a turn's text depends on more than the turn before."""
        text = self._render(messages[: replies[-1] + 1]) + self._stop_text(messages, replies[-1])
        spans = {}
        position = switched = 0
        for previous, n in zip([None, *replies], replies, strict=False):
            turn = self._next_turn(messages, replies[0], previous, n)
            if turn is None:
                return None
            stop_text = self._stop_text(messages, n)
            if not (turn.reply + stop_text and text.startswith(turn.prompt + turn.reply + stop_text, position)):
                return None
            start = position + len(turn.prompt)
            position = start + len(turn.reply)
            if messages[n].get("weight") != 0:
                spans[n] = start, position + len(stop_text)
                switched += turn.is_switched
        if spans[replies[-1]][1] != len(text):
            return None
        self._warnings[ChatWarning.SWITCHED] += switched
        for n, (start, end) in spans.items():
            self._note_changes(messages[n], text[start:end], n)
        return Transcript(text, list(spans.values()))

    def _next_turn(self, messages: Sequence[Message], first: int, previous: int | None, n: int) -> Turn | None:
        """What reply `n` and its prompt add after the `previous` reply, which stands in for the `first`."""
        history = [] if previous is None else [*messages[:first], messages[previous]]
        window = [*history, *messages[0 if previous is None else previous + 1 : n + 1]]
        try:
            before = self._render(history) if history else ""
            whole = self._render(window)
            prompts = (self._render(window[:-1], add_generation_prompt=True, **x) for x in ({}, *_THINKING_SWITCHES))
            switches, prompt = next(((k, x) for k, x in enumerate(prompts) if whole.startswith(x)), (0, None))
        except TemplateFailure:
            return None
        if prompt is None or not prompt.startswith(before):
            return None
        return Turn(prompt[len(before) :], whole[len(prompt) :], is_switched=switches > 0)

    def _turns_from_last(self, messages: Sequence[Message], trained: Sequence[int]) -> Iterator[Turn]:
        for n, prompt, whole in self._prompts_and_wholes(messages, trained[::-1]):
            prompt, reply, is_switched = self._last_turn(messages[: n + 1], prompt, whole)
            self._warnings[ChatWarning.SWITCHED] += is_switched
            self._note_changes(messages[n], reply, n)
            reply += self._stop_text(messages, n)
            if not reply:
                raise ValueError(f"The chat template adds nothing for message {n + 1}, not even an end token.")
            yield Turn(prompt, reply)

    def _prompts_and_wholes(
        self, messages: Sequence[Message], replies: Sequence[int]
    ) -> Iterator[tuple[int, str, str]]:
        """Each reply's number, its generation prompt, and the chat up to its end."""
        for first in range(0, len(replies), _FEW_REPLIES):
            own = replies[first : first + _FEW_REPLIES]
            prefixes = [prefix for n in own for prefix in ((n, {"add_generation_prompt": True}), (n + 1, {}))]
            texts = self._template.render_prefixes(messages[: max(own) + 1], self._arguments, prefixes)
            yield from zip(own, texts[::2], texts[1::2], strict=True)

    def _last_turn(self, messages: Sequence[Message], prompt: str, whole: str) -> Turn:
        """The prompt after which the last of `messages` is trained, and what the template adds to that."""
        history = messages[:-1]
        if whole.startswith(prompt):
            return Turn(prompt, whole[len(prompt) :])
        reply = self._reply_alone(messages)
        if reply and whole.endswith(reply):
            self._warnings[ChatWarning.PROMPT_KEPT] += 1
            return Turn(prompt, reply)
        for switch in _THINKING_SWITCHES:
            other = self._render(history, add_generation_prompt=True, **switch)
            if whole.startswith(other):
                return Turn(other, whole[len(other) :], is_switched=True)
        # DeepSeek-R1's prompt opens the reasoning, which its template then cuts even from the last turn.
        before, found, after = self._render([*history, with_text(messages[-1], MARKER)]).partition(MARKER)
        as_written = before + text_of(messages[-1]) + after
        if found and as_written.startswith(prompt):
            self._warnings[ChatWarning.REASONING_KEPT] += 1
            return Turn(prompt, as_written[len(prompt) :])
        same = next(n for n, character in enumerate(prompt) if not whole.startswith(character, n))
        shown = slice(max(same - 20, 0), same + 30)
        raise ValueError(
            f"The chat template's text for message {len(messages)} does not continue its generation prompt, so what "
            f"to train is not defined: the prompt has {prompt[shown]!r} where the turn has {whole[shown]!r}. "
            "Name a tokenizer with data.tokenizer whose template writes a turn as it prompts for it."
        )

    def _reply_alone(self, messages: Sequence[Message]) -> str:
        """The last turn's own text, found by going on from the message before it, or "" if that does not lead to it.

        Mistral's template puts the system prompt in the last message, and leaves it out if that is the assistant's.
        """
        history = [*messages[:-2], with_text(messages[-2], MARKER)]
        _, found, prompt_end = self._render(history, add_generation_prompt=True).rpartition(MARKER)
        _, _, rest = self._render([*history, messages[-1]]).rpartition(MARKER)
        return rest.removeprefix(prompt_end) if found and rest.startswith(prompt_end) else ""

    def _note_changes(self, message: Message, reply: str, n: int) -> None:
        inline, is_closed, _ = text_of(message).partition("</think>")
        reasoning = message.get("reasoning_content") or (inline.replace("<think>", "") if is_closed else "")
        is_lost = str(reasoning).strip() not in reply
        self._warnings[ChatWarning.REASONING_LOST] += is_lost
        if is_lost and self._is_strict and message.get("reasoning_content"):
            raise ValueError(
                f"The chat template has no place for the reasoning of message {n + 1}. Put it in the content, or "
                f"{ignoring(', '.join(REASONING_KEYS))}."
            )
        for call in message.get("tool_calls", ()):
            arguments = function_of(call).get("arguments")
            if isinstance(arguments, str):
                self._warnings[ChatWarning.ARGUMENTS_QUOTED] += json.dumps(arguments, ensure_ascii=False) in reply

    def _stop_text(self, messages: Sequence[Message], n: int) -> str:
        """What has to follow the reply `n` for the model to learn to stop, if the template does not close turns."""
        awaits_tool = messages[n + 1]["role"] == "tool" if n + 1 < len(messages) else "tool_calls" in messages[n]
        openings = self._template.next_turn_openings
        return openings.get("tool" if awaits_tool else "user") or openings.get("user", "")
