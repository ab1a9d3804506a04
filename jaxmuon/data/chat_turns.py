"""Decides which text of a chat is trained: what the template adds for each reply, after its generation prompt.

Each reply is rendered as the end of a chat, which is how the model meets it when it generates. Replies share a sequence
only if the later one's text starts with all of the earlier one's. So a template that rewrites earlier turns, as Qwen3's
does in dropping their reasoning, costs more sequences and never gives a wrong mask.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmuon.data.chat_fitting import function_of, text_of, with_text
from jaxmuon.data.chat_remarks import Remark, Remarks
from jaxmuon.data.chat_template import MARKER, ChatTemplate, Message, Tools

# Variables by which templates choose between a generation prompt that opens the reasoning and one that skips it.
_THINKING_SWITCHES = [{name: value} for name in ("enable_thinking", "thinking") for value in (False, True)]


class Turn(NamedTuple):
    prompt: str
    reply: str


class Transcript(NamedTuple):
    """The text of one sequence, and the start and the end of each stretch of it that is trained."""

    text: str
    spans: list[tuple[int, int]]


class TurnFinder:
    """Turns chats into transcripts, and counts in `remarks` what was unusual."""

    def __init__(self, template: ChatTemplate, remarks: Remarks) -> None:
        self._template, self._remarks = template, remarks

    def transcripts(self, messages: Sequence[Message], tools: Tools) -> list[Transcript]:
        """A chat's sequences, in the order of their last replies. One with nothing to train has none."""
        transcripts: list[Transcript] = []
        for prompt, reply in self._turns_from_last(messages, tools):
            text = prompt + reply
            host = next((later for later in transcripts if later.text.startswith(text)), None)
            if host is None:
                transcripts.insert(0, host := Transcript(text, []))
            host.spans.insert(0, (len(prompt), len(text)))
        self._remarks[Remark.NO_REPLY] += not transcripts
        self._remarks[Remark.SPLIT] += len(transcripts) > 1
        return transcripts

    def _turns_from_last(self, messages: Sequence[Message], tools: Tools) -> Iterator[Turn]:
        for n, message in reversed(list(enumerate(messages))):
            if message["role"] != "assistant":
                continue
            if n == 0:
                self._remarks[Remark.OPENING_REPLY] += 1
            elif message.get("weight") == 0:  # OpenAI's way to give a turn only as context.
                self._remarks[Remark.UNWEIGHTED] += 1
            else:
                prompt, reply = self._last_turn(messages[: n + 1], tools)
                self._note_changes(message, reply)
                if not (reply := reply + self._stop_text(messages, n)):
                    raise ValueError(f"The chat template adds nothing for message {n + 1}, not even an end token.")
                yield Turn(prompt, reply)

    def _last_turn(self, messages: Sequence[Message], tools: Tools) -> Turn:
        """The generation prompt for the last of `messages`, and what the template adds to it."""
        render, history = self._template.render, messages[:-1]
        prompt, whole = render(history, tools, add_generation_prompt=True), render(messages, tools)
        if whole.startswith(prompt):
            return Turn(prompt, whole[len(prompt) :])
        if (reply := self._reply_alone(messages, tools)) and whole.endswith(reply):
            self._remarks[Remark.PROMPT_KEPT] += 1
            return Turn(prompt, reply)
        for switch in _THINKING_SWITCHES:
            other = render(history, tools, add_generation_prompt=True, **switch)
            if whole.startswith(other):
                self._remarks[Remark.SWITCHED] += 1
                return Turn(other, whole[len(other) :])
        # DeepSeek-R1's prompt opens the reasoning, which its template then cuts even from the last turn.
        before, found, after = render([*history, with_text(messages[-1], MARKER)], tools).partition(MARKER)
        if found and (as_written := before + text_of(messages[-1]) + after).startswith(prompt):
            self._remarks[Remark.REASONING_KEPT] += 1
            return Turn(prompt, as_written[len(prompt) :])
        same = next(n for n, character in enumerate(prompt) if not whole.startswith(character, n))
        shown = slice(max(same - 20, 0), same + 30)
        raise ValueError(
            f"The chat template's text for message {len(messages)} does not continue its generation prompt, so what "
            f"to train is not defined: the prompt has {prompt[shown]!r} where the turn has {whole[shown]!r}. "
            "Name a tokenizer with data.tokenizer whose template writes a turn as it prompts for it."
        )

    def _reply_alone(self, messages: Sequence[Message], tools: Tools) -> str:
        """The last turn's own text, found by going on from the message before it, or "" if that does not lead to it.

        Mistral's template puts the system prompt in the last message, and leaves it out if that is the assistant's.
        """
        history = [*messages[:-2], with_text(messages[-2], MARKER)]
        _, found, prompt_end = self._template.render(history, tools, add_generation_prompt=True).rpartition(MARKER)
        _, _, rest = self._template.render([*history, messages[-1]], tools).rpartition(MARKER)
        return rest.removeprefix(prompt_end) if found and rest.startswith(prompt_end) else ""

    def _note_changes(self, message: Message, reply: str) -> None:
        inline, is_closed, _ = text_of(message).partition("</think>")
        reasoning = message.get("reasoning_content") or (inline.replace("<think>", "") if is_closed else "")
        self._remarks[Remark.REASONING_LOST] += str(reasoning).strip() not in reply
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := function_of(call).get("arguments"), str):
                self._remarks[Remark.ARGUMENTS_QUOTED] += json.dumps(arguments, ensure_ascii=False) in reply

    def _stop_text(self, messages: Sequence[Message], n: int) -> str:
        """What has to follow the reply `n` for the model to learn to stop, if the template does not close turns."""
        awaits_tool = messages[n + 1]["role"] == "tool" if n + 1 < len(messages) else "tool_calls" in messages[n]
        openings = self._template.next_turn_openings
        return openings.get("tool" if awaits_tool else "user") or openings.get("user", "")
