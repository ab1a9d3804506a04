"""The trainer's compiled step, on one batch again and again."""

import jax
import numpy as np
from flax import nnx

from jaxmuon.models import save_pretrained
from jaxmuon.models.family import abstract_model
from jaxmuon.training.cluster.mesh import build_mesh
from jaxmuon.training.config.settings import Config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.step.train_step import TrainStep

# transformers has the next token's loss alone, and does not train the indexer.
NEXT_TOKEN_ONLY = (
    "loss.indexer_weight=0",
    "loss.balance_weight=0",
    "loss.expert_bias_rate=0",
    "model.num_nextn_predict_layers=0",
    "optimizer.frozen.*/indexer/*=true",
)


def random_batch(config: Config) -> np.ndarray:
    shape = config.batch.size, config.data.seq_len + 1
    return np.random.default_rng(0).integers(config.model.vocab_size, size=shape, dtype=np.int32)


class OurStep:
    def __init__(self, config: Config, tokens: np.ndarray) -> None:
        self.train_step = TrainStep(step_spec(config), *build_mesh(config.layout))
        self.step, self.state = self.train_step.compile_step(), self.train_step.init()
        self.tokens = jax.device_put(tokens, self.train_step.abstract_batch.sharding)

    def save(self, folder: str) -> None:
        model = abstract_model(self.train_step.spec.model)
        nnx.update(model, self.train_step.pipe.unstack(self.state.params | self.state.model_state))
        save_pretrained(model, folder)

    def __call__(self) -> float:
        self.state, metrics = self.step(self.state, self.tokens)
        jax.block_until_ready(self.state)
        return float(metrics["loss"])
