"""How the hub and `datasets` lay out a data set: which files are only about the data, and which split each is of."""

import collections
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.data.files.kinds import compression_of, ending_of, kind_of

_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config|metadata|dataset-metadata|datapackage|croissant)\.json"
    r"|dataset_infos?\.ya?ml|metadata\.csv|cache-.*\.arrow"
)
_CARD = re.compile(
    r"(readme([-_.][a-z_-]{2,5})?|licen[cs]e|copying|notice|citation|changelog|contributing)(\.(md|txt|rst|cff))?", re.I
)
_HUB_CARD_KEY = re.compile(rb"^(license|configs|dataset_info|task_categories|size_categories|pretty_name):", re.M)
_FRONT_MATTER_BYTES = 2**16
# The words by which `datasets` knows a split in the name of a file or a folder.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
    # And some that people use besides.
    "trainset": "train",
    **dict.fromkeys(("testset", "holdout", "heldout"), "test"),
    **dict.fromkeys(("devset", "valset", "validset"), "validation"),
}
_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])")
_SHARD_WORDS = {"of", "part", "shard", "chunk", "split", "set", "data"}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_HOSTS_SHARE = re.compile(r"(.*)-host-(\d{5})-of-(?!00000)(\d{5})\.idx")


def without_metadata(files: Sequence[Path], skipped: Sequence[Path]) -> list[Path]:
    """The files that hold a data set's documents, with the shards of each saved folder in their saved order.

    `skipped` are the files of other kinds beside them, which may be the data that a lone README is about.
    """
    files = [path for path in files if not _METADATA.fullmatch(path.name)]
    others = [path for path in files if not _CARD.fullmatch(path.name)]
    is_prose = all(kind_of(path) == "text" for path in others)
    if is_prose and (any(ending_of(path) == ".md" for path in others) or not (others or skipped)):
        # Among Markdown pages a README is one more, unless it is the hub's card.
        return [path for path in files if not (_CARD.fullmatch(path.name) and _is_hub_card(path))]
    return _in_saved_order(others)


def share_name(name: str, host: int, hosts: int) -> str:
    """That of the pair which one of several hosts prepares."""
    return f"{name}-host-{host:05d}-of-{hosts:05d}"


def check_shards(files: Sequence[Path]) -> None:
    """Refuses a saved folder that lacks a shard, as after a copy that was cut short."""
    present = set(files)
    _check_hosts_shares(present)
    for folder in {path.parent for path in files if path.name == "state.json"}:
        for name in _saved_shards(folder) or ():
            if folder / name not in present:
                raise ValueError(
                    f"{folder / 'state.json'} lists {name!r:.80}, which is not in its folder. Copy it anew."
                )


def _check_hosts_shares(files: set[Path]) -> None:
    """The pairs of one `prepare` must all be there, and none of an earlier one with another number of hosts."""
    hosts_by_name: dict[Path, set[int]] = {}
    for path in files:
        share = _HOSTS_SHARE.fullmatch(path.name)
        if share:
            hosts_by_name.setdefault(path.with_name(f"{share[1]}.idx"), set()).add(int(share[3]))
    for whole, (hosts, *others) in hosts_by_name.items():
        if others or whole in files:
            raise ValueError(
                f"{whole.with_suffix('')} has been prepared by different numbers of hosts, so its documents would "
                "repeat. Delete the pairs of all but one of those."
            )
        for host in range(hosts):
            pair = whole.with_name(f"{share_name(whole.stem, host, hosts)}.idx")
            if pair not in files:
                raise ValueError(f"{pair} is missing. Let its host's prepare finish, or name the rest by a glob.")


class _SplitName(NamedTuple):
    """A path that has the word for a `split`, and its other words up to the end of that folder's or file's name."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]


def splits_of(files: Sequence[Path]) -> dict[str, Path]:
    """Each split that the paths name where they differ, with its first file.

    A word such as `test` names a split if another path has `train`, say, in its place. Among records it does beside any
    `train`, or as a whole name, and the rest is then taken for `train`. In `blood_test.txt` it is only part of a title.
    """
    files = [path for path in files if ending_of(path) != ".md"]  # A manual may have a training.md and a testing.md.
    if len(files) < 2:
        return {}
    paths = [Path(os.path.abspath(str(path))) for path in files]
    common = os.path.commonpath(paths)
    names = [_split_name(path, path.relative_to(common)) for path in paths]
    splits_by_context = collections.defaultdict(set)
    for name in filter(None, names):
        splits_by_context[name.before, name.after].add(name.split)

    splits = {}
    others = []
    for name, path in zip(names, files, strict=True):
        if name and _is_split(name, splits_by_context, is_prose=kind_of(path) == "text"):
            splits.setdefault(name.split, path)
        else:
            others.append(path)
    if splits and others:
        splits.setdefault("train", others[0])
    return splits


def _is_split(name: _SplitName, splits_by_context: Mapping[Any, set[str]], *, is_prose: bool) -> bool:
    if len(splits_by_context[name.before, name.after]) > 1:
        return True
    training = [context for context, splits in splits_by_context.items() if "train" in splits]
    if is_prose:  # As `valid.en.txt` is beside `train.txt`.
        return name.split != "train" and not name.before and ((), ()) in training
    return bool(training) or not (name.before or name.after)


def _words(name: str) -> list[str]:
    return [word for word in map(str.lower, _WORD.findall(name)) if word not in _SHARD_WORDS]


def _split_name(path: Path, relative: Path) -> _SplitName | None:
    if _is_in_dataset_dict(path):
        return _SplitName(path.parent.name, (), ())
    stem = Path(relative.stem).stem if compression_of(path) else relative.stem
    words = _words(f"{relative.parent}/{stem}")
    shard = _HUB_SHARD.match(path.name)
    for part in (*relative.parent.parts, stem):
        own = _words(part)
        for n, word in enumerate(own):
            if word in _SPLITS:
                is_bare = shard or len(own) == 1
                before = () if is_bare else tuple(words[: words.index(word)])
                return _SplitName(_SPLITS[word], before, () if is_bare else tuple(own[n + 1 :]))
    return _SplitName(shard[1], (), ()) if shard and path.parent.name == "data" else None


def _is_in_dataset_dict(path: Path) -> bool:
    return kind_of(path) == "arrow" and (path.parent.parent / "dataset_dict.json").exists()


def _is_hub_card(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        before, *sections = file.read(_FRONT_MATTER_BYTES).split(b"---", 2)
    return bool(sections and not before and _HUB_CARD_KEY.search(sections[0]))


def _in_saved_order(files: Sequence[Path]) -> list[Path]:
    """In a saved folder, the Arrow files that its state does not list are left over from other work."""
    shards = {folder: _saved_shards(folder) for folder in {path.parent for path in files if kind_of(path) == "arrow"}}
    present = set(files)
    ordered = []
    for path in files:
        names = shards[path.parent] if kind_of(path) == "arrow" else None
        if names is None:
            ordered.append(path)
        else:  # They all take the place of the first.
            ordered += [path.parent / name for name in names if path.parent / name in present]
            shards[path.parent] = []
    return ordered


def _saved_shards(folder: Path) -> list[str] | None:
    """The data files of a folder that `save_to_disk` wrote, or None for any other folder."""
    path = folder / "state.json"
    if not path.is_file():
        return None
    try:
        state = json.loads(path.read_bytes())
        if not isinstance(state, dict) or "_data_files" not in state:
            return None
        names = [os.fspath(entry["filename"]) for entry in state["_data_files"]]
    except (ValueError, RecursionError, TypeError, KeyError):
        raise ValueError(
            f"{path} is damaged: it does not list the data set's files. Save the data set again."
        ) from None
    if state.get("_indices_data_files"):
        raise ValueError(f"{path} selects rows by an index, which is not read. Load it in datasets, and save it again.")
    return names
