"""Small layers that any transformer has. Each computes in its weights' dtype, except where noted."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.axes import Axes

Hidden = Float[Array, "batch seq hidden"]


class Init:
    """Draws initial weights from one normal distribution."""

    def __init__(self, std: float, rngs: nnx.Rngs) -> None:
        self.std, self.rngs = std, rngs

    def __call__(self, *shape: int) -> nnx.Param:
        return nnx.Param(self.std * jax.random.normal(self.rngs.params(), shape, jnp.float32))

    def linear(self, n_in: int, n_out: int) -> nnx.Linear:
        return nnx.Linear(n_in, n_out, use_bias=False, kernel_init=nnx.initializers.normal(self.std), rngs=self.rngs)


class RMSNorm(nnx.Module):
    """Normalises in float32 and, unlike Flax's with a float32 scale, returns the input's dtype."""

    def __init__(self, size: int, eps: float) -> None:
        self.scale = nnx.Param(jnp.ones(size, jnp.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps)
        return (unit * self.scale[...]).astype(x.dtype)


class GatedFfn(nnx.Module):
    def __init__(self, hidden: int, width: int, init: Init, axes: Axes) -> None:
        self.axes = axes
        self.gate_proj = init.linear(hidden, width)
        self.up_proj = init.linear(hidden, width)
        self.down_proj = init.linear(width, hidden)

    def __call__(self, x: Hidden) -> Hidden:
        x = self.axes.gather(x)
        return self.axes.scatter(self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)))
