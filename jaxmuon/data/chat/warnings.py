"""What a user should know about their chats, though it does not stop a run."""

import collections
import enum


class ChatWarning(enum.Enum):
    """The words round a count."""

    NULL = "skipped {} whose messages are null"
    NO_REPLY = "skipped {} with no assistant turn"
    PLAIN = "used no template for {}, whose prompt and completion are plain text"
    ODD_ROLE = "the roles of {} include an unusual one, whose turns are not trained"
    SPLIT = "split {} into several sequences, since the template rewrites earlier turns"
    OPENING_REPLY = "did not train the first turn of {}, where the assistant opens with no prompt"
    UNWEIGHTED = "did not train {} of the turns, which are masked or part of a prompt"
    PROMPT_KEPT = "kept the prompt of {} of the turns, which the template rewrites once the reply follows"
    SWITCHED = "trained {} of the turns after the template's other generation prompt, as with enable_thinking"
    REASONING_KEPT = "kept the reasoning of {} of the turns, which the template prompts for and then drops"
    REASONING_LOST = "the template drops the reasoning of {} of the turns, so it is not trained"
    TOOLS_LOST = "the template ignores the tools of {}"
    ARGUMENTS_QUOTED = "the template quotes the arguments of {} of the tool calls, which are strings and not objects"
    SPECIAL_TEXT = "the text of {} spells a special token, and is read as one"


ChatWarnings = collections.Counter[ChatWarning]


def describe_warnings(warnings: ChatWarnings) -> str:
    """The end of a line about a source."""
    return "".join(
        "; " + warning.value.format(f"{warnings[warning]:,}") for warning in ChatWarning if warnings[warning]
    )
