"""The settings of a run. docs/config.md describes each one."""

import math
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import jaxmuon
from jaxmuon.data import RESERVED_ARGUMENTS, BatchSizes
from jaxmuon.models.family import ModelConfig, family_of
from jaxmuon.models.settings import LoraConfig, LossConfig, PreferenceLoss, Settings
from jaxmuon.optim.newton_schulz import Preconditioning, default_steps

# Far above any real run's, so that a slip of the keyboard is refused and does not take all time or memory.
MAX_PARTS = 2**17
MAX_SEQ_LEN = MAX_BATCH_SIZE = 2**24
MAX_NEWTON_SCHULZ_STEPS = 100
MAX_STEPS = 2**31 - 1
BUDGETS = ("steps", "tokens", "epochs")

Decay = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(ge=0, lt=2**31)]
RuleName = Literal["muon", "normuon", "adamw"]
KernelMode = Literal["auto", "xla"]
TrackerName = Literal["tensorboard", "wandb", "mlflow"]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]
Parts = Annotated[int, Field(gt=0, le=MAX_PARTS)]
MetricName = Annotated[str, Field(pattern=r"^[\w-]+$")]
SourceWeights = Annotated[dict[Name, PositiveFloat], Field(min_length=1)]


class DataConfig(Settings):
    path: Name | Names | SourceWeights | None = None
    tokenizer: Name | None = None
    format: Literal["text", "chat", "preference"] = "text"
    text_key: Name = "text"
    seq_len: Annotated[int, Field(ge=2, le=MAX_SEQ_LEN)]
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    mask_documents: bool = False
    chat_template_kwargs: dict[str, pydantic.JsonValue] = Field(default_factory=dict)
    ignored_fields: list[Name] = Field(default_factory=list)
    max_dropped_fraction: Fraction = 0.01
    assume_unseen: bool = False

    @property
    def is_chat(self) -> bool:
        """A preference is a pair of chats."""
        return self.format != "text"

    @property
    def is_preference(self) -> bool:
        return self.format == "preference"

    @property
    def has_documents(self) -> bool:
        """Whether a row is several sequences that cannot see each other."""
        return self.mask_documents or self.is_chat

    @pydantic.model_validator(mode="after")
    def _check_chat_settings(self) -> Self:
        for key in ("chat_template_kwargs", "ignored_fields"):
            if getattr(self, key) and not self.is_chat:
                raise ValueError(f"{key} is set, but only data.format=chat reads it. Set that, or leave it out.")
        for name in RESERVED_ARGUMENTS:
            if name in self.chat_template_kwargs:
                raise ValueError(f"chat_template_kwargs has {name}, which each chat gives. Leave it out.")
        return self


class RampConfig(Settings):
    size: PositiveInt
    tokens: Annotated[float, Field(gt=0, le=1e18)]


class BatchConfig(Settings):
    size: Annotated[int, Field(gt=0, le=MAX_BATCH_SIZE)]
    microbatches: Parts = 1
    ramp: RampConfig | None = None


class MeshConfig(Settings):
    stage: Parts | Literal["auto"] = 1
    data: Parts | Literal["auto"] = 1
    context: Parts = 1
    tensor: Parts = 1
    expert: Parts = 1
    fsdp: bool = False

    @property
    def replicas(self) -> int:
        """`data`, or while that is `auto`, the fewest that `expert` allows."""
        return self.expert // math.gcd(self.expert, self.context * self.tensor) if self.data == "auto" else self.data

    def as_overrides(self) -> list[str]:
        unused = {"fsdp"} if self.context > 1 else {"fsdp", "context"}
        sizes = [f"mesh.{axis}={size}" for axis, size in self.model_dump(exclude=unused).items()]
        return [*sizes, "mesh.fsdp=true"] if self.fsdp else sizes

    @pydantic.model_validator(mode="after")
    def _check_expert(self) -> Self:
        peers = self.replicas * self.context
        if self.expert > 1 and (self.expert % self.tensor or peers * self.tensor % self.expert):
            context = f" times mesh.context = {self.context}" if self.context > 1 else ""
            raise ValueError(
                f"expert is {self.expert}, but must be 1, or mesh.tensor = {self.tensor} times a divisor of mesh.data "
                f"= {self.data}{context}. Set mesh.expert to {self.tensor * math.gcd(peers, self.expert)}."
            )
        return self


class PipelineConfig(Settings):
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    chunks_per_stage: Parts = 1
    recompute: Literal["full", "partial", "selective", "none"] = "full"


class LayoutSettings(Settings):
    """All that decides how a run lies on its devices. The model has `blocks`, and can be cut in `most_chunks`."""

    mesh: MeshConfig
    pipeline: PipelineConfig
    batch: BatchConfig
    blocks: int
    most_chunks: int

    def check(self) -> None:
        size = self.batch.size
        parts = self.batch.microbatches * self.mesh.replicas
        if size % parts:
            raise ValueError(
                f"batch.size is {size}, which does not divide into batch.microbatches = {self.batch.microbatches} on "
                f"each of mesh.data = {self.mesh.replicas} replicas. Set batch.size to {_round_up(size, parts)}."
            )
        ramp = self.batch.ramp
        if ramp and ramp.size >= size:
            raise ValueError(f"batch.ramp.size is {ramp.size}, but must be below batch.size = {size}.")
        if ramp and ramp.size % self.mesh.replicas:
            raise ValueError(
                f"batch.ramp.size is {ramp.size}, which does not divide among mesh.data = {self.mesh.replicas} "
                f"replicas. Set it to {_round_up(ramp.size, self.mesh.replicas)}."
            )
        stages = 1 if self.mesh.stage == "auto" else self.mesh.stage
        chunks = self.pipeline.chunks_per_stage
        most = self.most_chunks
        if stages > most or chunks > math.ceil(most / stages):  # The last turn round the stages may have empty chunks.
            raise ValueError(
                f"mesh.stage = {stages} times pipeline.chunks_per_stage = {chunks} is more than the {most} parts into "
                f"which the model's layers can be cut. Set mesh.stage to {min(stages, most)} and "
                f"pipeline.chunks_per_stage to {max(most // stages, 1)}."
            )


class NewtonSchulzConfig(Settings):
    coefficients: str | Annotated[list[list[float]], Field(max_length=MAX_NEWTON_SCHULZ_STEPS)] = "simple"
    steps: Annotated[int, Field(gt=0, le=MAX_NEWTON_SCHULZ_STEPS)] = Field(
        default_factory=lambda fields: default_steps(fields.get("coefficients", "simple"))
    )
    preconditioning: Preconditioning | None = None
    eps: PositiveFloat = 1e-9
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    method: Literal["auto", "standard", "gram"] = "auto"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        jaxmuon.NewtonSchulz(**self.model_dump())
        return self


class OptimizerConfig(Settings):
    name: RuleName = "muon"
    rules: dict[str, RuleName] = Field(default_factory=dict)
    hyperball: dict[str, bool] = Field(default_factory=dict)
    learning_rate: NonNegativeFloat
    adam_learning_rate: NonNegativeFloat | None = None
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Steps = 0
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    final_lr_fraction: Fraction = 0.2
    lr_ratio: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    frozen: dict[str, bool] = Field(default_factory=dict)
    weight_decay: NonNegativeFloat = 0.1
    weight_decay_ratio: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    final_weight_decay_fraction: Fraction = 1.0
    cautious_decay: bool = False
    clip_norm: PositiveFloat | None = 1.0
    qk_clip: PositiveFloat | None = None
    momentum: Decay = 0.95
    initial_momentum: Decay = 0.85
    momentum_warmup_steps: Steps = 0
    nesterov: bool = True
    scaling: Literal["rms", "aspect", "spectral"] = "rms"
    scale: PositiveFloat = 0.2
    muon_split: bool = True
    newton_schulz: NewtonSchulzConfig = NewtonSchulzConfig()
    normuon_beta: Decay = 0.95
    adam_b1: Decay = 0.9
    adam_b2: Decay = 0.95
    adam_eps: PositiveFloat = 1e-8
    mu_dtype: Literal["float32", "bfloat16"] = "float32"
    ema: Annotated[float, Field(gt=0, le=0.99999)] | None = None


class EvalConfig(Settings):
    every: PositiveInt = 1000
    batches: PositiveInt = 16
    data: dict[MetricName, Name | Names] = Field(default_factory=dict)


class CheckpointConfig(Settings):
    every: PositiveInt = 1000
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None
    rollbacks: Steps = 0


class Config(Settings):
    output_dir: Name
    init_from: Name | None = None
    steps: Annotated[int, Field(gt=0, le=MAX_STEPS)] | None = None
    tokens: PositiveFloat | None = None
    epochs: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    dtype: Literal["float32", "bfloat16", "float8"] = "float32"
    kernels: KernelMode | dict[str, KernelMode] = "auto"
    model: pydantic.SerializeAsAny[ModelConfig]
    data: DataConfig
    batch: BatchConfig
    mesh: MeshConfig = MeshConfig()
    pipeline: PipelineConfig = PipelineConfig()
    optimizer: OptimizerConfig
    loss: LossConfig = LossConfig()
    lora: LoraConfig = LoraConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    trackers: list[TrackerName] = Field(default_factory=lambda: ["tensorboard"])

    @property
    def objective(self) -> LossConfig:
        """The section `loss`, as the model gets it."""
        return PreferenceLoss.of(self.loss) if self.data.is_preference else self.loss

    @property
    def layout(self) -> LayoutSettings:
        blocks = self.model.block_count(self.objective)
        most_chunks = self.model.most_chunks(self.objective)
        return LayoutSettings(
            mesh=self.mesh, pipeline=self.pipeline, batch=self.batch, blocks=blocks, most_chunks=most_chunks
        )

    @property
    def batch_sizes(self) -> BatchSizes:
        ramp = self.batch.ramp
        if ramp is None:
            return BatchSizes(self.batch.size)
        return BatchSizes.doubling(ramp.size, self.batch.size, ramp.tokens / self.data.seq_len)

    @property
    def total_steps(self) -> int | None:
        """None for a budget in epochs, until a run has read its data."""
        return max(self.batch_sizes.steps_for(self.tokens / self.data.seq_len), 1) if self.tokens else self.steps

    @property
    def budget(self) -> str:
        """The key that says how long the run is."""
        return next(key for key in BUDGETS if getattr(self, key) is not None)

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def _choose_model(cls, settings: Any) -> Any:
        return family_of(settings).model_validate(settings) if isinstance(settings, dict) else settings

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        given = [key for key in BUDGETS if getattr(self, key) is not None]
        if not given:
            raise ValueError("steps is missing. Set it, or in its place tokens or epochs.")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each say how long the run is. Set only one.")
        if (self.total_steps or 0) > MAX_STEPS:
            raise ValueError(f"tokens is {self.tokens:g}, which takes more than {MAX_STEPS:,} steps, the limit.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.layout.check()
        self.model.for_training(self.data.seq_len, self.objective)
        return self

    @pydantic.model_validator(mode="after")
    def _check_preferences(self) -> Self:
        if not self.data.is_preference:
            for key in self.loss.model_dump(include={"dpo_beta", "reference"}, exclude_defaults=True):
                raise ValueError(f"loss.{key} is set, but only data.format=preference reads it. Leave it out.")
        elif not self.model.learns_preferences:
            raise ValueError(f"data.format is preference, but {self.model.model_type} has a loss of its own.")
        elif self.loss.z_weight:
            raise ValueError("loss.z_weight is set, but the loss on preferences has no such term. Set it to 0.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_adapters(self) -> Self:
        if self.lora.rank and self.optimizer.qk_clip:
            raise ValueError("optimizer.qk_clip would rescale weights that lora.rank freezes. Set it to null.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_shards(self) -> Self:
        for axis, model_sizes in self.model.sharded_sizes().items():
            sizes = {"data.seq_len": self.data.seq_len} if axis == "tensor" else {}
            sizes |= {f"model.{key}": size for key, size in model_sizes.items()}
            parts = getattr(self.mesh, axis)
            for key, size in sizes.items():
                if size % parts:
                    raise ValueError(
                        f"{key} is {size}, which does not divide among mesh.{axis} = {parts} devices. Set it to "
                        f"{_round_up(size, parts)}, or mesh.{axis} to {math.gcd(parts, *sizes.values())}."
                    )
        return self

    @pydantic.model_validator(mode="after")
    def _check_context(self) -> Self:
        context = self.mesh.context
        tensor = self.mesh.tensor
        seq_len = self.data.seq_len
        if context > 1 and self.model.sent_for_context(context, tensor) is None:
            raise ValueError(f"mesh.context is {context}, but {self.model.model_type} cannot use it. Set it to 1.")
        if seq_len % (context * tensor):
            shards = f" times mesh.tensor = {tensor}" if tensor > 1 else ""
            raise ValueError(
                f"data.seq_len is {seq_len}, which does not divide among mesh.context = {context}{shards} devices. Set "
                f"it to {_round_up(seq_len, context * tensor)}, or mesh.context to "
                f"{math.gcd(context, seq_len // tensor)}."
            )
        return self


def _round_up(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)
