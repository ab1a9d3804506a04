"""Finds the files that paths, folders and globs name."""

import collections
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmuon.data.files.documents import table_has_text
from jaxmuon.data.files.kinds import KINDS, RECORD_SUFFIX, FileKind, check_format, ending_of, kind_of, unpacked_name
from jaxmuon.data.files.layouts import check_shards, splits_of, without_metadata
from jaxmuon.data.files.walking import files_inside, match_glob
from jaxmuon.io.paths import as_path, is_file, is_folder, is_in_bucket, is_url, real_name

DEFAULT_TEXT_KEY = "text"
_ALL_SPLITS = "**/"


class FoundFiles(NamedTuple):
    """The result of `find_files`.

    Attributes:
        files: The files to read, in order, with the kind of each. A Megatron pair is listed once, as its `.idx`.
        skipped: The files of other kinds that were in the folders.
        metadata: The cards and other files about a data set that were in the folders or matched the globs.
    """

    files: dict[Path, FileKind]
    skipped: list[Path]
    metadata: list[Path]

    def describe(self) -> str:
        kinds = collections.Counter(self.files.values())
        description = ", ".join(f"{count:,} read as {kind}" for kind, count in kinds.items())
        splits = splits_of(list(self.files))
        if len(splits) > 1:
            description += f", mixing the splits {_some(list(splits))}"
        if self.metadata:
            description += f"; left out {len(self.metadata)} as metadata, such as {self.metadata[0]}"
        if self.skipped:
            description += f"; skipped {len(self.skipped)} of other kinds, such as {self.skipped[0]}"
        return description


def find_files(names: Sequence[str], text_key: str | None = None, *, is_resumed: bool = False) -> FoundFiles:
    """Lists each file once: in the order of `names`, and by path within a folder or a glob.

    With a `text_key`, which plain text has no use for, such a file is refused. So is a folder or a glob whose meaning
    is unclear, unless the run `is_resumed`, and has begun with it.
    """
    found = [_expand(name) for name in names]
    if not is_resumed:
        for name, own in zip(names, found, strict=True):
            _check_splits(name, own)
            _check_skipped(name, own, text_key or DEFAULT_TEXT_KEY)
    paths = each_once([path for part in found for path in part.files])
    files: dict[Path, FileKind] = {path: kind_of(path) for path in paths}
    for path, kind in files.items():
        check_format(path)
        if kind == "text" and text_key is not None:
            raise ValueError(
                f"{path} would be read as plain text, which has no {text_key!r}. "
                "End its name in .jsonl, .csv or .tsv if it is such a file. If not, leave out the file or the text key."
            )
    skipped = [path for part in found for path in part.skipped]
    metadata = [path for part in found for path in part.metadata if path not in files]
    return FoundFiles(files, skipped, metadata)


def each_once(paths: Sequence[Path]) -> list[Path]:
    """Leaves out the other names of a file, and the `.bin` and the record of a pair."""
    paths = [path.with_suffix(".idx") if path.suffix in (".bin", RECORD_SUFFIX) else path for path in paths]
    return list({real_name(path): path for path in paths}.values())


def literal_path(name: str) -> Path | None:
    """The file, folder or pair of that very name. It goes before a glob's matches, since it may have brackets in it."""
    paths = (as_path(f"{name}{ending}") for ending in ("", ".idx", ".bin"))
    return next((path for path in paths if (path.exists() if is_url(name) else os.path.exists(path))), None)


def _expand(name: str) -> FoundFiles:
    """The files of one path, folder or glob."""
    literal = literal_path(os.path.expanduser(name))
    if literal and not literal.is_dir():  # A file that is named is read, even a README or a pipe.
        return FoundFiles({literal: kind_of(literal)}, [], [])
    matches = [literal] if literal else match_glob(os.path.expanduser(name))
    if not matches:
        raise ValueError(f"{name} does not exist{', and matches no file' if glob.has_magic(name) else ''}.")
    candidates, skipped = _open_folders(matches)
    files: dict[Path, FileKind] = {path: kind_of(path) for path in without_metadata(candidates, skipped)}
    if literal and "text" in files.values() and set(files.values()) <= {"text", "csv", "tsv"}:
        # In a folder of texts, a table is most likely their catalogue.
        skipped += [path for path, kind in files.items() if kind != "text"]
        candidates = [path for path in candidates if files.get(path, "text") == "text"]
        files = {path: kind for path, kind in files.items() if kind == "text"}
    if not files and candidates:
        raise ValueError(
            f"{name} has metadata, such as {candidates[0]}, but no data that ends in {', '.join(KINDS)}. "
            "Unpack the data, or name its files."
        )
    if not files:
        raise ValueError(f"{name} has no file that ends in {', '.join(KINDS)}. Name other text files by a glob.")
    for path in files:
        if not (is_in_bucket(path) or is_file(path)):  # Opening a pipe would wait for ever.
            raise ValueError(f"{path} is a broken link, a pipe or a device. Remove it, or name the files by a glob.")
    return FoundFiles(files, skipped, [path for path in candidates if path not in files])


def _check_splits(name: str, found: FoundFiles) -> None:
    splits = splits_of(list(found.files))
    if len(splits) > 1 and not name.endswith(_ALL_SPLITS):
        folder = next(x for x in next(iter(found.files)).parents if all(x in path.parents for path in found.files))
        raise ValueError(
            f"{name} has the splits {_some(list(splits))}, which would be mixed. Name the file, the folder or a glob "
            f"of one, such as that of {splits.get('train') or next(iter(splits.values()))}. "
            f"To mix them, list them, or name '{folder}/{_ALL_SPLITS}'."
        )


def _check_skipped(name: str, found: FoundFiles, text_key: str) -> None:
    for path in found.skipped:
        unpacked = unpacked_name(path)
        if unpacked and unpacked not in found.files:
            raise ValueError(f"{name} has {path}, which is packed in a way that is not read. Unpack it, or move it.")
        if kind_of(path) in ("csv", "tsv") and table_has_text(path, kind_of(path), text_key):
            raise ValueError(
                f"{name} has plain text, and the table {path} with a column {text_key!r}, perhaps of the same. "
                f"Name those that are meant by a glob, such as '{path.parent / '*'}{path.suffix}'."
            )


def _open_folders(matches: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Replaces each folder by its files of known kinds. Also returns those that this leaves out."""
    files = []
    skipped = []
    for match in matches:
        is_listed_file = is_in_bucket(match) and ending_of(match) in (*KINDS, RECORD_SUFFIX)  # Asking takes long.
        if not is_listed_file and is_folder(match):
            inside = files_inside(match)
            check_shards(inside)
            files += [path for path in inside if ending_of(path) in KINDS]
            skipped += [path for path in inside if ending_of(path) not in (*KINDS, RECORD_SUFFIX)]
        elif match.suffix != RECORD_SUFFIX:
            files.append(match)
    return list(dict.fromkeys(files)), list(dict.fromkeys(skipped))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
