"""Writes files so that a full disk names its path, and a kill leaves no half of one."""

import contextlib
import io
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxmuon.io.paths import is_in_bucket, reason


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system names the path when opening a file fails, but not when writing does."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def write_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yields a hidden file, which takes the place of `path` once it is whole. In a bucket, one write does."""
    if is_in_bucket(path):
        content = io.BytesIO()
        yield content
        try:
            path.write_bytes(content.getvalue())
        except Exception as error:  # Each client has kinds of its own.
            raise OSError(f"{path} cannot be written. {reason(error)}") from None
        return
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing(path), partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
