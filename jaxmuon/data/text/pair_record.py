"""What is kept beside a Megatron pair, in `PREFIX.jaxmuon`: its documents' hashes, and the tokenizer that made it."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data.files.stamps import stamp_of
from jaxmuon.data.sampling.catalog import Catalog
from jaxmuon.data.tokenizers.tokenizer import TokenizerId
from jaxmuon.io.writing import write_atomic

DAMAGED_ARCHIVE = zipfile.BadZipFile, ValueError, KeyError, EOFError, NotImplementedError
"""What `np.load` raises. A zip file has a checksum for each array."""


class PairRecord(NamedTuple):
    """`stamps` are those that the pair's files had when they were hashed."""

    catalog: Catalog
    largest_token: int
    tokenizer: TokenizerId
    stamps: list[int]

    def write(self, path: Path) -> None:
        with write_atomic(path) as file:
            np.savez(
                file,
                hashes=self.catalog.hashes,
                lengths=self.catalog.lengths,
                largest_token=self.largest_token,
                tokenizer=list(self.tokenizer),
                stamps=np.array(self.stamps, np.int64),
            )


def read_record(path: Path) -> PairRecord | None:
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file, np.load(file) as stored:
            catalog = Catalog(stored["hashes"], stored["lengths"])
            tokenizer = TokenizerId(*stored["tokenizer"].tolist())
            return PairRecord(catalog, int(stored["largest_token"]), tokenizer, stored["stamps"].tolist())
    except DAMAGED_ARCHIVE:
        raise ValueError(f"{path} is damaged. Copy it anew, or delete it to use the pair without it.") from None


def pair_stamps(index: Path) -> list[int]:
    return [*stamp_of(index), *stamp_of(index.with_suffix(".bin"))]
