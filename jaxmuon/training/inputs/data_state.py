"""What a checkpoint says of its run's data."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmuon.training.config.specs import DataSpec
from jaxmuon.training.migrate import Record, names_documents
from jaxmuon.training.run_folder import RunFolder


class DataState(NamedTuple):
    """`began`, `set_aside` and `mixed` are empty unless the stored run is a branch.

    Attributes:
        folder: The stored run's, which has its tokenizer and its lists of documents.
        spec: Its settings.
        step: The checkpoint's.
        records: Each source, and how far it had been read by then.
        is_own: Whether the run that opens it is that very run, and not a branch of it.
        began: The same records from before its first step.
        set_aside: Those of the sources that only earlier runs read.
        mixed: The samples that earlier runs had drawn from its very mix.
        skipped: Those that it has passed over after loss spikes.
    """

    folder: RunFolder
    spec: DataSpec
    step: int
    records: Sequence[Record]
    is_own: bool
    began: Sequence[Record] = ()
    set_aside: Sequence[Record] = ()
    mixed: int = 0
    skipped: int = 0

    def large_files(self) -> dict[int, str]:
        """Those that only the stored run's folder can tell of. A run that is no branch knows its own."""
        records = self.began if self.is_own else self.records
        return self.folder.large_files() if any(map(names_documents, records)) else {}

    @property
    def drawn(self) -> int:
        """The samples that the run itself has trained on or skipped."""
        return self.spec.batch_sizes.samples(self.step) + self.skipped
