"""A run's data without its model: nothing here compiles."""

import json
from pathlib import Path
from unittest import mock

from jaxmuon.training.checkpoint.manifest import Lineage, Manifest
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import data_spec
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.resume import data_state_of
from jaxmuon.training.run_folder import RunFolder

SMALL = "model.vocab_size=512 data.seq_len=8 batch.size=4 batch.microbatches=1 steps=6"


def write_records(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def manifest_of(config, data, origin=None):
    stored = json.loads(json.dumps({"config": config.model_dump(mode="json"), "data": data, "origin": origin}))
    return Manifest(format_version=2, places={}, updates=0, moments_since={}, **stored)


def as_parent(folder, manifest, step):
    return data_state_of(mock.Mock(CheckpointReader, manifest=manifest, step=step), folder, is_own=False)


def dataset(config, folder, resumed=None):
    stored = resumed and as_parent(folder, resumed, 1)._replace(is_own=True)
    return Dataset(data_spec(config), folder, stored)


class Phase:
    """Its settings are overrides, and it keeps its files in the folder `name`."""

    def __init__(self, *settings, name="run", parent=None):
        self.config = load_config("glm5-tiny", [*SMALL.split(), *settings])
        self.folder = RunFolder(name)
        self.data = Dataset(data_spec(self.config), self.folder, parent)
        self.folder.keep_catalogs(self.data.position.catalogs, self.data.large_files)
        self.folder.keep_files(self.folder.tokenizer, self.data.tokenizer.files if self.data.tokenizer else {})
        position = self.data.position
        self._origin = (
            parent and Lineage("", 0, 0, position.mixed, self.data.after(0), position.set_aside_records)._asdict()
        )

    def manifest(self):
        return manifest_of(self.config, self.data.after(self.config.steps), self._origin)

    def branch(self, *settings):
        parent = as_parent(self.folder, self.manifest(), self.config.steps)
        return Phase(*settings, name=f"{self.folder.path}-branch", parent=parent)

    def resumed(self):
        return dataset(self.config, self.folder, self.manifest())
