"""Trains a Flax model of your own on two pipeline stages, resumes it, and loads the result.

It is a small GPT that reads Python's standard library as bytes. docs/own-models.md explains each part.
"""

import jax.numpy as jnp
import optax
from flax import nnx

from jaxmuon.models import Batch, ModelConfig, PipelineLayer, declare, load_pretrained, register
from jaxmuon.training import export, train


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, use_bias=False, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, kernel_init=nnx.initializers.zeros, rngs=rngs)
        # A weight may say how it is to be treated. The others get the defaults.
        self.gain = nnx.Param(jnp.ones(width), **declare(float32=True, rule="adamw"))

    def __call__(self, x: jnp.ndarray) -> jnp.ndarray:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + (self.gain[...] * self.down(nnx.gelu(self.up(self.mlp_norm(x))))).astype(x.dtype)


class Gpt(nnx.Module):
    def __init__(self, vocab: int, width: int, depth: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab, width, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(depth))
        self.norm = nnx.RMSNorm(width, rngs=rngs)


def look_up(embed: nnx.Embed, tokens: jnp.ndarray, batch: Batch) -> jnp.ndarray:
    return embed(tokens).astype(embed.embedding.dtype)  # Or under dtype=bfloat16 the blocks would compute in float32.


def next_token_loss(embed: nnx.Embed, x: jnp.ndarray, batch: Batch) -> jnp.ndarray:
    losses = optax.softmax_cross_entropy_with_integer_labels(embed.attend(x).astype(jnp.float32), batch.targets)
    return jnp.mean(batch.weights * losses)


@register
class GptConfig(ModelConfig):
    model_type: str = "gpt"
    width: int = 32

    def build(self, rngs: nnx.Rngs, axes: object) -> Gpt:
        return Gpt(self.vocab_size, self.width, self.num_hidden_layers, rngs)

    def pipeline_layers(self, model: Gpt, loss: object) -> dict[str, PipelineLayer]:
        return {
            "embed": PipelineLayer(model.embed, look_up, cost=0),
            **{f"blocks/{n}": PipelineLayer(block) for n, block in enumerate(model.blocks)},
            "norm": PipelineLayer(model.norm),
            "head": PipelineLayer(model.embed, next_token_loss),  # The embedding again, tied across the stages.
        }


config = {
    "output_dir": "runs/gpt",
    "model": {"model_type": "gpt", "vocab_size": 256, "num_hidden_layers": 2},
    "data": {"path": "python:stdlib", "seq_len": 32},
    "batch": {"size": 16, "microbatches": 4},
    "mesh": {"stage": 2},
    "optimizer": {"learning_rate": 1e-2, "schedule": "constant"},
}
losses = {}
for steps in (20, 40):  # The second call resumes from step 20.
    run = train(config, f"steps={steps}", on_step=lambda metrics: losses.update({metrics["step"]: metrics["loss"]}))
assert list(losses) == list(range(1, 41))
assert losses[40] < losses[1] - 1

export(run, "gpt")
print(nnx.state(load_pretrained("gpt").blocks[0])["gain"][...].mean())
