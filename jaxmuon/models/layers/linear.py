"""A projection. A layer that needs its matrix, and not only its product, asks for that too."""

from flax import nnx
from jaxtyping import Array, Float


class Linear(nnx.Linear):
    """Its product is `ops.projection.project`, or if it `is_large` and the run is in FP8, `project_in_float8`."""

    is_large = False

    def weight(self) -> Float[Array, "n_in n_out"]:
        """The matrix that a call multiplies by."""
        return self.kernel[...]
