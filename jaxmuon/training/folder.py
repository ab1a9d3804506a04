"""A run's folder: what is where, and who may write it."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from jaxmuon.data import refuse_url
from jaxmuon.training.config.saved import CONFIG_NAME, checkpoint_manifests, is_saved_config, save_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.writing import writing


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        refuse_url("output_dir", str(path))
        self.path = path = Path(os.path.expanduser(path))
        self.config, self.metrics = path / CONFIG_NAME, path / "metrics.jsonl"
        self.checkpoints, self.tensorboard = path / "checkpoints", path / "tensorboard"
        self.tokenizer, self.model_files = path / "tokenizer", path / "pretrained-files"
        self.tokens = path / "cache" / "tokens"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and locks it. The system frees the lock however the process ends."""
        is_new = self._make()
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"Another process is running in {self.path}. Stop it, or change output_dir.") from None
        with lock:
            self._check_is_ours()
            try:
                yield
            finally:
                if is_new and not self.config.exists():  # It was refused before it began.
                    shutil.rmtree(self.tokens.parent, ignore_errors=True)
                    with contextlib.suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def describe_run(self, config: Config) -> None:
        with self._replacing(self.config) as partial:
            save_config(config, partial)

    def keep_files(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """Makes `tokenizer` or `model_files` hold just these, by their paths inside it."""
        for name in files_in(folder).keys() - files.keys():
            (folder / name).unlink()
        for name, content in files.items():
            with self._replacing(folder / name) as partial:
                partial.write_bytes(content)

    def set_metrics_aside(self) -> Path:
        names = (self.path / f"metrics.{number}.jsonl" for number in itertools.count(1))
        return self.metrics.rename(next(path for path in names if not path.exists()))

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yields the file to write, so that `path` appears whole or not at all."""
        partial = self.path / ".partial"
        try:
            with writing(path):
                yield partial
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make(self) -> bool:
        try:
            self.path.mkdir(parents=True)
        except OSError as error:
            if not self.path.is_dir():
                raise ValueError(f"output_dir is {self.path}: {error.strerror}. Set it to a new folder.") from None
            return False
        return True

    def _check_is_ours(self) -> None:
        if is_saved_config(self.config):
            return
        is_run = checkpoint_manifests(self.path)
        for path in [self.config] if is_run else [self.config, self.metrics, self.tokenizer, self.model_files]:
            if path.exists():
                raise ValueError(
                    f"output_dir holds {path}, which the run would overwrite. Move it, or change output_dir."
                )


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their paths inside it."""
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
