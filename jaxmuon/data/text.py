"""Text as a sequence of bytes, which serve as its tokens."""

import sysconfig
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

BYTE_VOCAB_SIZE = 256
MAX_TEXT_BYTES = 2**30  # The text is held in memory.

Bytes = UInt8[np.ndarray, " length"]


def read_text(path: Path) -> Bytes:
    """Reads a UTF-8 file. A byte-order mark is dropped, and every kind of line end becomes `\\n`."""
    if not path.is_file():
        raise ValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes.")
    try:
        return np.frombuffer(path.read_text(encoding="utf-8-sig").encode(), np.uint8)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8: line {line} has the byte {error.object[error.start]:#x}.") from None


def read_standard_library() -> Bytes:
    """Joins the top-level modules of the running Python's standard library: some megabytes that every user has."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(source.read_bytes() for source in sources), np.uint8)


def byte_entropy(text: Bytes) -> float:
    """The loss, in nats, of a model that knows only how often each byte occurs."""
    counts, _ = np.histogram(text, BYTE_VOCAB_SIZE, (0, BYTE_VOCAB_SIZE))  # Unlike bincount, it works in blocks.
    frequencies = counts[counts > 0] / len(text)
    return float(-np.sum(frequencies * np.log(frequencies)))
