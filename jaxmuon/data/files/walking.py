"""Lists folders and matches globs, entering each folder once, so that links cannot make a search endless."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from jaxmuon.io.buckets import files_in
from jaxmuon.io.paths import as_path, is_in_bucket, is_url


def files_inside(folder: Path) -> list[Path]:
    """All that is not a folder or hidden, at any depth, in order of their paths."""
    if is_in_bucket(folder):
        return sorted(path for name, path in files_in(folder).items() if "/." not in f"/{name}")
    return sorted(path for _, files in _walk(folder) for path in files)


def match_glob(pattern: str) -> list[Path]:
    """As `glob.glob(pattern, recursive=True)`, in order of their paths. That follows a loop of links 40 times over."""
    if is_url(pattern):
        return _match_in_bucket(pattern)
    parts = pattern.split(os.sep)
    if "**" not in parts:
        return sorted(map(Path, glob.glob(pattern)))
    first = parts.index("**")
    head = os.sep.join([*parts[:first], os.curdir])
    tail = os.sep.join(parts[first + 1 :])
    matches = set()
    for top in glob.glob(head):
        for folder, files in _walk(Path(top)):
            if tail:
                matches.update(match_glob(os.path.join(glob.escape(str(folder)), tail)))
            else:
                matches.update([folder] if pattern.endswith(os.sep) else [folder, *files])
    return sorted(matches)


def _match_in_bucket(pattern: str) -> list[Path]:
    """What is hidden is left out, as it is locally."""
    parts = pattern.split("/")
    first = next((n for n, part in enumerate(parts) if glob.has_magic(part)), None)
    if first is None:
        return []
    top = as_path("/".join(parts[:first]))
    if parts[first:] == ["**", ""]:
        return [top]
    matches = top.glob("/".join(parts[first:]))
    return sorted(path for path in matches if not any(part.startswith(".") for part in path.parts[len(top.parts) :]))


def _walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files. One that several links lead to is listed under the first of its paths."""
    # A link to a folder above `top` is a loop too, and would bring in all that lies beside `top`.
    entered = set(top.resolve().parents)
    pending = [top]
    while pending:
        folder = pending.pop()
        real = folder.resolve()
        if real in entered:
            continue
        entered.add(real)
        # Only root may open the lost+found at the top of a disk.
        names = sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "lost+found")
        folders = []
        files = []
        for name in names:
            (folders if os.path.isdir(folder / name) else files).append(folder / name)
        pending += reversed(folders)
        yield folder, files
