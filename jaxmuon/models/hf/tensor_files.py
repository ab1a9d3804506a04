"""Reads a folder's safetensors files, whole or in shards."""

import functools
import os
import reprlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxmuon.models.hf.json_files import read_json
from jaxmuon.models.tensors import StoredTensor

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 2**26  # Some 700,000 tensors.
_MAX_NAME = 255


def indexed_files(folder: Path) -> dict[str, str] | None:
    """Each tensor's file, if the model is in shards."""
    path = folder / INDEX
    if not os.path.lexists(path) or os.path.lexists(folder / WHOLE):
        return None
    places = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise ValueError(f"{path} needs a weight_map from tensors to file names. Copy or download the model again.")
    for name in set(places.values()):
        if not _stays_inside(name):
            raise ValueError(f"{path} names {reprlib.repr(name)}, but may name only files in its own folder.")
    return places


def open_tensors(folder: Path) -> dict[str, StoredTensor]:
    """From memory-mapped files. Of several that hold a tensor, the one in the index counts."""
    places = indexed_files(folder) or {}
    tensors = {}
    for file_name in sorted(set(places.values()) or {WHOLE}):
        file = _open(folder, file_name)
        for name in file.keys():  # noqa: SIM118  It is no dict.
            if name not in tensors or places.get(name) == file_name:
                header = file.get_slice(name)
                read = functools.partial(_read, file, name)
                tensors[name] = StoredTensor(tuple(header.get_shape()), header.get_dtype(), read)
    return tensors


def _read(file: Any, name: str, *index: slice) -> np.ndarray:
    return file.get_slice(name)[index] if index else file.get_tensor(name)


def _stays_inside(name: str) -> bool:
    """By the name alone: in the hub's cache, every file is a link to a blob outside the folder."""
    path = Path(name)
    is_a_name = name.isprintable() and len(name) <= _MAX_NAME and bool(path.parts)
    return is_a_name and not path.anchor and ".." not in path.parts


def _open(folder: Path, name: str) -> safetensors.safe_open:
    path = folder / name
    if not os.path.lexists(path):
        raise ValueError(f"{folder} has no {name}. Weights are read from safetensors files alone.")
    if not path.is_file():
        raise ValueError(f"{path} is not a file, or is a link that leads to none. Copy or download the model again.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {' '.join(str(error).split())}") from None
