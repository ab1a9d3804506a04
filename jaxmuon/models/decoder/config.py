"""What all decoders' configs share. A family combines it with one kind of attention, and any experts or indexer."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import jax
import pydantic
from flax import nnx
from jaxtyping import Array, Key, Shaped

from jaxmuon.models.axes import UNSHARDED, MeshAxes
from jaxmuon.models.batch import Batch
from jaxmuon.models.decoder import objective
from jaxmuon.models.decoder.model import Block, Decoder, MultiTokenPrediction
from jaxmuon.models.decoder.preference import Preference
from jaxmuon.models.decoder.serving import ServingConfig
from jaxmuon.models.family import ModelConfig, PipelineLayer
from jaxmuon.models.layers.experts.moe import MixtureOfExperts
from jaxmuon.models.layers.factory import WeightFactory
from jaxmuon.models.layers.indexer import Indexer
from jaxmuon.models.layers.mixer import Mixer
from jaxmuon.models.layers.mlp import GatedMlp
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.rope import Rope, RopeConfig
from jaxmuon.models.layers.vocabulary import Embedding, Head
from jaxmuon.models.limits import Gain, HeadCount, Length, Width
from jaxmuon.models.settings import LossConfig, MtpInput, PreferenceLoss
from jaxmuon.models.tensors import Tensors

# From a path to its name in transformers, applied in order. {mtp} is the layer after the last, and {{}} is left for an
# expert's number.
_RENAMES = (
    (r"/(kernel|scale|embedding)$", "/weight"),
    (r"/router/bias$", "/gate/e_score_correction_bias"),
    (r"/router/", "/gate/"),
    (r"/experts/(\w+)$", r"/experts/{{}}/\1/weight"),
    (r"^mtp/norm/", "layers/{mtp}/shared_head/norm/"),
    (r"^mtp/\w+/", "layers/{mtp}/"),
    (r"^embed/", "embed_tokens/"),
    (r"^(?!head/)", "model/"),
    (r"^head/", "lm_head/"),
)


class DecoderConfig(ModelConfig):
    """A transformer's settings, under their names in transformers. Its feed-forward networks are dense."""

    architecture: ClassVar[str | None] = None
    """The class in transformers."""
    keeps_documents_apart = True
    learns_preferences = True

    hidden_size: Width
    intermediate_size: Width
    num_attention_heads: HeadCount
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e4)
    max_position_embeddings: Length = 2048
    tie_word_embeddings: bool = False
    rms_norm_eps: Gain = 1e-6
    initializer_range: Gain = 0.02
    pad_token_id: int | None = None

    # Only carried through to an exported config.json.
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    serving: ServingConfig = ServingConfig()

    # The parts, which subclasses choose. Layer `num_hidden_layers` is that of multi-token prediction.

    def rope(self) -> Rope:
        raise NotImplementedError

    def attention(self, make: WeightFactory, has_indexer: bool, window: int | None) -> Mixer:
        raise NotImplementedError

    def window(self, layer: int) -> int | None:
        """The most keys that a query reads, if the layer's window slides."""
        return None

    def flops_per_key(self) -> int:
        """Mixer's FLOPs for a query and one key that it reads, over all heads, forward and backward."""
        raise NotImplementedError

    def has_indexer(self, layer: int) -> bool:
        return False

    def indexer(self, make: WeightFactory, query_size: int) -> Indexer:
        raise NotImplementedError

    def shared_keys(self) -> int | None:
        """How many keys a query reads in the layers that reuse an earlier layer's selection, if any do."""
        return None

    def has_experts(self, layer: int) -> bool:
        return False

    def experts(self, make: WeightFactory) -> MixtureOfExperts:
        raise NotImplementedError

    def mtp(self, make: WeightFactory) -> MultiTokenPrediction | None:
        return None

    def blocks(self, make: WeightFactory, layers: range) -> list[Block]:
        keys = jax.random.split(make.rngs.params(), len(layers))  # Flax takes quadratic time to trace many draws.
        return [
            _make_block(self, make.axes, self.has_indexer(layer), self.has_experts(layer), self.window(layer), key)
            for layer, key in zip(layers, keys, strict=True)
        ]

    # What the trainer asks.

    def build(self, rngs: nnx.Rngs, axes: MeshAxes = UNSHARDED) -> Decoder:
        make = WeightFactory(self.initializer_range, rngs, axes)
        return Decoder(
            self,
            embed=Embedding(self.vocab_size, self.hidden_size, self.pad_token_id, self.tie_word_embeddings, make),
            layers=self.blocks(make, range(self.num_hidden_layers)),
            norm=RMSNorm(self.hidden_size, self.rms_norm_eps),
            head=None if self.tie_word_embeddings else Head(self.hidden_size, self.vocab_size, make),
            mtp=self.mtp(make),
        )

    def choose_objective(self, loss: LossConfig) -> objective.Objective:
        if isinstance(loss, PreferenceLoss):
            return Preference(loss.dpo_beta)
        return objective.NextToken(self.block_count(loss) - self.num_hidden_layers, loss.mtp_weight, loss.z_weight)

    def for_training(self, seq_len: int, loss: LossConfig) -> Self:
        return self

    def pipeline_layers(self, model: Any, loss: LossConfig) -> dict[str, PipelineLayer]:
        return objective.decoder_layers(model, self.choose_objective(loss), loss, self.shared_keys())

    def pipeline_batch(self, batch: Batch, loss: LossConfig) -> objective.MtpBatch:
        return self.choose_objective(loss).prepare(batch)

    def metrics(self, stats: Mapping[str, Any], microbatches: int) -> dict[str, Shaped[Array, ""]]:
        return super().metrics(stats, microbatches) | objective.max_expert_load(stats)

    def after_step(
        self, state: dict[str, Array], stats: Mapping[str, Any], microbatches: int, loss: LossConfig
    ) -> dict[str, Array]:
        return objective.balance_experts(state, stats, loss)

    def most_chunks(self, loss: LossConfig) -> int:
        """A head is about as much work as a block, and there is one after each depth of multi-token prediction."""
        blocks = self.block_count(loss)
        heads = 1 + blocks - self.num_hidden_layers
        return blocks + heads

    def attention_flops(self, seq_len: int, loss: LossConfig) -> float:
        layers = (min(block, self.num_hidden_layers) for block in range(self.block_count(loss)))
        return sum(mean_keys(seq_len, self.window(layer)) for layer in layers) * self.flops_per_key()

    def max_positions(self) -> int:
        """RoPE's scaling lengthens the context, whether or not `max_position_embeddings` was raised with it."""
        rope = self.rope_parameters
        positions = self.max_position_embeddings
        if rope.rope_type in ("default", "llama3"):
            return positions
        original = rope.original_max_position_embeddings if rope.rope_type == "yarn" else None
        return max(positions, int((original or positions) * (rope.factor or 1)))

    def as_trained(self, seq_len: int, loss: LossConfig) -> Self:
        rope = self.rope_parameters
        if seq_len <= self.max_positions() or rope.rope_type == "dynamic":  # Whose frequencies go by the old length.
            return self
        if rope.rope_type in ("yarn", "llama3"):
            original = rope.original_max_position_embeddings or self.max_position_embeddings
            rope = rope.model_copy(update={"original_max_position_embeddings": original})
        return self.model_copy(update={"max_position_embeddings": seq_len, "rope_parameters": rope})

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        sizes = super().sharded_sizes()
        sizes["tensor"] |= self.model_dump(include={"vocab_size", "num_attention_heads", "intermediate_size"})
        return sizes

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {
            "pad_token_id": None,
            "hidden_size": 4 * unit * tensor,
            "intermediate_size": 8 * unit * tensor,
            "num_attention_heads": 2 * tensor,
        }

    # Its names in transformers.

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Joins the rotary settings, old or new, as transformers does, and gathers those for `serving`."""
        old, new = (settings.pop(key, None) or {} for key in ("rope_scaling", "rope_parameters"))
        given = old or new
        if not isinstance(given, dict):
            raise ValueError("rope_scaling and rope_parameters must be objects.")
        rope = {"rope_theta": settings.pop("rope_theta", 1e4)} | {k: v for k, v in given.items() if v is not None}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        rope.pop("finetuned", None)  # Early YaRN models note this of themselves.
        if rope.get("truncate"):
            del rope["truncate"]
        if "partial_rotary_factor" in rope:
            settings["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if settings.get("partial_rotary_factor") == 1 and "partial_rotary_factor" not in cls.model_fields:
            del settings["partial_rotary_factor"]
        if settings.get("hidden_act") == "swish":
            settings["hidden_act"] = "silu"
        serving = {key: settings.pop(key) for key in ServingConfig.model_fields if key in settings}
        return settings | {"rope_parameters": rope, "serving": serving}

    def to_transformers(self) -> dict[str, Any]:
        rope = self.rope_parameters.used()
        if rope["rope_type"] in ("yarn", "llama3"):  # vLLM has no default for it, and llama.cpp's is not the model's.
            rope.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        # Loaders from before transformers 5 know only these two, and would silently take a theta of 10,000.
        old_rope: dict[str, Any] = {"rope_theta": rope["rope_theta"]}
        if rope["rope_type"] != "default":
            old_rope["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
            old_rope["rope_scaling"]["type"] = rope["rope_type"]  # Its name in DeepSeek's own code.
        fixed = {"attention_bias": False, "attention_dropout": 0.0, "hidden_act": "silu", "mlp_bias": False}
        names = {"architectures": [self.architecture]} if self.architecture else {}
        fields = super().to_transformers()
        serving = {key: value for key, value in fields.pop("serving").items() if value is not None}
        return fixed | fields | serving | {"rope_parameters": rope} | old_rope | names

    def tensor_name(self, path: str) -> str:
        for pattern, replacement in _RENAMES:
            path = re.sub(pattern, replacement.format(mtp=self.num_hidden_layers), path)
        return super().tensor_name(path)

    def tensor_views(self, stored: Tensors) -> Tensors:
        """`AutoModel` saves no `model.` before its names, and transformers 5 may save experts as two stacks."""
        if not any(name.startswith("model.") for name in stored):
            stored = {name if name.startswith("lm_head.") else f"model.{name}": x for name, x in stored.items()}
        views = {}
        for name, tensor in stored.items():
            fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
            if not fused or len(tensor.shape) != 3:
                views[name] = tensor
                continue
            projections = fused[2].split("_")
            experts = tensor.shape[0]
            rows = tensor.shape[1] // len(projections)
            for expert, (n, projection) in itertools.product(range(experts), enumerate(projections)):
                views[f"{fused[1]}.{expert}.{projection}_proj.weight"] = tensor.rows(expert, n * rows, (n + 1) * rows)
        return views

    def required_tensors(self) -> list[str]:
        return [self.tensor_name(f"layers/{self.num_hidden_layers - 1}/input_layernorm/scale")]

    def copied_tensors(self) -> dict[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.tie_word_embeddings else {}

    def is_unused_tensor(self, name: str, has_tensor: Callable[[str], bool]) -> bool:
        return name.endswith(".rotary_emb.inv_freq")  # Old versions saved the frequencies.

    @pydantic.model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}, outside the vocabulary. Set it to null.")
        return self


class MtpConfig(DecoderConfig):
    """Multi-token prediction (MTP), as in DeepSeek-V3 (arXiv 2412.19437): one more layer, for the token after next."""

    num_nextn_predict_layers: Literal[0, 1] = 0
    mtp_input: MtpInput | None = None  # Our exports say if the layer was not trained as released ones are fed.

    def mtp(self, make: WeightFactory) -> MultiTokenPrediction | None:
        if not self.num_nextn_predict_layers:
            return None
        (block,) = self.blocks(make, range(self.num_hidden_layers, self.num_hidden_layers + 1))
        return MultiTokenPrediction(self.hidden_size, self.rms_norm_eps, block, make)

    def block_count(self, loss: LossConfig) -> int:
        return self.num_hidden_layers + loss.mtp_depths * self.num_nextn_predict_layers

    def for_training(self, seq_len: int, loss: LossConfig) -> Self:
        if self.num_nextn_predict_layers and loss.mtp_depths >= seq_len:
            raise ValueError(f"loss.mtp_depths is {loss.mtp_depths}, which leaves no target. Raise data.seq_len.")
        return super().for_training(seq_len, loss)

    def as_trained(self, seq_len: int, loss: LossConfig) -> Self:
        config = super().as_trained(seq_len, loss)
        if not (self.num_nextn_predict_layers and loss.mtp_weight):
            return config
        return config.model_copy(update={"mtp_input": None if loss.mtp_input == "after_norm" else loss.mtp_input})

    def to_transformers(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_transformers().items() if key != "mtp_input" or value}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "num_mtp_layers" in settings:  # Its name in transformers 5, for some families.
            settings.setdefault("num_nextn_predict_layers", settings.pop("num_mtp_layers"))
        return super().from_transformers(settings)

    def for_tensors(self, has_tensor: Callable[[str], bool]) -> Self:
        """transformers drops the layer when it saves, but keeps the setting."""
        if self.num_nextn_predict_layers and not has_tensor(f"{self._mtp_prefix}eh_proj.weight"):
            return self.model_copy(update={"num_nextn_predict_layers": 0})
        return self

    def copied_tensors(self) -> dict[str, str]:
        """DeepSeek-V3 and GLM-4.5 store the embedding and the head again with that layer."""
        embedding = "model.embed_tokens.weight"
        copies = {
            f"{self._mtp_prefix}embed_tokens.weight": embedding,
            f"{self._mtp_prefix}shared_head.head.weight": embedding if self.tie_word_embeddings else "lm_head.weight",
        }
        return super().copied_tensors() | copies

    def is_unused_tensor(self, name: str, has_tensor: Callable[[str], bool]) -> bool:
        is_turned_off = not self.num_nextn_predict_layers and has_tensor(f"{self._mtp_prefix}eh_proj.weight")
        return (is_turned_off and name.startswith(self._mtp_prefix)) or super().is_unused_tensor(name, has_tensor)

    @property
    def _mtp_prefix(self) -> str:
        return f"model.layers.{self.num_hidden_layers}."


def mean_keys(seq_len: int, most: int | None) -> float:
    """The keys that a query reads, if none reads more than `most`. The first queries have fewer."""
    most = min(most or seq_len, seq_len)
    return most - most * (most - 1) / (2 * seq_len)


@jax.jit(static_argnums=(0, 1, 2, 3, 4))
def _make_block(
    config: DecoderConfig, axes: MeshAxes, has_indexer: bool, has_experts: bool, window: int | None, key: Key[Array, ""]
) -> Block:
    """Traced once for all blocks of a kind."""
    make = WeightFactory(config.initializer_range, nnx.Rngs(key), axes)
    mlp = config.experts(make) if has_experts else GatedMlp(config.hidden_size, config.intermediate_size, make)
    return Block(config.hidden_size, config.rms_norm_eps, config.attention(make, has_indexer, window), mlp)
