"""A folder's safetensors files, whole or in shards."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def open_tensors(folder: Path) -> dict[str, safetensors.safe_open]:
    """Maps each tensor's name to its memory-mapped file."""
    is_sharded = (folder / _INDEX).exists() and not (folder / _WHOLE).exists()
    files = {}
    for name in sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values())) if is_sharded else [_WHOLE]:
        try:
            file = safetensors.safe_open(folder / name, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{folder / name} is damaged or cut short: {error}") from None
        files |= dict.fromkeys(file.keys(), file)
    return files


def write_tensors(tensors: Mapping[str, np.ndarray], folder: Path, max_shard_bytes: int) -> None:
    """Replaces the folder's weights."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > max_shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += tensor.nbytes
    count = len(shards)
    files = [_WHOLE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for file, names in zip(files, shards, strict=True):
        # safetensors ignores strides, so it would scramble a transposed view.
        contiguous = {name: np.ascontiguousarray(tensors[name]) for name in names}
        safetensors.numpy.save_file(contiguous, folder / file, metadata={"format": "pt"})
    if count > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, names in zip(files, shards, strict=True) for name in names},
        }
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
        files.append(_INDEX)
    # Files of an earlier save, cut up differently, could be loaded instead of these.
    for path in folder.iterdir():
        if path.name not in files and (path.name in (_WHOLE, _INDEX) or _SHARD.fullmatch(path.name)):
            path.unlink()
