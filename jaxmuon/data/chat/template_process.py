"""Talks to the one child process in which chat templates run."""

import atexit
import contextlib
import datetime
import functools
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmuon.data.chat import template_sandbox as sandbox

_one_at_a_time = threading.Lock()
_ADVICE = "Name a tokenizer with data.tokenizer whose template is sound."


class TemplateFailure(ValueError):
    """A template has refused some messages, or failed on them."""


Prefixes = Sequence[tuple[int, Mapping[str, Any]]]
"""Each is a number of messages, and further variables to render those with."""


def render(source: str, today: datetime.date, variables: Mapping[str, Any], prefixes: Prefixes) -> list[str]:
    """Several at once, since passing a request takes longer than rendering it."""
    return _ask({"source": source, "today": today, "variables": variables, "prefixes": prefixes})


def variables_of(source: str) -> list[str]:
    """The names that a template reads. Raises `ValueError` if it does not compile."""
    return _ask({"source": source, "today": datetime.date.min, "variables": {}, "prefixes": None})


def _ask(request: Mapping[str, Any]) -> list[str]:
    with _one_at_a_time:
        outcome, texts = _exchange(request)
    if outcome == sandbox.FAILED:
        raise TemplateFailure(f"The chat template fails on these messages: {texts[0]}")
    if outcome == sandbox.MISTAKEN:
        raise ValueError(f"The chat template has a mistake in {texts[0]}")
    if outcome == sandbox.TOO_LARGE:
        raise ValueError(f"The chat template passes its limit of memory, or of text that it may write. {_ADVICE}")
    return texts


def _exchange(request: Mapping[str, Any]) -> Any:
    child = _child()
    try:
        with contextlib.suppress(BrokenPipeError):
            sandbox.send(child.stdin, request)
        header = child.stdout.read(sandbox.HEADER.size)
        if header:
            return json.loads(child.stdout.read(*sandbox.HEADER.unpack(header)))
        status = child.wait()
        problem = "passes its limit of time" if status == -signal.SIGPROF else f"ends its process with status {status}"
        raise ValueError(f"The chat template {problem}. {_ADVICE}")
    except BaseException:  # After Ctrl-C too, the pipes are out of step.
        _stop(child)
        _child.cache_clear()
        raise


@functools.cache
def _child() -> Any:
    # -P keeps this package's modules from hiding Python's own. In a session of its own, it gets no Ctrl-C.
    command = [sys.executable, "-P", sandbox.__file__]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    atexit.register(_stop, child)
    return child


def _stop(child: Any) -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()
