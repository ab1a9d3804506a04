"""How a file is read, going by its name."""

from pathlib import Path
from typing import Literal

FileKind = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
Compression = Literal["gzip", "zstd"]

RECORD_SUFFIX = ".jaxmuon"
"""Of the file that is kept beside a Megatron pair."""

KINDS: dict[str, FileKind] = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".idx": "tokens",
}
_COMPRESSIONS: dict[str, Compression] = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# Their bytes would mostly fail as UTF-8, but with advice that does not help, and a small PDF may not fail at all.
_PACKED = {".xz", ".lzma", ".bz2", ".lz4", ".br", ".snappy", ".zip", ".7z", ".rar", ".tar", ".tgz", *_COMPRESSIONS}
_NOT_TEXT = {".pdf", ".rtf", ".doc", ".docx", ".odt", ".epub", ".xls", ".xlsx", ".ods", ".npy", ".npz", ".pkl", ".pt"}


def ending_of(path: Path) -> str:
    """The ending before any compression's, in lower case."""
    return (Path(path.stem) if compression_of(path) else path).suffix.lower()


def compression_of(path: Path) -> Compression | None:
    return _COMPRESSIONS.get(path.suffix.lower())


def kind_of(path: Path) -> FileKind:
    """An unknown ending means text."""
    return KINDS.get(ending_of(path), "text")


def unpacked_name(path: Path) -> Path | None:
    """What a file of data would be called once unpacked, if it is packed in a way that is not read."""
    is_packed = path.suffix.lower() in _PACKED and not compression_of(path)
    return path.with_suffix("") if is_packed and Path(path.stem).suffix.lower() in KINDS else None


def check_format(path: Path) -> None:
    """Refuses a file whose name says that no reader here is for it."""
    ending = ending_of(path)
    if ending in _PACKED or (compression_of(path) and kind_of(path) in ("tokens", "arrow")):
        raise ValueError(f"{path} is compressed or archived in a way that is not read. Unpack it.")
    if ending in _NOT_TEXT:
        raise ValueError(f"{path} is not plain text, and {ending} is not read. Save it as text, JSON Lines or CSV.")
