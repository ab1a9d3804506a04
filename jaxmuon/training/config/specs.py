"""The sections of a config that the step and the inputs get. Neither sees the whole."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxmuon.data import BatchSizes
from jaxmuon.models import ModelConfig
from jaxmuon.models.settings import LoraConfig, LossConfig
from jaxmuon.training.config.settings import Config, DataConfig, OptimizerConfig


class BatchSpec(NamedTuple):
    """With `has_documents`, a row is several sequences that cannot see each other. Of chats, only a part is trained.

    Pairs come with the log-probabilities of a reference model.
    """

    size: int
    seq_len: int
    has_documents: bool = False
    is_chat: bool = False
    is_preference: bool = False

    @property
    def tokens(self) -> int:
        return self.size * self.seq_len


class Schedule(NamedTuple):
    """It is `total_steps` long, if that is known, and begins after the `start` updates that a branch inherits."""

    total_steps: int | None
    start: int = 0


class StepSpec(NamedTuple):
    """With a layout and a mesh, this makes a `TrainStep`. `dtype`, `kernels` and `seed` are those settings."""

    model: ModelConfig
    loss: LossConfig
    lora: LoraConfig
    optimizer: OptimizerConfig
    schedule: Schedule
    batch: BatchSpec
    dtype: str
    kernels: str | Mapping[str, str]
    seed: int

    @property
    def compute_dtype(self) -> str:
        """That of weights and activations, outside any products in FP8."""
        return "bfloat16" if self.dtype == "float8" else self.dtype

    def with_batch_size(self, size: int) -> "StepSpec":
        return self._replace(batch=self.batch._replace(size=size))


class TokenSpec(NamedTuple):
    """What the model asks of its inputs. One that `is_trained` already may have fewer tokens than its tokenizer."""

    model_type: str
    vocab_size: int
    pretrained: str | None
    revision: str | None
    is_trained: bool
    keeps_documents_apart: bool


class DataSpec(NamedTuple):
    """All that decides which samples a run trains on and scores, and their order."""

    data: DataConfig
    eval_data: Mapping[str, str | list[str]]
    tokens: TokenSpec
    seed: int
    batch_sizes: BatchSizes

    @property
    def tokenizer_name(self) -> str | None:
        return self.data.tokenizer or self.tokens.pretrained


def step_spec(config: Config, schedule: Schedule | None = None) -> StepSpec:
    """By default the schedule is as long as the config's budget, and begins with the first step."""
    data = config.data
    return StepSpec(
        model=config.model,
        loss=config.objective,
        lora=config.lora,
        optimizer=config.optimizer,
        schedule=schedule or Schedule(config.total_steps),
        batch=BatchSpec(config.batch.size, data.seq_len, data.has_documents, data.is_chat, data.is_preference),
        dtype=config.dtype,
        kernels=config.kernels,
        seed=config.seed,
    )


def data_spec(config: Config) -> DataSpec:
    model = config.model
    tokens = TokenSpec(
        model_type=model.model_type,
        vocab_size=model.vocab_size,
        pretrained=model.pretrained,
        revision=model.revision,
        is_trained=bool(model.pretrained or config.init_from),
        keeps_documents_apart=model.keeps_documents_apart,
    )
    return DataSpec(config.data, config.eval.data, tokens, config.seed, config.batch_sizes)
