"""Makes a full disk say where it is. The system names the path when opening a file fails, but not when writing does."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
