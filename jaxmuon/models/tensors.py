"""A tensor in a model's files, known by its header and read only when it is needed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

__all__ = ["LowRank"]


class StoredTensor(NamedTuple):
    """`dtype` is safetensors' name for it, such as BF16. `read` takes the slices of leading axes, or none for all."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[..., np.ndarray]

    def rows(self, matrix: int, start: int, stop: int) -> "StoredTensor":
        """Of one matrix in a stack."""

        def read() -> np.ndarray:
            return self.read(slice(matrix, matrix + 1), slice(start, stop))[0]

        return StoredTensor((stop - start, *self.shape[2:]), self.dtype, read)


class LowRank(NamedTuple):
    """What an adapter adds to a tensor, with its factors as PEFT holds them."""

    a: Float[np.ndarray, "rank n_in"]
    b: Float[np.ndarray, "n_out rank"]
    scale: float

    def added_to(self, tensor: Float[np.ndarray, "n_out n_in"]) -> Float[np.ndarray, "n_out n_in"]:
        total = (self.scale * self.b.astype(np.float32)) @ self.a.astype(np.float32)
        total += tensor
        return total


Tensors = Mapping[str, StoredTensor]
