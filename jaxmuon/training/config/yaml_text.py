"""YAML to plain values, within limits: through aliases, a few lines can stand for more than any memory holds."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MAX_CONFIG_BYTES = 2**16
MAX_EXPANDED_CHARACTERS = 2**18
MAX_DEPTH = 32


def read_yaml(path: Path) -> Any:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than a config's limit of {MAX_CONFIG_BYTES:,} bytes.")
    return parse_yaml(path.read_bytes(), str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Raises `ValueError`, which starts with `source`."""
    try:
        excess = _excess(YAML(typ="safe", pure=True).compose(text))
        if not excess:
            return YAML(typ="safe", pure=True).load(text)
    except RecursionError:
        excess = f"is nested more than {MAX_DEPTH} deep"
    except Exception as error:  # A value that does not suit its tag raises whatever converting it does.
        raise ValueError(f"{source} is not valid YAML{_describe(error)}") from None
    raise ValueError(f"{source} {excess}, which is a config's limit.")


def _excess(root: Node | None) -> str:
    """Walks the document as if its aliases were written out, until it passes a limit."""
    pending = [(root, 0)] if root else []
    characters = 0
    while pending:
        node, depth = pending.pop()
        characters += 1 + len(node.value)
        if characters > MAX_EXPANDED_CHARACTERS:
            return f"has aliases that stand for more than {MAX_EXPANDED_CHARACTERS:,} characters"
        if depth > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} deep"
        if isinstance(node, MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif not isinstance(node, ScalarNode):
            pending += [(child, depth + 1) for child in node.value]
    return ""


def _describe(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error)
    line = f" at line {mark.line + 1}" if mark else ""
    advice = ' Quote a glob that starts with *, as in "*/scale".' if "alias" in problem else ""
    first_line, _, _ = problem.partition("\n")
    return f"{line}: {first_line}.{advice}"
