"""Reads a model's JSON files, within limits that keep a damaged one from taking all time or memory."""

import json
import os
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """The object in a file. Raises `ValueError`, naming the file, for anything else."""
    if not path.is_file():
        problem = "is not a file, or is a link that leads to none" if os.path.lexists(path) else "is missing"
        raise ValueError(f"{path} {problem}. Copy or download the model again.")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than its limit of {max_bytes:,} bytes. Copy or download the model again.")
    too_deep = ValueError(f"{path} is nested more than {MAX_DEPTH} deep. Copy or download the model again.")
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    if _is_deeper_than(content, MAX_DEPTH):  # What the parser can just manage would overflow the stack later.
        raise too_deep
    return content


def to_json(content: dict[str, Any]) -> bytes:
    """As transformers lays its files out."""
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children)
