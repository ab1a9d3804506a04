"""A run's `data` and `eval.data` settings, turned into its tokenizer and its samples."""

import math
import os
import shutil
from pathlib import Path

import grain
import numpy as np

from jaxmuon.data import BYTES, ByteTokenizer, OwnRows, Reading, Rows, Source, shuffle_seed, shuffled_batches
from jaxmuon.data.sampling.holding_out import History
from jaxmuon.training import migrate
from jaxmuon.training.checkpoint.manifest import NEW_FOLDER, Manifest
from jaxmuon.training.config.settings import MAX_STEPS, Config
from jaxmuon.training.inputs.lineage import place_at_end, place_at_start
from jaxmuon.training.inputs.position import Place, Record, inherited_place
from jaxmuon.training.inputs.sampling import Sampler, describe_source, has_targets
from jaxmuon.training.inputs.sources import (
    Found,
    Opened,
    as_list,
    check_apart,
    check_tokens,
    choose_tokenizer,
    find_source,
    find_sources,
    open_source,
)
from jaxmuon.training.parent import Parent
from jaxmuon.training.run_folder import RunFolder


class Dataset:
    """Making one tokenises any text that the run's cache does not have yet, and checks the tokens.

    Attributes:
        tokenizer: None if the tokens came ready-made, and nothing says from which.
        training: The samples of each source of `data.path` that are trained on.
        held_out: Those that are scored instead.
        validation: The sources of `eval.data`, by name, without any document that is trained on.
        place: How far earlier runs had read the sources before this one's first step.
        steps: The run's length, whichever budget gives it.
        warnings: What a user should know of all this.
    """

    def __init__(
        self, config: Config, folder: RunFolder, resumed: Manifest | None = None, parent: Parent | None = None
    ) -> None:
        self._config = config
        self._folder = folder
        self._resumed = resumed
        self._parent = parent
        self.warnings: list[str] = []
        self._open_sources()
        if resumed:
            self._check_is_same_data(resumed)
        self._split = migrate.SPLIT_BY_DOCUMENT
        if resumed:
            self._split = resumed.data[0].get("split", migrate.SPLIT_BY_POSITION)
        self._sampler = self._choose_sampler()
        self._split_sources()
        self.validation = self._unseen_validation()
        self.steps = config.total_steps or self._steps_for(config.epochs or 0)
        self._add_warnings()

    def batches(self, rows: OwnRows) -> grain.MapDataset[Rows]:
        config, place = self._config, self.place
        return shuffled_batches(self.training, config.batch.size, config.seed, rows, place.readings, place.mixed)

    @property
    def entropy(self) -> float:
        """The loss, in nats, of a model that knows only how often each token occurs."""
        frequencies = np.zeros(self._config.model.vocab_size)
        for source, share in zip(self._opened, self._shares, strict=True):
            counts = source.tokens.token_counts(len(frequencies))
            frequencies += share * counts / max(counts.sum(), 1)
        seen = frequencies[frequencies > 0]
        return float(-np.sum(seen * np.log(seen)))

    @property
    def descriptions(self) -> list[str]:
        """A line for each source."""
        lines = []
        for n, source in enumerate(self._opened):
            epochs = self._shares[n] * self.steps * self._config.batch.size / len(self.training[n])
            lines.append(
                describe_source(source, [self.training[n], self.held_out[n]], epochs) + self._describe_place(n)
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

    def after(self, steps: int) -> list[Record]:
        """Each source's identity, and how far so many steps have read it."""
        read = self.place.after([source.weight for source in self.training], steps * self._config.batch.size)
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
        config, parent, is_resumed = self._config, self._parent, bool(self._resumed)
        earlier = parent.saved.manifest if parent else self._resumed
        found = find_sources(config.data, earlier, is_resumed=is_resumed)
        if not is_resumed:
            check_apart(found)
        reader = migrate.reader_for_scoring(found)
        named = {
            name: find_source(f"eval.data.{name}", as_list(paths), config.data, reader, is_resumed=is_resumed)
            for name, paths in config.eval.data.items()
        }
        stored = _stored_tokenizer(config, parent.folder if parent else self._folder, earlier)
        self.tokenizer = choose_tokenizer(config, found, stored)
        if parent and self.tokenizer:
            parent.check_tokenizer(self.tokenizer, config)

        def open_one(source: Found) -> Opened:
            return open_source(source, self.tokenizer, config, self._folder.tokens, earlier)

        self._opened = list(map(open_one, found))
        self._named = {name: open_one(source) for name, source in named.items()}
        self._shares = [source.weight / sum(other.weight for other in found) for source in found]
        all_sources = [*self._opened, *self._named.values()]
        self._tokenizer_id = check_tokens(all_sources, self.tokenizer, config.model.vocab_size, earlier)
        if self.tokenizer and max(source.tokens.largest_token for source in self._opened) >= self.tokenizer.size:
            if not isinstance(self.tokenizer, ByteTokenizer):
                raise ValueError(
                    f"data.path has tokens beyond the tokenizer's {self.tokenizer.size}. Did another make it?"
                )
            self.tokenizer = None

    def _check_is_same_data(self, resumed: Manifest) -> None:
        stored = [(record["sha256"], record["share"]) for record in resumed.data]
        digests = map(migrate.digest_as_in, resumed.data, self._opened)
        if len(stored) != len(self._opened) or stored != list(zip(digests, self._shares, strict=True)):
            before = resumed.stored_config().data
            raise ValueError(
                f"data.path and data.tokenizer give other data than the checkpoint in {self._folder.path} was trained "
                f"on. Use {before.path} as it was, with data.tokenizer={before.tokenizer or 'null'}, {NEW_FOLDER}"
            )

    def _choose_sampler(self) -> Sampler:
        data, model = self._config.data, self._config.model
        if self._split == migrate.SPLIT_BY_POSITION:
            sampler = Sampler(data, keeps_first_turns=False)
        elif self._resumed:
            sampler = Sampler(data, self._resumed.data[0]["read"][-1]["packing"])
        else:
            sampler = Sampler(data, "best_fit" if model.keeps_documents_apart else "one_a_row")
        advice = (
            "If its attention and positions follow batch.documents, give its family `keeps_documents_apart = True`."
        )
        if model.keeps_documents_apart or not data.has_documents:
            return sampler
        if data.format == "chat" and sampler.packing == "one_a_row":
            self.warnings.append(f"Each chat has a row of its own, as {model.model_type} may mix them. {advice}")
        elif self._resumed:
            self.warnings.append(f"Rows are packed as the run began, but {model.model_type} may mix them. {advice}")
        else:
            raise ValueError(f"data.mask_documents is true, but {model.model_type} does not say that it can. {advice}")
        return sampler

    def _split_sources(self) -> None:
        config, parent, resumed = self._config, self._parent, self._resumed
        earlier = None
        if parent:
            saved = parent.saved
            earlier = place_at_end(saved.manifest, saved.step, parent.folder, self._opened, self._folder.tokens)
        elif resumed and resumed.origin:
            earlier = place_at_start(resumed.inherited, self._folder, self._opened, config.data.held_out)
        if resumed and self._split == migrate.SPLIT_BY_POSITION:
            samples = migrate.samples_by_position(self._sampler, self._opened, resumed.inherited.data)
        else:
            samples = self._sampler.split(self._opened, earlier.history if earlier else History())
        self.training: list[Source] = [own.training for own in samples]
        self.held_out: list[Source] = [own.held_out for own in samples]
        fresh = [
            Reading(own.training.cut, shuffle_seed(config.seed, n), 0, own.held_out.cut.catalog, config.data.held_out)
            for n, own in enumerate(samples)
        ]
        if parent and earlier:
            self.place = self._branching_from(parent, earlier, fresh)
        else:
            self.place = earlier or Place([[reading] for reading in fresh])

    def _branching_from(self, parent: Parent, earlier: Place, fresh: list[Reading]) -> Place:
        records = parent.saved.manifest.data
        if earlier.unknown or len(earlier.readings) < len(records):
            self.warnings.append(
                "init_from's run kept no list of its documents, and not all its data is where it was. What is scored "
                "here could not be compared with that."
            )
        is_same_mix = self._shares == [record["share"] for record in records] and len(earlier.readings) == len(records)
        is_same_seed = self._config.seed == parent.config.seed
        return inherited_place(earlier, fresh, is_same_seed=is_same_seed, is_same_mix=is_same_mix)

    def _unseen_validation(self) -> dict[str, Source]:
        trained = [*self.place.history.trained, *(source.cut.catalog for source in self.training)]
        validation = {}
        for name, source in self._named.items():
            samples, seen_tokens = self._sampler.scored(source, trained)
            seen = seen_tokens / (seen_tokens + samples.cut.catalog.tokens)
            problem = (
                f"{source.found.key}: {seen:.1%} of {source.found.name} is in documents that this run or an earlier "
                "one trains on."
            )
            if seen > 0.5 and not self._resumed:
                raise ValueError(f"{problem} Leave those out of data.path, or name others to score.")
            if seen:
                self.warnings.append(f"{problem} Those are not scored.")
            if has_targets(samples):
                validation[name] = samples
        return validation

    def _steps_for(self, epochs: float) -> int:
        """An epoch is as many samples as all sources hold together."""
        steps = round(epochs * sum(map(len, self.training)) / self._config.batch.size, 9)
        if steps > MAX_STEPS:
            raise ValueError(f"epochs is {epochs:g}, which takes more than {MAX_STEPS:,} steps, the limit.")
        return max(math.ceil(steps), 1)

    def _describe_place(self, number: int) -> str:
        if not (self._parent or (self._resumed and self._resumed.origin)):
            return ""
        epochs = self.place.epochs(number)
        return f"; goes on after {epochs:.2g} epochs" if epochs else "; new, so it is read from its start"

    def _add_warnings(self) -> None:
        self.warnings += filter(None, map(self._sampler.describe_too_long, [*self._opened, *self._named.values()]))
        for source, held_out in zip(self._opened, self.held_out, strict=True):
            if self._config.data.held_out and not len(held_out):
                self.warnings.append(f"Nothing of {source.found.name} is held out, as too little is not trained on.")
        size = self._config.batch.size
        samples = sum(map(len, self.training))
        if size > samples:
            self.warnings.append(f"batch.size is {size}, but there are only {samples} samples, so steps repeat some.")


def _stored_tokenizer(config: Config, folder: RunFolder, earlier: Manifest | None) -> Path | None:
    """The copy in the folder of the run that it goes on from, if the tokenizer may have changed or gone since."""
    name = config.data.tokenizer or config.model.pretrained
    if not earlier or not name or name == BYTES or os.path.exists(os.path.expanduser(name)):
        return None
    before = earlier.stored_config()
    return folder.tokenizer_copy() if name == (before.data.tokenizer or before.model.pretrained) else None
