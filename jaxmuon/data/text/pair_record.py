"""What is kept beside a Megatron pair, in `PREFIX.jaxmuon`: its documents' hashes, and the tokenizer that made it."""

import contextlib
import functools
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmuon.data.files.stamps import stamp_of
from jaxmuon.data.sampling.catalog import Catalog, Hashes
from jaxmuon.data.tokenizers.tokenizer import TokenizerId
from jaxmuon.io.paths import is_in_bucket
from jaxmuon.io.writing import write_atomic

DAMAGED_ARCHIVE = zipfile.BadZipFile, ValueError, KeyError, EOFError, NotImplementedError
"""What `np.load` raises. A zip file has a checksum for each array."""


class PairRecord(NamedTuple):
    """It holds nothing for each document, so that thousands take no room.

    Attributes:
        read_catalog: Gives the documents.
        digest: Their catalog's.
        documents: Their number.
        tokens: That of all their tokens.
        largest_token: The highest that occurs.
        tokenizer: What made the tokens, if that is known.
        stamps: Those that the pair's files had when they were hashed.
    """

    read_catalog: Callable[[], Catalog]
    digest: str
    documents: int
    tokens: int
    largest_token: int
    tokenizer: TokenizerId
    stamps: list[int]

    @classmethod
    def of(cls, catalog: Catalog, largest_token: int, tokenizer: TokenizerId, stamps: list[int]) -> Self:
        return cls(lambda: catalog, catalog.digest, len(catalog), catalog.tokens, largest_token, tokenizer, stamps)

    def write(self, path: Path) -> None:
        catalog = self.read_catalog()
        head = {name: getattr(self, name) for name in self._fields[1:]}
        with write_atomic(path) as file:
            np.savez(file, hashes=catalog.hashes, lengths=catalog.lengths, head=json.dumps(head))


def read_record(path: Path) -> PairRecord | None:
    if not path.is_file():
        return None
    with _opened(path) as stored:
        head = json.loads(stored["head"].item())
        head["tokenizer"] = TokenizerId(*head["tokenizer"])
        return PairRecord(functools.partial(_read_catalog, path, head["digest"]), **head)


def read_hashes(path: Path) -> Hashes:
    """Half of the catalog."""
    with _opened(path) as stored:
        return stored["hashes"]


def _read_catalog(path: Path, digest: str) -> Catalog:
    with _opened(path) as stored:
        if json.loads(stored["head"].item())["digest"] != digest:
            raise OSError(f"{path} has changed since it was opened.")
        return Catalog(stored["hashes"], stored["lengths"])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    options: Any = {"block_size": 2**16} if is_in_bucket(path) else {}  # Or its head would cost tens of megabytes.
    try:
        with path.open("rb", **options) as file, np.load(file) as stored:
            yield stored
    except DAMAGED_ARCHIVE:
        raise ValueError(f"{path} is damaged. Copy it anew, or delete it to use the pair without it.") from None


def pair_stamps(index: Path) -> list[int]:
    return [*stamp_of(index), *stamp_of(index.with_suffix(".bin"))]
