"""Finds the files that paths, folders and globs name."""

import collections
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["text", "json", "parquet", "tokens"]

_KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".bin": "tokens",
    ".idx": "tokens",
}


class Found(NamedTuple):
    """`files` has a Megatron pair as its `.idx`. `skipped` are files of unknown kinds in folders."""

    files: list[Path]
    skipped: list[Path]

    def describe(self) -> str:
        kinds = collections.Counter(map(kind_of, self.files))
        read = ", ".join(f"{count:,} read as {kind}" for kind, count in kinds.items())
        return read + (
            f"; skipped {len(self.skipped)} of unknown kinds, such as {self.skipped[0]}" if self.skipped else ""
        )


def kind_of(path: Path) -> Kind:
    return _KINDS.get(_suffix(path), "text")


def find_files(names: Sequence[str]) -> Found:
    """Each file once: in the order of `names`, and by path within a folder or a glob."""
    files, skipped = [], []
    for name in names:
        if not (matches := _match(os.path.expanduser(name))):
            raise ValueError(f"{name} does not exist{', and matches no file' if glob.has_magic(name) else ''}.")
        own = []
        for match in matches:
            if match.is_dir():
                inside = _visible_files(match)
                own += [path for path in inside if _suffix(path) in _KINDS]
                skipped += [path for path in inside if _suffix(path) not in _KINDS]
            else:
                own.append(match)
        if not own:
            raise ValueError(f"{name} has no file that ends in {', '.join(_KINDS)}. Name other text files by a glob.")
        files += own
    files = [path.with_suffix(".idx") if path.suffix == ".bin" else path for path in files]
    return Found([*{path.resolve(): path for path in files}.values()], skipped)


def _match(name: str) -> list[Path]:
    # A real path goes first, since it may have brackets in it.
    for literal in (name, f"{name}.idx", f"{name}.bin"):
        if os.path.exists(literal):
            return [Path(literal)]
    return sorted(map(Path, glob.glob(name, recursive=True)))


def _visible_files(folder: Path) -> list[Path]:
    return sorted(
        path for name in glob.glob("**", root_dir=folder, recursive=True) if not (path := folder / name).is_dir()
    )


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
