"""Removes the entries of JAX's compilation cache that a kill or a full disk has left unfinished.

JAX would warn of one at every start, and never replace it. But it gives the same warning for any error, such as a
timeout on the folder's lock, and names only the function. So an entry goes only if its own bytes show the damage.
"""

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pyarrow

_WARNING = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '([\w.-]+)': (\w+)")
_LOCK = ".lockfile"  # JAX holds it while it reads or writes an entry.
_SECONDS_FOR_LOCK = 10
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")
_BLOCK_BYTES = 2**20


@contextlib.contextmanager
def repairing(folder: Path) -> Iterator[None]:
    """Looks at an entry that has no date, and in the block at those of any function of which JAX warns."""
    _settle_undated(folder)
    show = warnings.showwarning

    def repair_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        if not _repair(folder, str(message)):
            show(message, *details, **options)

    warnings.showwarning = repair_or_show
    try:
        yield
    finally:
        warnings.showwarning = show


def _settle_undated(folder: Path) -> None:
    """JAX writes an entry and then the time of its last use. After a kill between the two, jax 0.10 adds no more."""
    for entry in folder.glob("*-cache"):
        if _date_of(entry).exists():
            continue
        with contextlib.suppress(OSError), _lock(folder):  # A timeout or a read-only folder leaves it for a later run.
            if _is_damaged(entry):
                _remove(entry)
            elif entry.exists():
                _date_of(entry).touch()  # An empty date counts as the oldest.


def _repair(folder: Path, warning: str) -> bool:
    """Returns whether it removed what may have caused the warning."""
    match = _WARNING.match(warning)
    if not match or match[2] == filelock.Timeout.__name__:
        return False
    has_removed = False
    # Reading them all under the lock would make other runs time out. But one may be half written until we have it.
    for entry in filter(_is_damaged, folder.glob(f"{match[1]}-*cache")):
        with contextlib.suppress(OSError), _lock(folder):
            if _is_damaged(entry):
                _remove(entry)
                has_removed = True
    return has_removed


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


def _remove(entry: Path) -> None:
    entry.unlink(missing_ok=True)
    _date_of(entry).unlink(missing_ok=True)


def _date_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name.removesuffix('cache')}atime")


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / _LOCK, timeout=_SECONDS_FOR_LOCK)
