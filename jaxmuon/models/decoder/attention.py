"""The settings of each kind of attention, and of the indexer that makes either sparse."""

from typing import Any, Literal, Self

import pydantic

from jaxmuon.models.decoder.config import DecoderConfig, mean_keys
from jaxmuon.models.layers.factory import WeightFactory
from jaxmuon.models.layers.grouped_attention import GroupedAttention
from jaxmuon.models.layers.indexer import Indexer
from jaxmuon.models.layers.latent_attention import LatentAttention
from jaxmuon.models.layers.rope import Rope
from jaxmuon.models.limits import MAX_LAYERS, HeadCount, HeadWidth, Length, Width
from jaxmuon.models.settings import LossConfig

IndexerTypes = tuple[Literal["full", "shared"], ...]


class GroupedAttentionConfig(DecoderConfig):
    """Grouped-query attention (GQA), with half-split RoPE."""

    num_key_value_heads: HeadCount | None = None
    head_dim: HeadWidth | None = None

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def attention_options(self) -> dict[str, Any]:
        """A family's choice of the optional arguments of `GroupedAttention`."""
        return {}

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.max_position_embeddings, self.head_size, interleaved=False)

    def attention(self, make: WeightFactory, has_indexer: bool, window: int | None) -> GroupedAttention:
        return GroupedAttention(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            key_value_heads=self.key_value_heads,
            head_size=self.head_size,
            sliding_window=window,
            rope=self.rope(),
            indexer=self.indexer(make, self.hidden_size) if has_indexer else None,
            make=make,
            **self.attention_options(),
        )

    def flops_per_key(self) -> int:
        return 6 * self.num_attention_heads * 2 * self.head_size

    def sent_for_context(self, devices: int, tensor: int) -> float:
        key_heads = max(self.key_value_heads / tensor, devices)
        return 2 * (self.num_attention_heads / tensor + key_heads) * self.head_size * (1 - 1 / devices)

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        sizes = super().sharded_sizes()
        sizes["tensor"]["num_key_value_heads"] = self.key_value_heads
        return sizes

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {"num_key_value_heads": tensor, "head_dim": unit // 2}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return super().from_transformers(_without_layer_types(settings, "full_attention"))

    def to_transformers(self) -> dict[str, Any]:
        return super().to_transformers() | {"num_key_value_heads": self.key_value_heads, "head_dim": self.head_size}

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        heads = self.num_attention_heads
        turned = self.rope().size
        if heads % self.key_value_heads:
            raise ValueError(f"num_key_value_heads is {self.key_value_heads}, which does not divide {heads} heads.")
        if turned % 2 or not turned:
            raise ValueError(f"head_dim is {self.head_size}, of which RoPE would turn {turned}, but it needs pairs.")
        return self


class LatentAttentionConfig(DecoderConfig):
    """Multi-head latent attention (MLA), with interleaved RoPE."""

    q_lora_rank: Width | None
    kv_lora_rank: Width
    qk_nope_head_dim: HeadWidth
    qk_rope_head_dim: HeadWidth
    v_head_dim: HeadWidth

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.max_position_embeddings, self.qk_rope_head_dim, interleaved=True)

    def attention(self, make: WeightFactory, has_indexer: bool, window: int | None) -> LatentAttention:
        return LatentAttention(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            key_value_rank=self.kv_lora_rank,
            nope_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            rope=self.rope(),
            indexer=self.indexer(make, self.q_lora_rank or self.hidden_size) if has_indexer else None,
            make=make,
        )

    def flops_per_key(self) -> int:
        return 6 * self.num_attention_heads * (self.qk_nope_head_dim + self.qk_rope_head_dim + self.v_head_dim)

    def sent_for_context(self, devices: int, tensor: int) -> float:
        return (devices - 1) * (self.kv_lora_rank + self.qk_rope_head_dim)

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {
            "q_lora_rank": unit,
            "kv_lora_rank": unit,
            "qk_nope_head_dim": unit // 2,
            "qk_rope_head_dim": unit // 4,
            "v_head_dim": unit // 2,
        }

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for derived in ("head_dim", "qk_head_dim"):  # transformers overwrites them.
            settings.pop(derived, None)
        return super().from_transformers(settings)

    def to_transformers(self) -> dict[str, Any]:
        return super().to_transformers() | {
            "num_key_value_heads": self.num_attention_heads,
            "head_dim": self.qk_rope_head_dim,
            "qk_head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "rope_interleave": True,
        }

    @pydantic.model_validator(mode="after")
    def _check_pairs(self) -> Self:
        size = self.qk_rope_head_dim
        if size % 2:
            raise ValueError(f"qk_rope_head_dim is {size}, but RoPE needs pairs. Set it to {size + 1}.")
        return self


class IndexerConfig(DecoderConfig):
    """DeepSeek sparse attention (DSA). A layer whose type is `shared` reads the keys that the layer before it read."""

    index_n_heads: HeadCount
    index_head_dim: HeadWidth
    index_topk: Length
    indexer_types: IndexerTypes | None = None

    def has_indexer(self, layer: int) -> bool:
        return self.indexer_types is None or layer == self.num_hidden_layers or self.indexer_types[layer] == "full"

    def indexer_rope(self) -> Rope:
        return self.rope()

    def indexer(self, make: WeightFactory, query_size: int) -> Indexer:
        return Indexer(
            hidden=self.hidden_size,
            query_size=query_size,
            heads=self.index_n_heads,
            head_size=self.index_head_dim,
            topk=self.index_topk,
            rope=self.indexer_rope(),
            make=make,
        )

    def shared_keys(self) -> int | None:
        return self.index_topk if "shared" in (self.indexer_types or ()) else None

    def for_training(self, seq_len: int, loss: LossConfig) -> Self:
        config = super().for_training(seq_len, loss)
        return config.model_copy(update={"index_topk": seq_len}) if loss.dense_attention else config

    def attention_flops(self, seq_len: int, loss: LossConfig) -> float:
        blocks = self.block_count(loss)
        read_keys = mean_keys(seq_len, self.index_topk)
        earlier_keys = mean_keys(seq_len, None)
        # An indexer scores every earlier key, and learns from those that are read.
        indexer = (2 * earlier_keys + 4 * read_keys) * self.index_n_heads * self.index_head_dim
        indexers = blocks - (self.indexer_types or ()).count("shared")
        return blocks * read_keys * self.flops_per_key() + indexers * indexer

    def sent_for_context(self, devices: int, tensor: int) -> float:
        return (super().sent_for_context(devices, tensor) or 0) + (devices - 1) * self.index_head_dim

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        sizes = super().sharded_sizes()
        sizes["tensor"]["index_n_heads"] = self.index_n_heads
        return sizes

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        sizes = {"index_n_heads": 8 * tensor, "index_head_dim": unit // 2, "index_topk": unit // 4}
        return super().small_sizes(unit, tensor, expert) | sizes | {"indexer_types": None}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Of the three ways to say which layers share, the first that is there counts, as in transformers."""
        types = settings.pop("indexer_types", None)
        pattern = settings.pop("index_topk_pattern", None)
        period = settings.pop("index_topk_freq", 1)
        offset = settings.pop("index_skip_topk_offset", 2)
        if types is None and pattern is not None:
            types = [{"F": "full", "S": "shared"}.get(x, x) for x in pattern] if isinstance(pattern, str) else pattern
        if types is None and period not in (None, 0, 1):
            layers: Any = settings.get("num_hidden_layers")
            if not all(isinstance(number, int) for number in (period, offset, layers)):
                raise ValueError("index_topk_freq, index_skip_topk_offset and num_hidden_layers must be integers.")
            layers = min(layers, MAX_LAYERS)  # A larger number is refused later.
            types = ["shared" if max(layer - offset + 1, 0) % max(period, 1) else "full" for layer in range(layers)]
        if isinstance(types, list) and all(kind == "full" for kind in types):
            types = None
        return super().from_transformers(_without_layer_types(settings, "indexed_attention")) | {"indexer_types": types}

    def to_transformers(self) -> dict[str, Any]:
        types = list(self.indexer_types or ["full"] * self.num_hidden_layers)
        settings = super().to_transformers() | {
            "indexer_types": types,
            "indexer_rope_interleave": self.indexer_rope().interleaved,
        }
        if self.shared_keys():  # Some of vLLM reads this, and not indexer_types.
            settings["index_topk_pattern"] = "".join(kind[0].upper() for kind in types)
        return settings

    @pydantic.model_validator(mode="after")
    def _check_indexer(self) -> Self:
        turned = self.rope().size
        if self.index_head_dim < turned:
            raise ValueError(f"index_head_dim is {self.index_head_dim}, but RoPE turns {turned}. Set it to {turned}.")
        types = self.indexer_types
        layers = self.num_hidden_layers
        if types is not None and len(types) != layers:
            raise ValueError(f"indexer_types has {len(types)} entries, but num_hidden_layers is {layers}.")
        if types and types[0] == "shared":
            raise ValueError("indexer_types begins with shared, but the first layer has none to share. Make it full.")
        return self


def _without_layer_types(settings: dict[str, Any], implemented: str) -> dict[str, Any]:
    types = settings.get("layer_types")
    if isinstance(types, list) and all(kind == implemented for kind in types):
        del settings["layer_types"]
    return settings
