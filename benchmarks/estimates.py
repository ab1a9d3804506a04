"""Sets `jaxmuon plan`'s estimate of a device's peak memory beside the GPU compiler's figure, for unlike runs on H100s.

It needs the `cuda` extra and no GPU.
"""

import argparse

from measuring import print_header, print_row

from jaxmuon.commands.plan import plan_run
from jaxmuon.training.config.files import load_config

_MOONLIGHT = (
    "model={model_type: deepseek_v3, vocab_size: 163840, hidden_size: 2048, num_hidden_layers: 27, "
    "first_k_dense_replace: 1, intermediate_size: 11264, num_attention_heads: 16, q_lora_rank: null, "
    "kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 64, "
    "num_experts_per_tok: 6, moe_intermediate_size: 1408, n_shared_experts: 2}"
)
_QWEN3_30B = (
    "model={model_type: qwen3_moe, vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 48, "
    "intermediate_size: 6144, num_key_value_heads: 4, head_dim: 128, num_experts: 128, num_experts_per_tok: 8, "
    "moe_intermediate_size: 768}"
)
# Each is a recipe, a model to put in its place if any, and overrides.
RUNS = {
    "llama-1b": ("llama-1b", [], ""),
    "glm5-slice": ("glm5-slice", [], ""),
    "llama-8b": ("llama-8b", [], ""),
    "8B, 4 stages, AdamW": (
        "llama-8b",
        [],
        "mesh.stage=4 mesh.data=2 mesh.fsdp=false batch.size=16 batch.microbatches=8 optimizer.name=adamw "
        "pipeline.recompute=selective",
    ),
    "8B, tensor 4": ("llama-8b", [], "mesh.data=2 mesh.tensor=4 mesh.fsdp=false batch.microbatches=2"),
    "Moonlight, 2 stages, experts, FSDP": (
        "llama-8b",
        [_MOONLIGHT],
        "mesh.stage=2 mesh.expert=4 batch.size=32 batch.microbatches=4",
    ),
    "glm5-744b": ("glm5-744b", [], ""),
    "llama-70b": ("llama-70b", [], ""),
    "1B, float32, nothing recomputed": (
        "llama-1b",
        [],
        "dtype=float32 data.seq_len=2048 batch.size=8 batch.microbatches=1 mesh.data=4 pipeline.recompute=none",
    ),
    "GLM-5's layers, 32,768 tokens": (
        "glm5-slice",
        [],
        "data.seq_len=32768 model.index_topk=2048 batch.size=4 batch.microbatches=1 mesh.data=4 mesh.fsdp=true "
        "pipeline.recompute=full",
    ),
    "Qwen3 30B, 4 stages, experts": (
        "llama-8b",
        [_QWEN3_30B],
        "mesh.stage=4 mesh.expert=8 mesh.fsdp=false batch.size=64 batch.microbatches=8 pipeline.chunks_per_stage=2",
    ),
    "70B, 4 stages, tensor 2, FSDP": (
        "llama-70b",
        [],
        "mesh.stage=4 mesh.data=8 mesh.tensor=2 batch.size=128 batch.microbatches=8",
    ),
}


def compare(name: str) -> None:
    recipe, model, overrides = RUNS[name]
    plan = plan_run(load_config(recipe, [*model, *overrides.split()]), "h100", compile=True)
    estimated, compiled = plan["estimated_peak_bytes"] / 2**30, plan["compiled"]["total"] / 2**30
    print_row(name, plan["devices"], f"{estimated:.1f}", f"{compiled:.1f}", f"{estimated / compiled - 1:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"by default all of: {'; '.join(RUNS)}")
    names = parser.parse_args().names or RUNS
    print_header("The peak on each H100", "Run", "Devices", "Estimated GiB", "Compiled GiB", "Error")
    for name in names:
        compare(name)
