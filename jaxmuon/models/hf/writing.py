"""Writes a model's files beside those of any earlier model, and replaces those only once all are on the disk."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxmuon.models.hf.generation import GENERATION_CONFIG
from jaxmuon.models.hf.json_files import to_json
from jaxmuon.models.hf.tensor_files import INDEX, WHOLE

_SCRATCH = ".partial-model-"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


class Tensor(NamedTuple):
    """`values` may be a view. They are copied and cast to `dtype` only once there is room in a shard."""

    name: str
    values: np.ndarray
    dtype: np.dtype


def write_folder(tensors: Iterable[Tensor], small_files: Mapping[str, bytes], folder: Path, shard_bytes: int) -> None:
    """Replaces the model in `folder`. `small_files` has its `config.json`. Only one shard is in memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_SCRATCH}*"):  # Of a save that was killed.
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as temporary:
        scratch = Path(temporary)
        index = _write_shards(tensors, scratch, shard_bytes)
        for name, content in {**small_files, **index}.items():
            with _naming(folder / name):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(content)
        names = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
        for name in names:
            shutil.copymode(scratch / "config.json", scratch / name)  # safetensors lets only the owner read its files.
            with _naming(folder / name), (scratch / name).open("rb+") as file:
                os.fsync(file.fileno())  # A network file system may report a full disk no sooner.
        _move_in(names, scratch, folder)


def _write_shards(tensors: Iterable[Tensor], scratch: Path, max_bytes: int) -> dict[str, bytes]:
    """Returns the index by its file's name, if the model needs one."""
    contents = []
    total = 0
    for shard in _shards(tensors, max_bytes):
        with _naming(scratch.parent):
            safetensors.numpy.save_file(shard, scratch / str(len(contents)), metadata={"format": "pt"})
        contents.append([*shard])
        total += sum(tensor.nbytes for tensor in shard.values())
    count = len(contents)
    files = [WHOLE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for n, file in enumerate(files):
        (scratch / str(n)).rename(scratch / file)
    places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
    return {} if count == 1 else {INDEX: to_json({"metadata": {"total_size": total}, "weight_map": places})}


def _move_in(names: list[Path], scratch: Path, folder: Path) -> None:
    """The folder has no `config.json` meanwhile, so that a kill cannot leave a mix of two models that loads."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").unlink(missing_ok=True)
    # Weights that were cut up differently, or another model's stop tokens, could be loaded with the new files.
    for path in folder.iterdir():
        is_the_models = path.name in (WHOLE, INDEX, GENERATION_CONFIG) or _SHARD.fullmatch(path.name)
        if is_the_models and not (scratch / path.name).exists():
            path.unlink()
    for name in sorted(names, key=lambda name: name == Path("config.json")):
        (scratch / name).replace(folder / name)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write names no file, and safetensors gives the system's error only as text."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        if code:
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise


def _shards(tensors: Iterable[Tensor], max_bytes: int) -> Iterator[dict[str, np.ndarray]]:
    """One dict, emptied each time, so that whoever wrote a shard does not keep it alive while the next fills."""
    shard = {}
    filled = 0
    for name, values, dtype in tensors:
        size = values.size * dtype.itemsize
        if shard and filled + size > max_bytes:
            yield shard
            shard.clear()
            filled = 0
        shard[name] = np.asarray(values, dtype, order="C")  # safetensors ignores strides, and would scramble a view.
        filled += size
        del values  # It keeps its whole weight alive.
    yield shard
