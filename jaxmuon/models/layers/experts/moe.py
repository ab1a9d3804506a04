"""A mixture of experts (MoE) that drops no token."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxmuon.models.layers.adapter import Adapter
from jaxmuon.models.layers.experts.dispatch import ExpertWeights, mix_experts
from jaxmuon.models.layers.factory import ZEROS, Hidden, WeightFactory
from jaxmuon.models.layers.mlp import GatedMlp
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.experts.tiles import ExpertMatrices
from jaxmuon.models.ops.recompute import CHOICE, NARROW, named
from jaxmuon.models.ops.stripes import sum_over_stripes
from jaxmuon.models.weights import declare, is_in_stack

__all__ = ["Router"]

_TINY = 1e-20  # Keeps a sum of sigmoids that all underflow from dividing by zero.


class ExpertBias(nnx.Variable):
    """Steers the choice of experts. It has no gradient: `update_expert_bias` moves it."""


class Routing(NamedTuple):
    """Each token's experts and their gates, and how evenly the tokens fall."""

    experts: Int[Array, "batch shard chosen"]
    gates: Float[Array, "batch shard chosen"]
    load: Int[Array, " experts"]
    balance_loss: Float[Array, ""]


class Router(nnx.Module):
    """Chooses each token's experts, in float32.

    Args:
        hidden: The width of the input.
        experts: Their number.
        chosen: How many a token gets.
        scoring: `"sigmoid"` is DeepSeek-V3's (arXiv 2412.19437), with a bias that balances the load.
        normalize: Whether a token's gates are divided by their sum.
        gain: A factor on the gates.
        groups: The experts form so many groups,
        chosen_groups: and a token chooses within this many, ranked by the sum of their two best scores.
        make: Makes the weights.
    """

    def __init__(
        self,
        *,
        hidden: int,
        experts: int,
        chosen: int,
        scoring: Literal["sigmoid", "softmax"],
        normalize: bool,
        gain: float = 1.0,
        groups: int = 1,
        chosen_groups: int = 1,
        make: WeightFactory,
    ) -> None:
        self.experts = experts
        self.chosen = chosen
        self.scoring = scoring
        self.normalize = normalize
        self.gain = gain
        self.groups = groups
        self.chosen_groups = chosen_groups
        self.axes = make.axes
        self.kernel = make.param(hidden, experts, float32=True, rule="adamw")
        if scoring == "sigmoid":
            self.bias = ExpertBias(jnp.zeros(experts, jnp.float32), **declare(initializer=ZEROS))

    def __call__(self, x: Hidden, documents: Documents | None = None) -> Routing:
        logits = named(NARROW, jnp.matmul(x.astype(jnp.float32), self.kernel[...], precision="highest"))
        if self.scoring == "sigmoid":
            affinity = jax.nn.sigmoid(logits)
            preference = jax.lax.stop_gradient(affinity) + self.bias[...]
        else:
            affinity = jax.nn.softmax(logits)
            preference = jax.lax.stop_gradient(affinity)
        _, experts = jax.lax.top_k(self._within_best_groups(preference), self.chosen)
        experts = named(CHOICE, experts)
        gates = jnp.take_along_axis(affinity, experts, axis=-1)
        if self.normalize:
            gates = gates / (gates.sum(-1, keepdims=True) + _TINY)
        choices = jax.nn.one_hot(experts, self.experts, dtype=jnp.int32)
        shares = affinity / (affinity.sum(-1, keepdims=True) + _TINY)
        if documents is not None:
            return Routing(experts, self.gain * gates, *self._balance_documents(choices.sum(2), shares, documents))
        # The balance loss is over each whole sequence, of which this device may hold a shard. It is linear in the
        # shares, so the pipeline's mean over the stripes completes it.
        load = jax.lax.psum(choices.sum((1, 2)), self.axes.tensor)
        share = jax.lax.pmean(shares.mean(1), self.axes.tensor)
        whole_load = sum_over_stripes(load, self.axes.context)
        return Routing(experts, self.gain * gates, load.sum(0), balance_loss(share, whole_load))

    def _balance_documents(
        self,
        choices: Int[Array, "batch shard experts"],
        shares: Float[Array, "batch shard experts"],
        documents: Documents,
    ) -> tuple[Int[Array, " experts"], Float[Array, ""]]:
        """The load, and the mean over positions of their own document's balance loss. Padding adds to neither."""
        ids = documents.segment_ids
        is_first = ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)
        numbers, is_real = map(self.axes.own_shard, (jnp.cumsum(is_first, axis=1), documents.is_real))
        sum_by_document = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=ids.shape[1]))
        loads = jax.lax.psum(sum_by_document(choices * is_real[..., None], numbers), self.axes.tensor)
        own_load = jnp.take_along_axis(sum_over_stripes(loads, self.axes.context), numbers[..., None], axis=1)
        relative_load = self.experts * own_load / jnp.maximum(own_load.sum(-1, keepdims=True), 1)
        return loads.sum((0, 1)), jax.lax.pmean(jnp.mean(jnp.sum(relative_load * shares, -1)), self.axes.tensor)

    def _within_best_groups(self, scores: Float[Array, "*batch experts"]) -> Float[Array, "*batch experts"]:
        if self.chosen_groups == self.groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], self.groups, -1)
        two_best, _ = jax.lax.top_k(grouped, 2)
        _, best_groups = jax.lax.top_k(two_best.sum(-1), self.chosen_groups)
        is_best = jax.nn.one_hot(best_groups, self.groups, dtype=bool).any(-2)
        return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Experts(nnx.Module):
    """Gated feed-forward networks, stacked, of which a token uses `chosen`."""

    adapters: Mapping[str, Adapter] = {}  # By the name of their weight.

    def __init__(self, count: int, chosen: int, hidden: int, width: int, make: WeightFactory) -> None:
        declared = {"sharding": PartitionSpec(make.axes.experts), "rule": "muon", "active_share": chosen / count}
        # A weight that the tensor axis repeats needs its gradient summed over that axis, which a sink does not allow.
        declared["in_place"] = set(make.axes.tensor) <= set(make.axes.experts)
        self.axes = make.axes
        self.in_float8 = False
        self.gate_proj = make.param(count, hidden, width, **declared)
        self.up_proj = make.param(count, hidden, width, **declared)
        self.down_proj = make.param(count, width, hidden, **declared)

    def __call__(self, x: Hidden, routing: Routing) -> Hidden:
        rows, experts, gates = (jax.lax.collapse(array, 0, 2) for array in (x, routing.experts, routing.gates))
        values = list(map(self._weight, ExpertWeights._fields))
        weights = ExpertWeights(*map(as_matrices, values))
        mixed, sinks = mix_experts(rows, experts, gates, weights, self.axes, self.in_float8)
        for value, sink in zip(values, sinks, strict=True):
            if is_in_stack(value):
                value.sink = sink
        return mixed.reshape(x.shape)

    def _weight(self, name: str) -> Any:
        value = getattr(self, name).get_value()
        return self.adapters[name].added_to(value) if name in self.adapters else value


def as_matrices(value: Any) -> ExpertMatrices:
    """From an array, or from the pipeline's `InStack`."""
    if is_in_stack(value):
        return ExpertMatrices(value.stack, value.slot, value.sink, value.prepared)
    return ExpertMatrices(jax.lax.stop_gradient(value), jnp.int32(0), value)


class MixtureOfExperts(nnx.Module):
    """The gated sum of the experts that `router` chooses, plus any shared experts, which every token passes."""

    def __init__(self, *, hidden: int, width: int, shared: int, router: Router, make: WeightFactory) -> None:
        self.axes = make.axes
        self.router = router
        self.experts = Experts(router.experts, router.chosen, hidden, width, make)
        self.shared_experts = GatedMlp(hidden, width * shared, make) if shared else None

    @jax.named_scope("experts")
    def __call__(self, x: Hidden, documents: Documents | None = None) -> tuple[Hidden, Routing]:
        routing = self.router(x, documents)
        routed = self.experts(x, routing)
        return routed + self.shared_experts(x) if self.shared_experts else routed, routing


def balance_loss(share: Float[Array, "batch experts"], load: Int[Array, "batch experts"]) -> Float[Array, ""]:
    """The sequence-wise balance loss of DeepSeek-V3 (arXiv 2412.19437), which is 1 for an even load."""
    relative_load = load / load.mean(-1, keepdims=True)
    return jnp.mean(jnp.sum(relative_load * share, axis=-1))


def update_expert_bias(
    bias: Float[Array, " experts"], load: Int[Array, " experts"], rate: float
) -> Float[Array, " experts"]:
    """Raises by `rate` the bias of experts that got fewer tokens than the mean, and lowers those that got more."""
    # In integers, since float32 cannot count the 67 million choices of a full-size step.
    floor, remainder = jnp.divmod(load.sum(), len(load))
    is_below = load < floor + (remainder > 0)
    is_above = load > floor
    return bias + rate * (is_below.astype(bias.dtype) - is_above)
