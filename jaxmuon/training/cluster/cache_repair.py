"""Mends the entries of JAX's compilation cache that a kill or a full disk has left unfinished.

JAX writes an entry and then the time of its last use. After a kill between the two, jax 0.10 adds no more. And it would
warn at every start of an entry that was cut short, and never replace it.
"""

import contextlib
import zlib
from pathlib import Path

import filelock
import pyarrow

_LOCK = ".lockfile"  # JAX holds it while it reads or writes an entry.
_SECONDS_FOR_LOCK = 10
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")
_BLOCK_BYTES = 2**20


def settle_undated_entries(folder: Path) -> None:
    for entry in folder.glob("*-cache"):
        date = entry.with_name(f"{entry.name.removesuffix('cache')}atime")
        if date.exists():
            continue
        # A timeout or a read-only folder leaves it for a later run.
        with contextlib.suppress(OSError), filelock.FileLock(folder / _LOCK, timeout=_SECONDS_FOR_LOCK):
            if _is_damaged(entry):
                entry.unlink(missing_ok=True)
            elif entry.exists():
                date.touch()  # An empty date counts as the oldest.


def _is_damaged(entry: Path) -> bool:
    """An entry is one compressed stream: of zstd where Python has that, and else of zlib."""
    try:
        content = entry.read_bytes()
    except OSError:  # That says nothing of what it holds.
        return False
    try:
        if content.startswith(_ZSTD_MAGIC):
            stream = pyarrow.CompressedInputStream(pyarrow.BufferReader(content), "zstd")
            while stream.read(_BLOCK_BYTES):
                pass
        else:
            zlib.decompress(content)
    except (zlib.error, OSError):
        return True
    return False
