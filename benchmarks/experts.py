"""How the time of a mixture-of-experts layer grows with the number of experts, at fixed tokens and top-k."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from measuring import interleave, print_header, print_row, quartiles_ms

from jaxmuon.models.axes import UNSHARDED
from jaxmuon.models.layers.experts.moe import MixtureOfExperts
from jaxmuon.models.layers.factory import WeightFactory
from jaxmuon.training.config.files import load_config

# Tokens, experts a token, hidden size, expert width.
CPU_SHAPES = [(4096, 2, 96, 32), (2048, 2, 256, 128), (4096, 8, 256, 128), (4096, 4, 512, 256)]
ACCELERATOR_SHAPES = [(8192, 4, 2048, 1024), (4096, 8, 6144, 2048)]


@jax.jit
@jax.value_and_grad
def forward_and_backward(inputs: tuple[MixtureOfExperts, jax.Array]) -> jax.Array:
    layer, x = inputs
    return jnp.sum(layer(x)[0].astype(jnp.float32) ** 2)


def time_experts(tokens: int, chosen: int, hidden: int, width: int, dtype: str) -> None:
    sizes = f"hidden_size: {hidden}, moe_intermediate_size: {width}, num_experts_per_tok: {chosen}"
    x, runners = jax.random.normal(jax.random.key(0), (1, tokens, hidden), dtype), {}
    for experts in (8, 64):
        config = load_config("glm5-tiny", [f"model={{{sizes}, n_routed_experts: {experts}}}"]).model
        layer = jax.tree.map(lambda w: w.astype(dtype), config.experts(WeightFactory(0.02, nnx.Rngs(0), UNSHARDED)))
        runners[experts] = lambda layer=layer: jax.block_until_ready(forward_and_backward((layer, x)))
    few, many = interleave(runners, rounds=10, seconds=5).values()
    ratio = np.median(many) / np.median(few)
    print_row(f"{tokens}, {chosen}, {hidden}, {width}", quartiles_ms(few), quartiles_ms(many), f"{ratio:.2f}")


if __name__ == "__main__":
    is_cpu = jax.default_backend() == "cpu"
    columns = "Tokens, top-k, hidden, width", "8 experts, ms", "64 experts, ms", "Ratio"
    print_header(f"An MoE layer's forward and backward pass on {jax.devices()[0].device_kind}", *columns)
    for shape in CPU_SHAPES if is_cpu else ACCELERATOR_SHAPES:
        time_experts(*shape, "float32" if is_cpu else "bfloat16")
