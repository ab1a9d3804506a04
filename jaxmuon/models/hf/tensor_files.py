"""Reads a folder's safetensors files, whole or in shards."""

import functools
import json
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxmuon.models.hf.json_files import read_json
from jaxmuon.models.tensors import StoredTensor

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 2**26  # Some 700,000 tensors.
_MAX_NAME = 255
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}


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
        file = open_file(folder, file_name)
        offsets = functools.cache(functools.partial(_offsets, folder / file_name))
        for name in file.keys():  # noqa: SIM118  It is no dict.
            if name not in tensors or places.get(name) == file_name:
                header = file.get_slice(name)
                shape = tuple(header.get_shape())
                dtype = header.get_dtype()
                read = functools.partial(_read, file, name)
                if dtype in _FLOAT8:
                    read = functools.partial(_read_float8, folder / file_name, offsets, name, shape, _FLOAT8[dtype])
                tensors[name] = StoredTensor(shape, dtype, read)
    return tensors


def _read(file: Any, name: str, *index: slice) -> np.ndarray:
    return file.get_slice(name)[index] if index else file.get_tensor(name)


def _read_float8(
    path: Path, offsets: Callable[[], dict[str, int]], name: str, shape: tuple[int, ...], dtype: Any, *index: slice
) -> np.ndarray:
    """safetensors has checked the header, but gives FP8 only to PyTorch."""
    return np.array(np.memmap(path, np.uint8, "r", offsets()[name], shape)[index]).view(dtype)


def _offsets(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: file.tell() + x["data_offsets"][0] for name, x in header.items() if name != "__metadata__"}


def _stays_inside(name: str) -> bool:
    """By the name alone: in the hub's cache, every file is a link to a blob outside the folder."""
    path = Path(name)
    is_a_name = name.isprintable() and len(name) <= _MAX_NAME and bool(path.parts)
    return is_a_name and not path.anchor and ".." not in path.parts


def open_file(folder: Path, name: str) -> safetensors.safe_open:
    path = folder / name
    if not os.path.lexists(path):
        raise ValueError(f"{folder} has no {name}. Weights are read from safetensors files alone.")
    if not path.is_file():
        raise ValueError(f"{path} is not a file, or is a link that leads to none. Copy or download the model again.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {' '.join(str(error).split())}") from None
