"""Renders chat templates as transformers does. `template_process.py` runs this file as a program of its own.

A template is code from a stranger. jinja2's sandbox keeps it from files and from Python's internals, and the system
bounds this process's time and memory. It imports nothing of jaxmuon, so that it starts at once.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import struct
import sys
from typing import Any, BinaryIO, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

HEADER = struct.Struct("<Q")  # The bytes of JSON that follow, in a request or an answer.
DONE, FAILED, MISTAKEN, TOO_LARGE = range(4)

# Each limit is so much for any chat, and so much more for each of its bytes.
_SECONDS = 5, 1e-5
_MEMORY = 2**29, 64
_CHARACTERS = 2**22, 16


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for transformers' own masks. Here it only renders what is inside it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def send(pipe: BinaryIO, value: Any) -> None:
    content = json.dumps(value, ensure_ascii=False, default=str).encode(errors="surrogatepass")
    pipe.write(HEADER.pack(len(content)))
    pipe.write(content)
    pipe.flush()


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    while header := requests.read(HEADER.size):
        (size,) = HEADER.unpack(header)
        seconds, memory, characters = (base + rate * size for base, rate in (_SECONDS, _MEMORY, _CHARACTERS))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, even within a library's loop.
        with contextlib.suppress(ValueError):  # The user's own limit is lower, or the system has none, as macOS.
            resource.setrlimit(resource.RLIMIT_AS, (int(memory), hard_limit))
        outcome, texts = _answer(**json.loads(requests.read(size)))
        is_too_large = any(len(text) > characters for text in texts)
        send(answers, (TOO_LARGE, []) if is_too_large else (outcome, texts))


def _answer(source: str, today: str, variables: dict[str, Any], prefixes: list[Any] | None) -> tuple[int, list[str]]:
    """The text of each prefix of the messages, or without `prefixes`, the names that the template reads."""
    try:
        template = _compile(source, today)
        if prefixes is None:
            return DONE, list(jinja2.meta.find_undeclared_variables(template.environment.parse(source)))
        messages = variables["messages"]
        return DONE, [template.render(variables | further, messages=messages[:count]) for count, further in prefixes]
    except jinja2.TemplateSyntaxError as error:
        return MISTAKEN, [f"line {error.lineno}: {error.message}"]
    except MemoryError:
        return TOO_LARGE, []
    except Exception as error:  # A template is a program, and may fail in any way.
        return FAILED, [" ".join(str(error)[:300].split()) or type(error).__name__]


@functools.lru_cache(maxsize=8)
def _compile(source: str, today: str) -> jinja2.Template:
    """The clock stands at the start of `today`, so that the same messages always give the same text."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    date = datetime.date.fromisoformat(today)
    functions = {"raise_exception": _raise_exception, "strftime_now": lambda format: date.strftime(format)}
    return sandbox.from_string(source, globals=functions)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(str(message))


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
