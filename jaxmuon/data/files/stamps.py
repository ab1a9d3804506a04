"""Tells without reading a file whether it has changed, so that a large one is hashed only once."""

import contextlib
import hashlib
import json
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from jaxmuon.io.buckets import version_of
from jaxmuon.io.paths import is_in_bucket, real_name
from jaxmuon.io.writing import write_atomic

_KNOWN_HASHES = "hashes.json"
_CLOCK_TICK_NS = 50_000_000  # A file that is this new could be written again, and keep its times.


def stamp_of(path: Path) -> list[int]:
    """A program can set back the time of a file's last write, but not that of its last change."""
    if is_in_bucket(path):
        return [path.stat().st_size, zlib.crc32(version_of(path).encode()), 0]
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_hashes(paths: Iterable[Path], cache: Path) -> list[bytes]:
    """The SHA-256 of each file. The folder `cache` remembers them for as long as the files keep their stamps."""
    known = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        known = json.loads((cache / _KNOWN_HASHES).read_bytes())
    hashes = []
    learnt = {}
    for path in paths:
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save its contents in one.")
        stamp = stamp_of(path)
        key = f"{stamp} {real_name(path)}"
        digest = known.get(key)
        if digest is None:
            is_settled = abs(time.time_ns() - stamp[-1]) > _CLOCK_TICK_NS
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if is_settled:
                learnt[key] = digest
        hashes.append(bytes.fromhex(digest))
    if learnt:
        with write_atomic(cache / _KNOWN_HASHES) as file:
            file.write(json.dumps(known | learnt).encode())
    return hashes
