"""A run's `data` and `eval.data` settings, turned into its tokenizer and its samples."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

import grain
import numpy as np

from jaxmuon.data import BYTES, ByteTokenizer, OwnRows, Rows, Source, shuffled_batches
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.config.settings import MAX_STEPS, Config
from jaxmuon.training.data_sources import choose_tokenizer, describe_too_long, find_source, find_sources, open_source
from jaxmuon.training.folder import RunFolder
from jaxmuon.training.parent import Parent
from jaxmuon.training.place import first_place, inherited_place, stored_place


class Dataset:
    """Making one tokenises any text that the run's cache does not have yet, and checks the tokens.

    Attributes:
        tokenizer: None if the tokens came ready-made, and nothing says from which.
        validation: The sources of `eval.data`, by name.
        identity: For each source, the digest of its tokens and its share of the samples.
        place: How far earlier runs had read the sources before this one's first step.
        steps: The run's length, whichever budget gives it.
        entropy: The loss, in nats, of a model that knows only how often each token occurs.
    """

    def __init__(
        self, config: Config, folder: RunFolder, resumed: Manifest | None = None, parent: Parent | None = None
    ) -> None:
        self._config, self._cache = config, folder.tokens
        self._parent, earlier = parent, parent.saved.manifest if parent else resumed
        self._is_branch = bool(parent or (resumed and resumed.origin))
        found = find_sources(config.data, earlier, is_resumed=bool(resumed))
        named = {name: find_source(f"eval.data.{name}", paths, config.data) for name, paths in config.eval.data.items()}
        stored = _stored_tokenizer(config, parent.folder if parent else folder, earlier)
        self.tokenizer = choose_tokenizer(config, found, stored)
        if parent and self.tokenizer:
            parent.check_tokenizer(self.tokenizer, config)
        self._opened = [open_source(source, self.tokenizer, config, self._cache, earlier) for source in found]
        splits = [source.split(config.data) for source in self._opened]
        self.training: list[Source] = [training for training, _ in splits]
        self._read_fingerprints()

        self._named = {name: open_source(x, self.tokenizer, config, self._cache, earlier) for name, x in named.items()}
        self.validation = {name: source.whole(config.data) for name, source in self._named.items()}
        if parent:
            self.place = inherited_place(parent, self.training, self.identity, config.seed)
        elif resumed and resumed.origin:
            self.place = stored_place(resumed.inherited)
        else:
            self.place = first_place(self.training, config.seed)
        self._unread = [held_out for _, held_out in splits]
        self.held_out = [self.place.never_trained(n, source) for n, source in enumerate(self._unread)]
        self.steps = config.total_steps or self._steps_for(config.epochs or 0)

    def _read_fingerprints(self) -> None:
        self.identity: list[dict[str, Any]] = []
        frequencies, total_weight = np.zeros(self._config.model.vocab_size), sum(x.weight for x in self.training)
        for source in self._opened:
            fingerprint, share = source.tokens.fingerprint(), source.found.weight / total_weight
            frequencies += share * fingerprint.counts / fingerprint.counts.sum()
            self.identity.append({"sha256": fingerprint.digest, "share": share})
        if self.tokenizer and frequencies[self.tokenizer.size :].any():
            if not isinstance(self.tokenizer, ByteTokenizer):
                raise ValueError(
                    f"data.path has tokens beyond the tokenizer's {self.tokenizer.size}. Did another make it?"
                )
            self.tokenizer = None
        self.entropy = float(-np.sum((seen := frequencies[frequencies > 0]) * np.log(seen)))

    def _steps_for(self, epochs: float) -> int:
        """An epoch is as many samples as all sources hold together."""
        steps = round(epochs * sum(map(len, self.training)) / self._config.batch.size, 9)
        if steps > MAX_STEPS:
            raise ValueError(f"epochs is {epochs:g}, which takes more than {MAX_STEPS:,} steps, the limit.")
        return max(math.ceil(steps), 1)

    def batches(self, rows: OwnRows) -> grain.MapDataset[Rows]:
        config, place = self._config, self.place
        return shuffled_batches(self.training, config.batch.size, config.seed, rows, place.readings, place.mixed)

    @property
    def descriptions(self) -> list[str]:
        """A line for each source."""
        lines, samples = [], self.steps * self._config.batch.size
        for n, (source, training) in enumerate(zip(self._opened, self.training, strict=True)):
            epochs = self.identity[n]["share"] * samples / len(training)
            lines.append(source.describe([training, self._unread[n]], epochs) + self._describe_place(n))
        return lines + [f"{name}, to score: {x.describe([self.validation[name]])}" for name, x in self._named.items()]

    def _describe_place(self, number: int) -> str:
        if not self._is_branch:
            return ""
        epochs = self.place.epochs(number)
        return f"; goes on after {epochs:.2g} epochs" if epochs else "; new, so it is read from its start"

    @property
    def warnings(self) -> list[str]:
        sources = zip([*self._opened, *self._named.values()], [*self.training, *self.validation.values()], strict=True)
        lines = [describe_too_long(opened.found.name, source) for opened, source in sources]
        for source, unread, held_out in zip(self._opened, self._unread, self.held_out, strict=True):
            if self._config.data.held_out and not len(held_out):
                cause = "an earlier run trained on its end" if len(unread) else "it has too few chats that fit"
                lines.append(f"Nothing of {source.found.name} is held out, as {cause}.")
        if (size := self._config.batch.size) > (samples := sum(map(len, self.training))):
            lines.append(f"batch.size is {size}, but there are only {samples} samples, so every step repeats some.")
        return [line for line in [*lines, *self._regrouped()] if line]

    def _regrouped(self) -> list[str]:
        """A source is known by all its tokens, so one with a file more or less is new, though the model has seen it."""
        new = [source.found for n, source in enumerate(self._opened) if not self.place.epochs(n)]
        seen = self._parent.files() if self._parent and new else set()
        return [
            f"{found.name} has files that init_from's run had, but not the tokens of any of its sources. So samples "
            "may repeat, and those held out may have been trained on."
            for found in new
            if not seen.isdisjoint(path.resolve() for path in found.files.files)
        ]

    def summary(self) -> dict[str, str]:
        """What tells this data from any other, in words for an error."""
        summary = {
            f"Source {n} of data.path": f"{source.size}, hash {identity['sha256'][:16]}, share {identity['share']}"
            for n, (source, identity) in enumerate(zip(self._opened, self.identity, strict=True), 1)
        }
        return summary | {
            x.found.key: f"{x.size}, hash {x.tokens.fingerprint().digest[:16]}" for x in self._named.values()
        }

    def after(self, steps: int) -> list[dict[str, Any]]:
        """Each source's identity, and how far so many steps have read it."""
        read = self.place.after([source.weight for source in self.training], steps * self._config.batch.size)
        return [self.identity[n] | source.rules | {"read": read[n]} for n, source in enumerate(self._opened)]

    def drop_unused_tokens(self) -> None:
        used = {stem for source in [*self._opened, *self._named.values()] for stem in source.cached}
        for path in self._cache.glob("[0-9a-f]" * 32 + ".*"):
            if path.stem not in used:
                path.unlink()
        for path in self._cache.glob(".partial-*"):
            shutil.rmtree(path)


def _stored_tokenizer(config: Config, folder: RunFolder, earlier: Manifest | None) -> Path | None:
    """The copy in the folder of the run that it goes on from, if the tokenizer may have changed or gone since."""
    name = config.data.tokenizer or config.model.pretrained
    if not earlier or not name or name == BYTES or os.path.exists(os.path.expanduser(name)):
        return None
    before = earlier.stored_config()
    is_same = name == (before.data.tokenizer or before.model.pretrained)
    return folder.tokenizer if is_same and (folder.tokenizer / "tokenizer.json").exists() else None
