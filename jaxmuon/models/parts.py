"""Small layers that any transformer has. Each computes in its weights' dtype, except where noted."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

Hidden = Float[Array, "batch seq hidden"]
Logits = Float[Array, "batch seq vocab"]
Tokens = Int[Array, "batch seq"]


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
    def __init__(self, hidden: int, width: int, init: Init) -> None:
        self.gate_proj = init.linear(hidden, width)
        self.up_proj = init.linear(hidden, width)
        self.down_proj = init.linear(width, hidden)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Embedding(nnx.Module):
    """Token vectors, which are also the head of a tied model."""

    def __init__(self, vocab: int, hidden: int, pad_token_id: int | None, init: Init) -> None:
        self.embedding = init(vocab, hidden)
        self.pad_token_id = pad_token_id

    def __call__(self, tokens: Tokens) -> Hidden:
        vectors = self.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)  # NaN if unknown.
        if self.pad_token_id is None:
            return vectors
        # As in transformers, looking up the padding token does not train its row.
        return jnp.where((tokens == self.pad_token_id)[..., None], jax.lax.stop_gradient(vectors), vectors)

    def logits(self, x: Hidden) -> Logits:
        return jnp.einsum("...d,vd->...v", x, self.embedding[...], preferred_element_type=jnp.float32)


class Head(nnx.Module):
    def __init__(self, hidden: int, vocab: int, init: Init) -> None:
        self.kernel = init(hidden, vocab)

    def logits(self, x: Hidden) -> Logits:
        return jnp.einsum("...d,dv->...v", x, self.kernel[...], preferred_element_type=jnp.float32)
