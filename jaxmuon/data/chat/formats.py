"""From the forms in which people store a chat to one: a list of messages, with the arguments for its template."""

import collections
import functools
import json
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

Fields = dict[str, Any]

EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt")

LISTS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_COMPLETION = ("prompt", "completion")
_ALPACA = ("instruction", "output", "input", "history")
_PREFERENCE = ("chosen", "rejected")
REPLIES = (*_PREFERENCE, "completion", "output", "response", "answer")
_BESIDE_AN_INSTRUCTION = ("context", "reasoning")
_READ = (
    *LISTS,
    *REPLIES,
    *_BESIDE_AN_INSTRUCTION,
    *_SYSTEMS,
    *_COMPLETION,
    *_ALPACA,
    "tools",
    "chat_template_kwargs",
)
_MASKS = ("weight", "training", "train", "loss_mask", "loss")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
# The names by which other trainers weigh, mask or add to a chat, each with the value that changes nothing, if any does.
_TELLING = {
    re.compile(r"(sample_|loss_)?weight|loss(_mask|_scale)?|kto_tag"): 1,
    re.compile(r"(should_|is_|do_|use_for_|include_in_)?(train(able|ing|ed)?|learn)(_turn)?"): 1,
    re.compile(r"masked|skip|ignored?|excluded?|no_train(ing)?"): 0,
    re.compile(r"(.*_)?(weights?|mask(s|ed)?|loss)(_.*)?|train(ing)?_(on|details?|eos).*|.*_to_train"): None,
    re.compile(r"labels?|history|functions|function_call|documents|enable_thinking|chat_template"): None,
    re.compile(r"images?|videos?|audios?"): None,
}
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|-")


def is_read(name: str) -> bool:
    """Whether a table's column of this name is needed."""
    return name in _READ or _telling_pattern(name) is not None


def check_has_chat(names: Collection[str], where: str) -> None:
    forms = [*([name] for name in LISTS), _COMPLETION, _ALPACA[:2]]
    if not any(all(name in names for name in form) for form in forms):
        advice = " For plain text, set data.format=text." if "text" in names else ""
        advice += " For pairs, set data.format=preference." if "rejected" in names else ""
        raise ValueError(
            f"{where} has no 'messages', but {[name[:40] for name in names][:10]}. A chat is a record such as "
            f"{EXAMPLE}, or has 'conversations', 'prompt' and 'completion', or 'instruction' and 'output'.{advice}"
        )


def standard_record(record: Fields, ignored: Collection[str], where: str) -> Fields:
    """It has `messages`, `tools` and `chat_template_kwargs`, or else a `prompt` and a `completion` of plain text."""
    record = {key: value for key, value in record.items() if key not in ignored}
    check_has_chat(record, where)
    record = {key: value for key, value in record.items() if value is not None}
    turns, untrained = _pop_turns(record, where)
    _refuse_telling(record, where)
    if turns is None:
        return _plain_completion(record, where)
    messages = [_standard_turn(turn, ignored, f"{where}: message {n}") for n, turn in enumerate(turns, 1)]
    messages[:untrained] = [message | {"weight": 0} for message in messages[:untrained]]
    reply = next((name for name in REPLIES if record.get(name)), None)
    if reply and messages and messages[-1].get("role") != "assistant":
        raise ValueError(f"{where} has its last reply in {reply!r}. Add it to the messages, or {ignoring(reply)}.")
    return {
        "messages": _with_system(record, messages, where),
        "tools": record.get("tools"),
        "chat_template_kwargs": _template_arguments(record.get("chat_template_kwargs") or {}, where),
    }


def objects(value: object, subject: str) -> list[Fields]:
    """A list of objects. The list or its items may be JSON in a string, as tables store what varies in shape."""
    items = _parsed(value)
    if isinstance(items, list):
        parsed = list(map(_parsed, items))
        if all(isinstance(item, dict) for item in parsed):
            return parsed
    raise ValueError(f"{subject} must be a list of objects, or its JSON, but is {reprlib.repr(value):.80}.")


def _pop_turns(record: Fields, where: str) -> tuple[list[Fields] | None, int]:
    """The turns, and how many of them are a prompt, which is not trained.

    A list of messages goes before the other forms, whose fields many sets also keep beside one.
    """
    for name in LISTS:
        if name in record:
            return objects(record.pop(name), f"{where}: {name!r}"), 0
    for name in _BESIDE_AN_INSTRUCTION:
        if record.get(name):
            raise ValueError(f"{where} has {name!r}, which would be left out. Put it in a turn, or {ignoring(name)}.")
    if "prompt" in record and "completion" in record:
        if isinstance(record["prompt"], str) and isinstance(record["completion"], str):
            return None, 0
        prompt, completion = (objects(record.pop(name), f"{where}: {name!r}") for name in _COMPLETION)
        context = [{key: value for key, value in turn.items() if key not in _MASKS} for turn in prompt]
        return context + completion, len(context)
    if "instruction" in record and "output" in record:
        return _alpaca_turns(record, where), 0
    return None, 0


def _alpaca_turns(record: Fields, where: str) -> list[Fields]:
    instruction, output, further_input, history = (record.pop(name, "") for name in _ALPACA)
    if not (isinstance(instruction, str) and isinstance(further_input, str)):
        raise ValueError(f"{where}: 'instruction' and 'input' must be text.")
    history = _parsed(history) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError(f"{where}: 'history' must be a list of pairs, but is {reprlib.repr(history):.80}.")
    turns = []
    for question, answer in [*history, ("\n\n".join(filter(None, (instruction, further_input))), output)]:
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns


def _plain_completion(record: Fields, where: str) -> Fields:
    if not ("prompt" in record and "completion" in record):
        return {"messages": None}
    for name in (*_SYSTEMS, "tools", "chat_template_kwargs"):
        if record.get(name):
            raise ValueError(
                f"{where} has {name!r}, but a 'prompt' and a 'completion' of plain text pass through no template. "
                f"Make them lists of messages, or {ignoring(name)}."
            )
    return {name: record[name] for name in _COMPLETION}


def _standard_turn(turn: Fields, ignored: Collection[str], subject: str) -> Fields:
    turn = {key: value for key, value in turn.items() if value is not None and key not in ignored}
    if "role" not in turn and isinstance(turn.get("from"), str):
        _rename_sharegpt(turn, subject)
    masks = {name: turn.pop(name) for name in _MASKS if name in turn}
    _refuse_telling(turn, subject)
    for name, value in masks.items():
        if value not in (0, 1):
            raise ValueError(f"{subject}'s {name!r} must be 0 or 1, but is {reprlib.repr(value):.40}.")
        if value and turn.get("role") != "assistant":
            raise ValueError(
                f"{subject}'s {name!r} asks to train a turn that is not the assistant's. Set it to 0 there, or "
                f"{ignoring(name)}."
            )
    if len(set(masks.values())) > 1:
        raise ValueError(f"{subject} has masks that disagree, {masks}. Keep one.")
    return turn if all(masks.values()) else turn | {"weight": 0}


def _rename_sharegpt(turn: Fields, subject: str) -> None:
    speaker = turn.pop("from").lower()
    turn["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "value" in turn:
        turn["content"] = turn.pop("value")
    if speaker == "function_call":
        calls = _parsed(turn.get("content"))
        functions = objects([calls] if isinstance(calls, dict) else calls, f"{subject}'s function call")
        turn |= {"content": "", "tool_calls": [{"type": "function", "function": function} for function in functions]}


def _with_system(record: Fields, messages: list[Fields], where: str) -> list[Fields]:
    for name in _SYSTEMS:
        if not record.get(name):
            continue
        if not messages or messages[0].get("role") != "system":
            messages = [{"role": "system", "content": record[name]}, *messages]
        elif messages[0].get("content") != record[name]:
            raise ValueError(
                f"{where} has a {name!r}, and another in its first message. Keep one, or {ignoring(name)}."
            )
    return messages


def _template_arguments(value: object, where: str) -> Fields:
    arguments = _parsed(value)
    if not isinstance(arguments, dict) or any(name in arguments for name in RESERVED_ARGUMENTS):
        raise ValueError(
            f"{where}: 'chat_template_kwargs' must be an object without {', '.join(RESERVED_ARGUMENTS)}, but is "
            f"{reprlib.repr(value):.80}."
        )
    return {name: argument for name, argument in arguments.items() if argument is not None}


def _refuse_telling(fields: Mapping[str, Any], subject: str) -> None:
    for name, value in fields.items():
        pattern = _telling_pattern(name)
        if pattern and value != _TELLING[pattern] and not _is_harmless(name, value):
            raise ValueError(
                f"{subject} has {name!r:.40}, which looks as if it changes what is trained, and is not understood. "
                f"Apply it to the data, or {ignoring(name)}."
            )


@functools.lru_cache
def _telling_pattern(name: str) -> re.Pattern[str] | None:
    snake_case = _WORD_BREAK.sub("_", name).lower()
    return next((pattern for pattern in _TELLING if pattern.fullmatch(snake_case)), None)


def _is_harmless(name: str, value: object) -> bool:
    if name.lower() in ("label", "labels"):  # Text is a category.
        return value is True or all(isinstance(x, str) for x in (value if isinstance(value, list) else [value]))
    return value in ("", [], {})


def ignoring(name: str) -> str:
    """The end of a sentence of advice."""
    return f"to train without it, set 'data.ignored_fields=[{name:.60}]'"


def _parsed(value: object) -> Any:
    """Text that is not JSON stays text, for the caller to refuse."""
    try:
        return JSON.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _object_of(pairs: list[tuple[str, Any]]) -> Fields:
    """A plain dict would keep the last of two contents, and lose a turn unnoticed."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has {key!r:.40} twice")
    return fields


JSON = json.JSONDecoder(object_pairs_hook=_object_of)
