"""The names that users give for files and folders, which may lie in a bucket.

A bucket's path is a `UPath`, which has all of `pathlib`'s methods. Unlike `epath`'s, it is refused by `open` and by
`os`, so that no slip can write to a local folder called `gs:`, which would be lost with the machine.
"""

import functools
import hashlib
import importlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

_EXTRAS = {"gs": "gcs", "s3": "s3"}


def is_url(name: str) -> bool:
    return re.match("[a-zA-Z][a-zA-Z0-9+.-]*://", name) is not None


def as_path(name: str | os.PathLike[str]) -> Path:
    """Raises `ValueError` for a URL of another kind, or a bucket that cannot be read."""
    text = str(name) if is_in_bucket(name) else os.fspath(name)
    if not is_url(text):
        return Path(os.path.expanduser(text))
    scheme, _, rest = text.partition("://")
    if scheme not in _EXTRAS:
        raise ValueError(f"{text} is a URL, but only those of gs:// and s3:// are read. Give such a one, or a path.")
    if os.path.exists(text):  # Going on would start such a run afresh.
        raise ValueError(
            f"What was written to {text} before is in the local folder ./{Path(text)}. Upload that to the bucket if "
            "it is wanted, and then move it away."
        )
    bucket, _, key = rest.partition("/")
    return _open_bucket(scheme, bucket).joinpath(*filter(None, key.split("/")))


def is_in_bucket(path: Any) -> bool:
    return hasattr(path, "fs")


def is_file(path: Path) -> bool:
    """For a local path it never raises, as `Path.is_file` does for a name that is too long."""
    return path.is_file() if is_in_bucket(path) else os.path.isfile(path)


def is_folder(path: Path) -> bool:
    return path.is_dir() if is_in_bucket(path) else os.path.isdir(path)


def real_name(path: Path) -> str:
    """The same for all names of a file."""
    return str(path) if is_in_bucket(path) else os.path.realpath(path)


def remove_tree(path: Any) -> None:
    if is_in_bucket(path):
        path.fs.rm(path.path, recursive=True)
    else:
        shutil.rmtree(path)


def local_cache(path: Path) -> Path:
    """This machine's own folder for something in a bucket. All in it can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "jaxmuon" / "buckets" / f"{path.name}-{hashlib.sha256(str(path).encode()).hexdigest()[:16]}"


@functools.cache
def _open_bucket(scheme: str, name: str) -> Any:
    try:
        upath, fsspec = map(importlib.import_module, ("upath", "fsspec"))
        protocols = fsspec.get_filesystem_class(scheme).protocol
    except ImportError:
        raise ValueError(
            f"{scheme}://{name} needs a further package. Run pip install 'jaxmuon[{_EXTRAS[scheme]}]'."
        ) from None
    for protocol in protocols:  # Other processes write too. As a default, it also reaches Orbax's client.
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    try:
        root = upath.UPath(f"{scheme}://{name}")
        root.fs.info(name)
    except Exception as error:  # Each client has kinds of its own.
        raise ValueError(
            f"The bucket {scheme}://{name} cannot be read. Check its name and the credentials. {reason(error)}"
        ) from None
    return root


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
