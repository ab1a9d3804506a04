"""A LoRA step beside PEFT's, which needs `pip install torch transformers peft`.

Both sides adapt every projection of the same model, see the same tokens, clip, and step with AdamW. Their first losses
must agree. So must the logits of the adapters that PEFT has trained, once they are loaded here.
"""

import argparse
import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share of a GPU.

import jax
import numpy as np
import peft
import torch
import transformers
from measuring import interleave, print_header, print_row, quartiles_ms
from our_step import random_batch
from transformers_step import DEVICE, TransformersStep

from jaxmuon.models import load_pretrained
from jaxmuon.training.cluster.mesh import build_mesh
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.initial_state import InitialState
from jaxmuon.training.resume import ResumePoint
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.train_step import TrainStep

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANK = 16
SETTINGS = f"model.pretrained={MODEL}", f"lora.rank={RANK}", "data.format=text", "steps=100"


class OurAdapterStep:
    def __init__(self, config: Config, tokens: np.ndarray) -> None:
        train_step = TrainStep(step_spec(config), *build_mesh(config.layout))
        self.state = InitialState(ResumePoint(), train_step.spec, RunFolder(config.output_dir)).load(train_step)
        self.step, self.tokens = train_step.compile_step(), train_step.shard_batch(tokens)

    def __call__(self) -> float:
        self.state, metrics = self.step(self.state, self.tokens)
        jax.block_until_ready(self.state)
        return float(metrics["loss"])


def peft_model(checkpointing: bool) -> torch.nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if checkpointing:
        base.gradient_checkpointing_enable()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    return peft.get_peft_model(base, lora)


def logit_gap(model: torch.nn.Module, tokens: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), jax.default_matmul_precision("highest"):
        model.save_pretrained(folder)
        theirs = model.eval()(torch.from_numpy(tokens).long().to(DEVICE)).logits.cpu().numpy()
        return float(np.abs(load_pretrained(folder)(tokens) - theirs).max() / np.abs(theirs).max())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as dtype=bfloat16 batch.size=16")
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is timed, in turns")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    def configured(*more: str) -> Config:
        return load_config("smollm2-chat", [*SETTINGS, *arguments.overrides, *more])

    config = configured()
    tokens, rows = random_batch(config), config.batch.size // config.batch.microbatches
    runners = {
        "jaxmuon, as the recipe has it": OurAdapterStep(config, tokens),
        "jaxmuon, recompute selective": OurAdapterStep(configured("pipeline.recompute=selective"), tokens),
        "PEFT": TransformersStep(config, tokens, peft_model(checkpointing=False), rows),
        "PEFT, checkpointing": TransformersStep(config, tokens, peft_model(checkpointing=True), rows),
    }
    losses = {name: run() for name, run in runners.items()}
    np.testing.assert_allclose([*losses.values()], losses["PEFT"], rtol=1e-4 if config.dtype == "float32" else 1e-2)
    times = interleave(runners, arguments.rounds, seconds=0)
    title = f"{len(tokens)} x {config.data.seq_len} tokens, rank {RANK}, {config.dtype}"
    print_header(title, "", "First loss", "Median step, ms (quartiles)", "To PEFT")
    for name, seconds in times.items():
        ratio = np.median(times["PEFT"]) / np.median(seconds)
        print_row(name, f"{losses[name]:.5f}", quartiles_ms(seconds), f"{ratio:.2f}")
    print(
        f"\nLogits of PEFT's adapters differ by {logit_gap(runners['PEFT'].model, tokens[:1, :64]):.1e} of the largest."
    )
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}, peft {peft.__version__}")
