"""Reads block-scaled FP8 checkpoints, as DeepSeek-V3's are, as if they were float32."""

import functools
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmuon.models.tensors import StoredTensor, Tensors

Block = tuple[int, int]

_SCALES = "_scale_inv"  # Despite that name, they multiply.


def float8_block(settings: Mapping[str, Any]) -> Block | None:
    """From a `config.json`. None if it is not quantised, and a `ValueError` if it is in any other way."""
    quantization = settings.get("quantization_config")
    if not quantization:
        return None
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "fp8":
        raise ValueError("it sets quantization_config")
    block = quantization.get("weight_block_size")
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"its weight_block_size is {reprlib.repr(block)}")
    return block[0], block[1]


def widened(tensors: Tensors, block: Block | None) -> Tensors:
    """Each FP8 tensor is scaled when it is read. One without scales stays FP8, and is refused later."""
    if block is None:
        return tensors
    result = dict(tensors)
    for name, tensor in tensors.items():
        scales = tensors.get(f"{name}{_SCALES}")
        if scales is None or tensor.dtype != "F8_E4M3" or len(tensor.shape) < 2:
            continue
        *stack, rows, columns = tensor.shape
        expected = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        if scales.shape != expected or scales.dtype not in ("F32", "BF16", "F16", "F8_E8M0"):
            raise ValueError(
                f"{name}{_SCALES} is {scales.dtype} of shape {scales.shape}, but blocks of {block} call for "
                f"floats of shape {expected}."
            )
        del result[f"{name}{_SCALES}"]
        result[name] = StoredTensor(tensor.shape, "F32", functools.partial(_read, tensor, scales, block))
    return result


def _read(tensor: StoredTensor, scales: StoredTensor, block: Block, *index: slice) -> np.ndarray:
    *stack, rows, columns = (*index, *[slice(None)] * len(tensor.shape))[: len(tensor.shape)]
    row_blocks = np.arange(tensor.shape[-2])[rows] // block[0]
    column_blocks = np.arange(tensor.shape[-1])[columns] // block[1]
    own_scales = scales.read(*stack).astype(np.float32)
    values = tensor.read(*index).astype(np.float32)
    values *= own_scales[..., row_blocks, :][..., column_blocks]
    return values
