"""A run's `data` and `eval.data` settings, turned into its tokenizer and its samples."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import grain
import numpy as np

from jaxmuon.data import (
    ByteTokenizer,
    Corpus,
    Cursor,
    OwnRows,
    Packed,
    Rows,
    Source,
    read_ahead,
    shuffle_seed,
    shuffled_batches,
    unstack,
)
from jaxmuon.data.sampling.holding_out import History
from jaxmuon.data.text.large_files import large_files_of
from jaxmuon.io.paths import is_in_bucket
from jaxmuon.training import migrate
from jaxmuon.training.config.settings import MAX_STEPS
from jaxmuon.training.config.specs import DataSpec
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.inputs.lineage import position_at_end, position_at_start
from jaxmuon.training.inputs.position import DataPosition, inherited_position
from jaxmuon.training.inputs.sampling import Sampler, Samples, describe_source, new_sampler
from jaxmuon.training.inputs.scored import Trained, listed, unseen_validation, without
from jaxmuon.training.inputs.sources import (
    TokenizedSource,
    as_list,
    check_apart,
    find_source,
    find_sources,
    open_source,
    reader_for_scoring,
)
from jaxmuon.training.inputs.tokens import check_suits_parent, check_tokens, choose_tokenizer, stored_tokenizer
from jaxmuon.training.migrate import Record
from jaxmuon.training.run_folder import NEW_FOLDER, RunFolder

_READS_AT_ONCE = 32  # From a bucket, which answers slowly, but to many at once.


class Dataset:
    """Making one tokenises any text that the run's cache does not have yet, and checks the tokens.

    Attributes:
        tokenizer: None if the tokens came ready-made, and nothing says from which.
        training: The samples of each source of `data.path` that are trained on.
        held_out: Those that are scored instead.
        validation: The sources of `eval.data`, by name, without any document that is trained on.
        position: How far earlier runs had read the sources before this one's first step.
        large_files: Those that it or they know only as a whole.
        warnings: What a user should know of all this.
    """

    def __init__(self, spec: DataSpec, folder: RunFolder, earlier: DataState | None = None) -> None:
        self._spec = spec
        self._folder = folder
        self._earlier = earlier
        self._resumed = earlier if earlier and earlier.is_own else None
        self._parent = earlier if earlier and not earlier.is_own else None
        self.warnings: list[str] = []
        self._open_sources()
        self._split = migrate.SPLIT_BY_DOCUMENT
        if self._resumed:
            self._check_is_same_data(self._resumed)
            self._split = self._resumed.records[0].get("split", migrate.SPLIT_BY_POSITION)
        self._sampler = self._choose_sampler()
        self._split_sources()
        self._leave_out_what_is_trained()
        self._add_warnings()

    def batches(self, rows: Callable[[int], OwnRows], skipped: int = 0) -> grain.MapDataset[Rows]:
        """`rows` are this process's, of a batch of some size."""
        spec = self._spec
        position = self.position
        files = (path for source in self._opened for path, kind in source.found.files.files.items() if kind == "tokens")
        threads = _READS_AT_ONCE if any(map(is_in_bucket, files)) else 1
        return shuffled_batches(
            self.training, spec.batch_sizes, spec.seed, rows, position.cursors, position.mixed, skipped, threads
        )

    def samples_in(self, steps: range, skipped: int = 0) -> Iterator[Packed]:
        """Of chats or pairs, at least those that these steps train on, in any process."""
        sizes = self._spec.batch_sizes
        if sizes.samples(steps.stop) - sizes.samples(steps.start) >= sum(map(len, self.training)):
            return self.all_samples()
        batches: Any = read_ahead(self.batches(lambda _: slice(None), skipped), steps.start, steps.stop)
        return itertools.chain.from_iterable(map(unstack, batches))

    def all_samples(self) -> Iterator[Packed]:
        return (source.read_packed(index) for source in self.training for index in range(len(source)))

    def steps_for(self, epochs: float) -> int:
        """An epoch is as many samples as all sources hold together."""
        samples = min(epochs * sum(map(len, self.training)), 1e18)
        steps = self._spec.batch_sizes.steps_for(samples)
        if steps > MAX_STEPS:
            raise ValueError(f"epochs is {epochs:g}, which takes more than {MAX_STEPS:,} steps, the limit.")
        return max(steps, 1)

    @property
    def held_out_by_name(self) -> dict[str, Source]:
        return {source.found.name: samples for source, samples in zip(self._opened, self.held_out, strict=True)}

    @property
    def entropy(self) -> float:
        """The loss, in nats, of a model that knows only how often each token occurs."""
        frequencies = np.zeros(self._spec.tokens.vocab_size)
        for source, share in zip(self._opened, self._shares, strict=True):
            counts = source.tokens.token_counts(len(frequencies))
            frequencies += share * counts / max(counts.sum(), 1)
        seen = frequencies[frequencies > 0]
        return float(-np.sum(seen * np.log(seen)))

    def descriptions(self, steps: int) -> list[str]:
        """A line for each source, in a run of so many steps."""
        lines = []
        for n, source in enumerate(self._opened):
            epochs = self._shares[n] * self._spec.batch_sizes.samples(steps) / len(self.training[n])
            lines.append(
                describe_source(source, [self.training[n], self.held_out[n]], epochs) + self._describe_position(n)
            )
        for name, samples in self.validation.items():
            lines.append(f"{name}, to score: {describe_source(self._named[name], [samples])}")
        return lines

    def summary(self) -> dict[str, str]:
        """What tells this data from any other, in words for an error."""
        summary = {
            f"Source {n} of data.path": f"{source.size}, hash {source.tokens.digest[:16]}, share {share}"
            for n, (source, share) in enumerate(zip(self._opened, self._shares, strict=True), 1)
        }
        return summary | {x.found.key: f"{x.size}, hash {x.tokens.digest[:16]}" for x in self._named.values()}

    def after(self, steps: int, skipped: int = 0) -> list[Record]:
        """Each source's identity, and how far so many steps have read it."""
        drawn = self._spec.batch_sizes.samples(steps) + skipped
        read = self.position.after([source.weight for source in self.training], drawn)
        common = {"split": self._split, "tokenizer": list(self._tokenizer_id)}
        return [
            {"sha256": source.tokens.digest, "share": self._shares[n], **source.rules, **common, "read": read[n]}
            for n, source in enumerate(self._opened)
        ]

    def drop_unused_tokens(self) -> None:
        used = {stem for source in [*self._opened, *self._named.values()] for stem in source.tokens.stems}
        for path in self._folder.tokens.glob("[0-9a-f]" * 32 + ".*"):
            if path.stem not in used:
                path.unlink()
        for path in self._folder.tokens.glob(".partial-*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _open_sources(self) -> None:
        spec = self._spec
        earlier = self._earlier
        is_resumed = bool(self._resumed)
        found = find_sources(spec.data, earlier, is_resumed=is_resumed)
        if not is_resumed:
            check_apart(found)
        reader = reader_for_scoring(found)
        named = {
            name: find_source(f"eval.data.{name}", as_list(paths), spec.data, reader, is_resumed=is_resumed)
            for name, paths in spec.eval_data.items()
        }
        self.tokenizer = choose_tokenizer(spec, found, stored_tokenizer(spec, earlier))
        if self._parent and self.tokenizer:
            check_suits_parent(self.tokenizer, spec, self._parent)

        options = self.tokenizer, spec.data, self._folder.tokens, earlier
        self._opened = [open_source(source, *options, is_trained=True) for source in found]
        self._named = {name: open_source(source, *options) for name, source in named.items()}
        self._shares = [source.weight / sum(other.weight for other in found) for source in found]
        all_sources = [*self._opened, *self._named.values()]
        self._tokenizer_id = check_tokens(all_sources, self.tokenizer, spec.tokens.vocab_size, earlier)
        if self.tokenizer and max(source.tokens.largest_token for source in self._opened) >= self.tokenizer.size:
            if not isinstance(self.tokenizer, ByteTokenizer):
                raise ValueError(
                    f"data.path has tokens beyond the tokenizer's {self.tokenizer.size}. Did another make it?"
                )
            self.tokenizer = None

    def _changed_sources(self, resumed: DataState) -> list[TokenizedSource]:
        stored = zip(resumed.records, self._opened, strict=True)
        return [source for record, source in stored if migrate.digest_as_in(record, source.tokens) != record["sha256"]]

    def _check_is_same_data(self, resumed: DataState) -> None:
        is_same_mix = self._shares == [record["share"] for record in resumed.records]
        changed = self._changed_sources(resumed) if is_same_mix else []
        if changed and not migrate.names_documents(resumed.records[0]):
            # Its cache has no hashes, so damage there looks like other data.
            for stem in {stem for source in changed for stem in source.tokens.stems}:
                (self._folder.tokens / f"{stem}.bin").unlink(missing_ok=True)
            self._open_sources()
            changed = self._changed_sources(resumed)
        if changed or not is_same_mix:
            before = resumed.spec.data
            raise ValueError(
                f"data.path and data.tokenizer give other data than the checkpoint in {self._folder.path} was trained "
                f"on. Use {before.path} as it was, with data.tokenizer={before.tokenizer or 'null'}, {NEW_FOLDER}"
            )

    def _choose_sampler(self) -> Sampler:
        data = self._spec.data
        model = self._spec.tokens
        if self._split == migrate.SPLIT_BY_POSITION:
            sampler = Sampler(data, keeps_first_turns=False)
        elif self._resumed:
            sampler = Sampler(data, self._resumed.records[0]["read"][-1]["packing"])
        else:
            sampler = new_sampler(self._spec)
        if model.keeps_documents_apart or not data.has_documents:
            return sampler
        name = model.model_type
        advice = (
            "If its attention and positions follow batch.documents, give its family `keeps_documents_apart = True`."
        )
        if data.is_chat and sampler.packing == "one_a_row":
            self.warnings.append(f"Each chat has a row of its own, as {name} may mix them. {advice}")
            return sampler
        if data.is_chat:
            raise ValueError(
                f"{self._folder.path} has several chats in a row, but {name} does not say that it keeps them apart. "
                f"{advice} If not, branch from it with init_from, which gives each chat a row of its own."
            )
        raise ValueError(
            f"data.mask_documents is true, but {name} does not say that it can. {advice} If not, set it to false."
        )

    def _split_sources(self) -> None:
        parent = self._parent
        resumed = self._resumed
        earlier = None
        if parent:
            earlier = position_at_end(parent, self._opened, self._folder.tokens)
        elif resumed and resumed.began:
            earlier = position_at_start(resumed, self._opened)
        if resumed and self._split == migrate.SPLIT_BY_POSITION:
            samples = self._samples_by_position(resumed)
        else:
            samples = self._sampler.split(self._opened, earlier.history if earlier else History())
        self.training: list[Source] = [own.training for own in samples]
        self.held_out: list[Source] = [own.held_out for own in samples]
        share = self._spec.data.held_out
        fresh = [
            Cursor(own.training.split, shuffle_seed(self._spec.seed, n), 0, own.held_out.split.catalog, share)
            for n, own in enumerate(samples)
        ]
        if parent and earlier:
            self.position = self._branching_from(parent, earlier, fresh)
        else:
            self.position = earlier or DataPosition([[cursor] for cursor in fresh])

    def _samples_by_position(self, resumed: DataState) -> list[Samples]:
        data = self._spec.data
        tokens = [source.tokens for source in self._opened]
        parts = migrate.split_by_position(tokens, data.seq_len, data.held_out, resumed.began)
        return [
            Samples(self._sampler.training(source, own.trained), self._sampler.held_out(source, own.starts, own.stops))
            for source, own in zip(self._opened, parts, strict=True)
        ]

    def _branching_from(self, parent: DataState, earlier: DataPosition, fresh: list[Cursor]) -> DataPosition:
        records = parent.records
        is_scoring = self._spec.data.held_out or self._spec.eval_data
        if earlier.unknown and is_scoring and not self._spec.data.assume_unseen:
            raise ValueError(
                "init_from's run, or one before it, kept no list of its documents, and not all its data is where it "
                "was. So what is scored here may have been trained on. Put that data back, or if it has none of "
                "these documents, set data.assume_unseen=true."
            )
        is_same_mix = self._shares == [record["share"] for record in records] and len(earlier.cursors) == len(records)
        is_same_seed = self._spec.seed == parent.spec.seed
        return inherited_position(earlier, fresh, is_same_seed=is_same_seed, is_same_mix=is_same_mix)

    def _leave_out_what_is_trained(self) -> None:
        corpora = [source.tokens for source in self._opened if isinstance(source.tokens, Corpus)]
        self.large_files = (self._earlier.large_files() if self._earlier else {}) | large_files_of(corpora)
        catalogs = [*self.position.history.trained, *(source.split.catalog for source in self.training)]
        trained = Trained(catalogs, self.large_files, self._folder.tokens, self._spec.data.assume_unseen)
        held_out = listed(self.held_out, catalogs)
        scored = [*(x.split.catalog for x in held_out), *(x.tokens.catalog for x in self._named.values())]
        copies = trained.in_large_files(scored)
        self.held_out = [without(source, copies) for source in held_out]
        self.validation, warnings = unseen_validation(
            self._named, self._sampler, [*catalogs, copies], is_resumed=bool(self._resumed)
        )
        self.warnings += warnings

    def _describe_position(self, number: int) -> str:
        if not (self._parent or (self._resumed and self._resumed.began)):
            return ""
        epochs = self.position.epochs(number)
        return f"; goes on after {epochs:.2g} epochs" if epochs else "; new, so it is read from its start"

    def _add_warnings(self) -> None:
        self.warnings += filter(None, map(self._sampler.describe_too_long, [*self._opened, *self._named.values()]))
        for source, held_out in zip(self._opened, self.held_out, strict=True):
            if self._spec.data.held_out and not len(held_out):
                self.warnings.append(f"Nothing of {source.found.name} is held out, as too little is not trained on.")
        size = self._spec.batch_sizes.full
        samples = sum(map(len, self.training))
        if size > samples:
            self.warnings.append(f"batch.size is {size}, but there are only {samples} samples, so steps repeat some.")
