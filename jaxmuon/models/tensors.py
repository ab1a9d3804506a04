"""A tensor in a model's files, known by its header and read only when it is needed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np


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


Tensors = Mapping[str, StoredTensor]
