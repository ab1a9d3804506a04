"""Qwen2 and Qwen2.5, and Qwen3 with and without experts."""

from typing import Any, Literal, Self

import pydantic

from jaxmuon.models.decoder.attention import GroupedAttentionConfig
from jaxmuon.models.decoder.experts import SoftmaxExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import MAX_LAYERS, HeadWidth, Length


class QwenConfig(GroupedAttentionConfig):
    """Releases name a sliding window, which counts only under `use_sliding_window`."""

    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None  # By default, all slide.

    def window(self, layer: int) -> int | None:
        slides = self.use_sliding_window and (not self.layer_types or self.layer_types[layer] == "sliding_attention")
        return self.sliding_window if slides else None

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {
            "use_sliding_window": False,
            "sliding_window": None,
            "layer_types": None,
        }

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        types = settings.pop("layer_types", None)
        if not (settings.pop("use_sliding_window", False) and settings.get("sliding_window", 4096)):
            settings.pop("sliding_window", None)
            return super().from_transformers(settings | ({"layer_types": types} if types else {}))
        return super().from_transformers(settings) | {
            "use_sliding_window": True,
            "sliding_window": settings.get("sliding_window", 4096),
            "layer_types": cls._layer_types(types, settings),
        }

    @classmethod
    def _layer_types(cls, given: Any, settings: dict[str, Any]) -> Any:
        """Unless they are given, the layers from `max_window_layers` on slide."""
        layers = settings.get("num_hidden_layers")
        first = settings.get("max_window_layers", 28)
        if given is not None:
            return given
        if not (isinstance(layers, int) and isinstance(first, int)):
            raise ValueError("max_window_layers and num_hidden_layers must be integers.")
        return ["full_attention" if n < first else "sliding_attention" for n in range(min(layers, MAX_LAYERS))]

    def to_transformers(self) -> dict[str, Any]:
        settings = super().to_transformers()
        slides = [self.window(layer) is not None for layer in range(self.num_hidden_layers)]
        if not any(slides):
            del settings["sliding_window"], settings["layer_types"]
            return settings | {"use_sliding_window": False}
        types = ["sliding_attention" if own else "full_attention" for own in slides]
        return settings | {"layer_types": types, "max_window_layers": slides.index(True)}

    @pydantic.model_validator(mode="after")
    def _check_window(self) -> Self:
        types = self.layer_types
        layers = self.num_hidden_layers
        if types is not None and len(types) != layers:
            raise ValueError(f"layer_types has {len(types)} entries, but num_hidden_layers is {layers}.")
        if not self.use_sliding_window and ("sliding_attention" in (types or ()) or self.sliding_window):
            raise ValueError("sliding_window or layer_types is set, but use_sliding_window is false. Set it to true.")
        if self.use_sliding_window and not self.sliding_window:
            raise ValueError("use_sliding_window is true, but sliding_window is null. Set it, such as to 4096.")
        return self


@register
class Qwen2Config(QwenConfig):
    """Llama with biases on queries, keys and values."""

    architecture = "Qwen2ForCausalLM"

    model_type: Literal["qwen2"] = "qwen2"

    def attention_options(self) -> dict[str, Any]:
        return {"bias": True}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings.pop("attention_bias", None)  # transformers ignores it.
        return super().from_transformers(settings)

    def to_transformers(self) -> dict[str, Any]:
        return super().to_transformers() | {"attention_bias": True}


@register
class Qwen3Config(QwenConfig):
    """Llama with QK-norm."""

    architecture = "Qwen3ForCausalLM"

    model_type: Literal["qwen3"] = "qwen3"
    head_dim: HeadWidth | None = 128

    def attention_options(self) -> dict[str, Any]:
        return {"qk_norm_eps": self.rms_norm_eps}


@register
class Qwen3MoeConfig(SoftmaxExpertsConfig, QwenConfig):
    """Qwen3 with softmax experts."""

    architecture = "Qwen3MoeForCausalLM"

    model_type: Literal["qwen3_moe"] = "qwen3_moe"
    layer_types: None = None  # In transformers, all its layers slide or none does.

    @classmethod
    def _layer_types(cls, given: Any, settings: dict[str, Any]) -> None:
        return None

    def attention_options(self) -> dict[str, Any]:
        return {"qk_norm_eps": self.rms_norm_eps}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        # Qwen3-Coder spells out what is true of the whole family.
        for key, value in {"shared_expert_intermediate_size": 0, "use_qk_norm": True}.items():
            if settings.get(key) == value:
                del settings[key]
        return super().from_transformers(settings)
