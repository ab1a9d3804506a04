"""Takes out of what a run scores the documents that it, or a run before it, trains on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data import Catalog, Source, TextSource
from jaxmuon.data.sampling.holding_out import longest_trained
from jaxmuon.data.text.large_files import LargeFiles, LostFileError, trained_among
from jaxmuon.io.paths import as_path
from jaxmuon.training.inputs.sampling import Sampler, has_targets
from jaxmuon.training.inputs.sources import TokenizedSource

_MOST_LOOKED_UP = 2**19  # Of the held-out documents of all sources that are known by file.


class Trained(NamedTuple):
    """What has been or will be trained on. With `assume_unseen`, a lost large file is taken to have no copies."""

    catalogs: Sequence[Catalog]
    large_files: LargeFiles
    cache: Path
    assume_unseen: bool = False

    def in_large_files(self, scored: Sequence[Catalog]) -> Catalog:
        """Those of the `scored` documents that are in any, as if trained on whole."""
        hashes = Catalog.joined(scored).hashes
        try:
            found = trained_among(hashes, self.catalogs, self.large_files, self.cache)
        except LostFileError as lost:
            if not self.assume_unseen:
                raise ValueError(
                    f"{lost} is gone or changed, and lists documents that an earlier run trained on. Put it back, or "
                    "if none of them is scored here, set data.assume_unseen=true."
                ) from None
            present = {
                file: path for file, path in self.large_files.items() if as_path(path).exists() and path != str(lost)
            }
            return self._replace(large_files=present).in_large_files(scored)
        return Catalog(found, np.full(len(found), np.iinfo(np.int32).max))


def listed(held_out: Sequence[Source], trained: Sequence[Catalog]) -> list[Source]:
    """Of a source that is known by file, a sample of its held-out documents, without those in the `trained` lists."""
    by_file = [source for source in held_out if isinstance(source, TextSource) and source.tokens.is_by_file]

    def sample(source: Source) -> Source:
        if not (isinstance(source, TextSource) and source in by_file):
            return source
        tokens = source.tokens.by_document(_MOST_LOOKED_UP // len(by_file))
        hashes = tokens.catalog.hashes
        return source.with_tokens(tokens.without(hashes[longest_trained(trained, hashes) > 0]))

    return list(map(sample, held_out))


def without(source: Source, copies: Catalog) -> Source:
    if not (isinstance(source, TextSource) and len(copies)):
        return source
    return source.with_tokens(source.tokens.without(copies.hashes))


def unseen_validation(
    named: Mapping[str, TokenizedSource], sampler: Sampler, trained: Sequence[Catalog], *, is_resumed: bool
) -> tuple[dict[str, Source], list[str]]:
    """The samples of each source of `eval.data`, and a warning for each that has lost documents."""
    validation = {}
    warnings = []
    for name, source in named.items():
        samples, seen_tokens = sampler.scored(source, trained)
        seen = seen_tokens / (seen_tokens + samples.split.catalog.tokens)
        problem = (
            f"{source.found.key}: {seen:.1%} of {source.found.name} is in documents that this run or an earlier "
            "one trains on."
        )
        if seen > 0.5 and not is_resumed:
            raise ValueError(f"{problem} Leave those out of data.path, or name others to score.")
        if seen:
            warnings.append(f"{problem} Those are not scored.")
        if has_targets(samples):
            validation[name] = samples
    return validation, warnings
