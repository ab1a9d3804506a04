"""Compiles a chat template as transformers does. It is code from a stranger, so it runs in jinja2's sandbox."""

import datetime
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for transformers' own masks. Here it only renders what is inside it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def compile_template(source: str, today: datetime.date) -> jinja2.Template:
    """The clock stands at the start of `today`, so that the same messages always give the same text."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": lambda format: today.strftime(format)}
    try:
        return sandbox.from_string(source, globals=functions)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template has a mistake in line {error.lineno}: {error.message}") from None


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(str(message))
