"""A projection. A layer that needs its matrix, and not only its product, asks for that too."""

from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.layers.adapter import Adapter


class Linear(nnx.Linear):
    """Its product is `ops.projection.project`, or if it `is_large` and the run is in FP8, `project_in_float8`."""

    is_large = False
    adapter: Adapter | None = None

    def __call__(self, inputs: Float[Array, "*batch n_in"], out_sharding: None = None) -> Float[Array, "*batch n_out"]:
        product = super().__call__(inputs)
        return product + self.adapter(inputs) if self.adapter else product

    def weight(self) -> Float[Array, "n_in n_out"]:
        """The matrix that a call multiplies by."""
        return self.adapter.added_to(self.kernel[...]) if self.adapter else self.kernel[...]
