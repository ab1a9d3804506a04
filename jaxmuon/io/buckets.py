"""Copies between buckets and this machine, for the libraries that take only local files."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxmuon.io.paths import is_in_bucket, local_cache, reason
from jaxmuon.io.writing import write_atomic


def version_of(path: Any) -> str:
    """It changes whenever the object is written."""
    info = path.fs.info(path.path)
    return str(info.get("generation") or f"{info['ETag']} {info['LastModified'].timestamp()}")


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their paths inside it."""
    if not is_in_bucket(folder):
        return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    remote: Any = folder
    inside = f"{remote.path.rstrip('/')}/"
    names = [name.removeprefix(inside) for name in remote.fs.find(inside) if name.startswith(inside)]
    # A name that ends in a slash marks a folder, and one with `..` would lead out of a local copy.
    return {name: folder / name for name in names if name and not name.endswith("/") and ".." not in name.split("/")}


def read_range(path: Any, start: int, stop: int) -> bytes:
    with _transferring(path):
        return path.fs.cat_file(path.path, start=start, end=stop) if stop > start else b""


def download(source: Any, target: Path) -> None:
    with _transferring(source), write_atomic(target) as file:
        source.fs.get_file(source.path, file.name)


def upload(source: Path, target: Any) -> None:
    with _transferring(target):
        target.fs.put_file(str(source), target.path)


def upload_folder(source: Path, target: Path, last: str) -> None:
    """The file called `last` shows readers that the rest is there."""
    for name, path in sorted(files_in(source).items(), key=lambda item: item[0] == last):
        upload(path, target / name)


def local_copy(folder: Path, patterns: Iterable[str]) -> Path:
    """A folder in this machine's cache, in which the files that match the `patterns` are as they are in the bucket."""
    copy = local_cache(folder)
    versions = copy.with_name(f"{copy.name}.versions")
    copy.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{copy}.lock"):
        for pattern in patterns:
            remote = {str(path).removeprefix(f"{str(folder).rstrip('/')}/"): path for path in folder.glob(pattern)}
            for path in copy.glob(pattern):
                if path.relative_to(copy).as_posix() not in remote:
                    path.unlink()
            for name, path in remote.items():
                version = version_of(path).encode()
                if not (
                    (copy / name).exists() and (versions / name).exists() and (versions / name).read_bytes() == version
                ):
                    download(path, copy / name)
                    with write_atomic(versions / name) as file:
                        file.write(version)
    return copy


def scratch_folder(path: Path) -> tempfile.TemporaryDirectory[str]:
    """In the cache, since the system's own temporary folder may be too small for a model."""
    parent = local_cache(path).parent
    parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".scratch-", dir=parent)


@contextlib.contextmanager
def writing_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yields a local folder: that one, or one that is uploaded to it at the end."""
    if not is_in_bucket(folder):
        yield folder
        return
    with scratch_folder(folder) as scratch:
        yield Path(scratch)
        upload_folder(Path(scratch), folder, last)


@contextlib.contextmanager
def _transferring(remote: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each client has kinds of its own.
        raise OSError(f"Copying {remote} failed. {reason(error)}") from None
