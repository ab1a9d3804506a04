"""A run's data without its model: nothing here compiles."""

import json
from pathlib import Path
from unittest import mock

from jaxmuon.training.checkpoint.manifest import Manifest, Origin
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.config.files import load_config
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.parent import Parent
from jaxmuon.training.run_folder import RunFolder

SMALL = "model.vocab_size=512 data.seq_len=8 batch.size=4 batch.microbatches=1 steps=6"


def write_records(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def manifest_of(config, data, origin=None):
    stored = json.loads(json.dumps({"config": config.model_dump(mode="json"), "data": data, "origin": origin}))
    return Manifest(format_version=2, places={}, updates=0, moments_since={}, **stored)


def as_parent(folder, manifest, step):
    return Parent(folder, mock.Mock(SavedStep, manifest=manifest, step=step), manifest.stored_config())


class Phase:
    """Its settings are overrides, and it keeps its files in the folder `name`."""

    def __init__(self, *settings, name="run", parent=None):
        self.config = load_config("glm5-tiny", [*SMALL.split(), *settings])
        self.folder = RunFolder(name)
        self.data = Dataset(self.config, self.folder, parent=parent)
        self.folder.keep_catalogs(self.data.place.catalogs)
        self.folder.keep_files(self.folder.tokenizer, self.data.tokenizer.files if self.data.tokenizer else {})
        place = self.data.place
        self._origin = parent and Origin("", 0, 0, place.mixed, self.data.after(0), place.set_aside_records)._asdict()

    def manifest(self):
        return manifest_of(self.config, self.data.after(self.config.steps), self._origin)

    def branch(self, *settings):
        parent = as_parent(self.folder, self.manifest(), self.config.steps)
        return Phase(*settings, name=f"{self.folder.path}-branch", parent=parent)

    def resumed(self):
        return Dataset(self.config, self.folder, self.manifest())
