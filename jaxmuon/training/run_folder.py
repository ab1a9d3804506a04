"""A run's folder: what is where, and who may write it."""

import contextlib
import hashlib
import io
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ruamel.yaml import YAML

from jaxmuon.data import DAMAGED_ARCHIVE, Catalog
from jaxmuon.io.buckets import files_in
from jaxmuon.io.lease import Lease
from jaxmuon.io.paths import as_path, is_file, is_in_bucket, local_cache
from jaxmuon.io.writing import write_atomic

NEW_FOLDER = "or set output_dir to a new folder."
"""The end of the advice in an error."""

CONFIG_NAME = "config.yaml"
METRICS_NAME = "metrics.jsonl"
LAYERS_NAME = "layers.jsonl"
METADATA_NAME = "_CHECKPOINT_METADATA"  # Orbax keeps a checkpoint's manifest in this file.
_LARGE_FILES = "files.json"
_HEADER = "# The resolved settings of this run, rewritten each time it starts.\n"


class RunFolder:
    """`local` is the folder itself, or for one in a bucket, this machine's place for what needs a file system."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = as_path(path)
        self.local = local_cache(path) if is_in_bucket(path) else path
        self._lease: Lease | None = None
        self.config = path / CONFIG_NAME
        self.metrics = path / METRICS_NAME
        self.checkpoints = path / "checkpoints"
        self.tensorboard = self.local / "tensorboard"
        self.tokenizer = path / "tokenizer"
        self.model_files = path / "pretrained-files"
        self.tokens = self.local / "cache" / "tokens"
        self.documents = path / "documents"
        self.base = path / "base"
        self.reference = path / "reference.npz"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and locks it. The system frees the lock however the process ends."""
        is_new = not is_in_bucket(self.path) and self._make()
        with contextlib.ExitStack() as lock:
            try:
                if is_in_bucket(self.path):
                    self._lease = Lease(self.path)
                    lock.enter_context(self._lease.held())
                else:
                    lock.enter_context(filelock.FileLock(self.path / ".lock").acquire(blocking=False))
            except (filelock.Timeout, BlockingIOError):
                raise ValueError(f"Another process is running in {self.path}. Stop it, or change output_dir.") from None
            self._check_is_ours()
            try:
                yield
            finally:
                if is_new and not self.config.exists():  # It was refused before it began.
                    shutil.rmtree(self.tokens.parent, ignore_errors=True)
                    with contextlib.suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def check_is_held(self) -> None:
        if self._lease:
            self._lease.check()

    def tokenizing(self) -> contextlib.AbstractContextManager[Any]:
        """For a run in a bucket, each host has its own cache of tokens, which its processes fill in turn."""
        if self.local == self.path:
            return contextlib.nullcontext()
        self.local.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.local / ".lock")

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        with write_atomic(self.config) as file:
            file.write((_HEADER + written_for(settings["output_dir"])).encode())
            YAML().dump(settings, file)

    def keep_files(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """Makes `tokenizer` or `model_files` hold just these, by their paths inside it, and notes their checksums."""
        _checksums_of(folder).unlink(missing_ok=True)
        for name in files_in(folder).keys() - files.keys():
            (folder / name).unlink()
        for name, content in files.items():
            with write_atomic(folder / name) as file:
                file.write(content)
        if files:
            with write_atomic(_checksums_of(folder)) as file:
                file.write(b"".join(_checksum_lines(folder, files)))

    def kept_files(self, folder: Path) -> dict[str, bytes]:
        """Those of `keep_files`, unless they have changed. A user may fill a folder that the run left empty."""
        files = {name: path.read_bytes() for name, path in files_in(folder).items()}
        checksums = _checksums_of(folder)
        if checksums.exists():
            differing = set(checksums.read_bytes().splitlines(keepends=True)) ^ set(_checksum_lines(folder, files))
            if differing:
                name = os.fsdecode(min(differing).partition(b"  ")[2].strip())
                raise ValueError(
                    f"{self.path / name} is not as the run left it, so its {folder.name} may be wrong. Restore it, or "
                    f"if the change is meant, delete {checksums}."
                )
        return files

    def tokenizer_copy(self) -> Path | None:
        """Its folder, if the run has one, and it is unchanged."""
        return self.tokenizer if self.kept_files(self.tokenizer) else None

    def keep_catalogs(self, catalogs: Iterable[Catalog], large_files: Mapping[int, str] = {}) -> None:
        """Makes `documents` hold just these, so that a branch knows what was read even once the data is gone.

        Of a source that they know only by file, `large_files` say where its documents are listed.
        """
        with write_atomic(self.documents / _LARGE_FILES) as file:
            file.write(json.dumps(large_files, indent=0).encode())
        wanted = {self.documents / f"{catalog.digest}.npz": catalog for catalog in catalogs}
        for path in set(self.documents.glob("[0-9a-f]" * 64 + ".npz")) - wanted.keys():
            path.unlink()
        for path, catalog in wanted.items():
            if not path.exists():
                with write_atomic(path) as file:
                    np.savez(file, hashes=catalog.hashes, lengths=catalog.lengths)

    def large_files(self) -> dict[int, str]:
        path = self.documents / _LARGE_FILES
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
            return {int(key): name for key, name in json.loads(path.read_bytes()).items()}
        raise _lost_list(path)

    def read_catalog(self, digest: str) -> Catalog:
        path = self.documents / f"{digest}.npz"
        with contextlib.suppress(FileNotFoundError, *DAMAGED_ARCHIVE), np.load(io.BytesIO(path.read_bytes())) as stored:
            catalog = Catalog(stored["hashes"], stored["lengths"])
            if catalog.digest == digest:
                return catalog
        raise _lost_list(path)

    def set_metrics_aside(self) -> Path:
        names = (self.path / f"metrics.{number}.jsonl" for number in itertools.count(1))
        target = next(path for path in names if not path.exists())
        self.metrics.rename(target)
        return target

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


def is_saved_config(path: Path) -> bool:
    """Whether `save_settings` wrote this file."""
    if not is_file(path):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(_HEADER)) == _HEADER


def checkpoint_manifests(folder: Path) -> list[Path]:
    """The files in which Orbax keeps those of a run. A folder without any has nothing to resume."""
    steps = [path for path in folder.glob("checkpoints/[0-9]*") if path.name.isdecimal()]
    return [path / METADATA_NAME for path in steps if (path / METADATA_NAME).exists()]


def manifest_json(path: Path) -> Any:
    """The manifest in one of those files, unchecked."""
    return json.loads(path.read_bytes())["custom_metadata"]


def run_and_step(name: str) -> tuple[Path, int | None]:
    """A run's folder, and if `name` is one of its checkpoints, that one's step."""
    path = as_path(name)
    whole = path if is_in_bucket(path) else Path(os.path.abspath(path))
    if whole.name.isdecimal() and whole.parent.name == "checkpoints" and not (path / "checkpoints").is_dir():
        return whole.parent.parent, int(whole.name)
    return path, None


def written_for(output_dir: str) -> str:
    """A comment that tells a moved folder from an edited name. Replacing the name throughout does not touch it."""
    return f"# Written for the output_dir whose CRC-32 is {zlib.crc32(output_dir.encode(errors='replace')):08x}.\n"


def _lost_list(path: Path) -> ValueError:
    return ValueError(
        f"{path} is missing or damaged, and says what the run has trained on. Copy it from the run's first folder "
        "or its parent's. A run that is no branch writes a missing one again when its command is repeated."
    )


def _checksums_of(folder: Path) -> Path:
    return folder.with_suffix(".sha256")


def _checksum_lines(folder: Path, files: Mapping[str, bytes]) -> list[bytes]:
    """As `sha256sum` writes them, in the run's folder."""
    return [
        os.fsencode(f"{hashlib.sha256(x).hexdigest()}  {folder.name}/{name}\n") for name, x in sorted(files.items())
    ]
