"""The settings of each kind of mixture of experts."""

import math
from typing import Annotated, Any, Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxmuon.models.decoder.config import DecoderConfig
from jaxmuon.models.layers.experts.moe import MixtureOfExperts, Router
from jaxmuon.models.layers.factory import WeightFactory
from jaxmuon.models.limits import MAX_LAYERS, ExpertCount, Gain, SharedExpertCount, Width


class SigmoidExpertsConfig(DecoderConfig):
    """DeepSeek-V3's: sigmoid scores, a balancing bias, groups and shared experts, after a few dense layers."""

    first_k_dense_replace: NonNegativeInt
    n_routed_experts: ExpertCount
    num_experts_per_tok: ExpertCount
    moe_intermediate_size: Width
    n_shared_experts: SharedExpertCount = 1
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Gain = 2.5

    def has_experts(self, layer: int) -> bool:
        return layer >= min(self.first_k_dense_replace, self.num_hidden_layers)

    def experts(self, make: WeightFactory) -> MixtureOfExperts:
        router = Router(
            hidden=self.hidden_size,
            experts=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            gain=self.routed_scaling_factor,
            groups=self.n_group,
            chosen_groups=self.topk_group,
            make=make,
        )
        width = self.moe_intermediate_size
        shared = self.n_shared_experts
        return MixtureOfExperts(hidden=self.hidden_size, width=width, shared=shared, router=router, make=make)

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        sizes = super().sharded_sizes()
        sizes["tensor"]["moe_intermediate_size"] = self.moe_intermediate_size  # For the shared experts.
        sizes["expert"]["n_routed_experts"] = self.n_routed_experts
        return sizes

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {
            "first_k_dense_replace": 1,
            "n_routed_experts": math.lcm(8, expert),
            "num_experts_per_tok": 2,
            "moe_intermediate_size": unit * tensor,
            "n_group": 1,
            "topk_group": 1,
        }

    def to_transformers(self) -> dict[str, Any]:
        # transformers needs none of these, but without them vLLM routes by softmax.
        return super().to_transformers() | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

    @pydantic.model_validator(mode="after")
    def _check_groups(self) -> Self:
        experts = self.n_routed_experts
        groups = self.n_group
        if experts % groups or (groups > 1 and experts < 2 * groups):
            raise ValueError(
                f"n_routed_experts is {experts}, which does not divide into n_group = {groups} groups of two or more. "
                f"Set it to {groups * max(math.ceil(experts / groups), 2)}."
            )
        if self.topk_group > groups:
            raise ValueError(f"topk_group is {self.topk_group}, more than n_group. Set it to {groups}.")
        _check_chosen(self.num_experts_per_tok, experts // groups * self.topk_group)
        return self


class ListedExpertsConfig(SigmoidExpertsConfig):
    """The same, in a family for which transformers lists each layer's kind, and goes by that list."""

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        types = settings.get("mlp_layer_types")
        if isinstance(types, list):  # One with a dense layer further on is refused later.
            settings["first_k_dense_replace"] = types.index("sparse") if "sparse" in types else len(types)
        return super().from_transformers(settings)

    def to_transformers(self) -> dict[str, Any]:
        types = ["sparse" if self.has_experts(layer) else "dense" for layer in range(self.num_hidden_layers)]
        return super().to_transformers() | {"mlp_layer_types": types}


class SoftmaxExpertsConfig(DecoderConfig):
    """Qwen3's: softmax scores, and no bias or shared expert."""

    num_experts: ExpertCount
    num_experts_per_tok: ExpertCount
    moe_intermediate_size: Width
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: Annotated[tuple[NonNegativeInt, ...], pydantic.Field(max_length=MAX_LAYERS)] = ()

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    def experts(self, make: WeightFactory) -> MixtureOfExperts:
        hidden = self.hidden_size
        width = self.moe_intermediate_size
        router = Router(
            hidden=hidden,
            experts=self.num_experts,
            chosen=self.num_experts_per_tok,
            scoring="softmax",
            normalize=self.norm_topk_prob,
            make=make,
        )
        return MixtureOfExperts(hidden=hidden, width=width, shared=0, router=router, make=make)

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        sizes = super().sharded_sizes()
        sizes["expert"]["num_experts"] = self.num_experts
        return sizes

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        sizes = {"num_experts": math.lcm(8, expert), "num_experts_per_tok": 2, "moe_intermediate_size": unit}
        return super().small_sizes(unit, tensor, expert) | sizes | {"decoder_sparse_step": 1, "mlp_only_layers": []}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "num_local_experts" in settings:  # transformers 5 saves it under this name.
            settings.setdefault("num_experts", settings.pop("num_local_experts"))
        return super().from_transformers(settings) | {"mlp_only_layers": settings.get("mlp_only_layers") or []}

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> Self:
        _check_chosen(self.num_experts_per_tok, self.num_experts)
        return self


def _check_chosen(chosen: int, eligible: int) -> None:
    if chosen > eligible:
        raise ValueError(
            f"num_experts_per_tok is {chosen}, but a token has {eligible} experts to choose from. Set it to "
            f"{eligible} or fewer."
        )
