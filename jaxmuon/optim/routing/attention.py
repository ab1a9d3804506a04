"""Attention's projections, which often have an axis for heads. All heads together are one matrix."""

import re
from typing import NamedTuple

from jaxmuon.optim.base.rules import Muon
from jaxmuon.optim.routing.unclear import STACK, Unclear, one_of
from jaxmuon.optim.routing.weight import Model, Shape, Weight


class _Names(NamedTuple):
    """What one library calls the four projections."""

    query: str
    key: str
    value: str
    out: str


_NAMES = (
    _Names("query", "key", "value", "out"),
    _Names("q_proj", "k_proj", "v_proj", "o_proj"),
    _Names("q_proj", "k_proj", "v_proj", "out_proj"),
    _Names("wq", "wk", "wv", "wo"),
    _Names("q", "k", "v", "o"),
)
_LINEN_ATTENTION = re.compile(r"MultiHead(DotProduct)?Attention_\d+")
_LARGEST_HEAD = 512

_INTO_HEADS = Muon(in_axes=-3, out_axes=(-2, -1))  # [features, heads, head size]
_FROM_HEADS = Muon(in_axes=(-3, -2), out_axes=-1)  # [heads, head size, features]
_HEADS_FIRST = Muon(in_axes=-2, out_axes=(-3, -1))  # [heads, features, head size]
_WITH_HEADS = "a projection with an axis for heads"
# Gemma's. A further first axis tells q, k and v apart, so each is a matrix of its own.
_EINSUMS = {
    "q_einsum": _HEADS_FIRST,
    "k_einsum": _HEADS_FIRST,
    "kv_einsum": _HEADS_FIRST,
    "qkv_einsum": _HEADS_FIRST,
    "attn_vec_einsum": _FROM_HEADS,
}


def attention_rule(weight: Weight, model: Model) -> Muon | Unclear | None:
    """The rule for a leaf of rank 3 or more that is a projection of attention with heads, and None for any other."""
    rule = _by_axis_names(weight)
    if rule:
        return rule
    if weight.is_adapter or weight.name == "weight":
        return None
    if weight.layer in _EINSUMS:
        return _EINSUMS[weight.layer]
    families = [names for names in _NAMES if weight.layer in names]
    if weight.layer == "wo" and not weight.is_in_attention and not _query_and_out(weight, model, families):
        return None  # T5 and MaxText also call a feed-forward network's output so.
    if not families:
        return _under_another_name(weight, model)
    is_out = weight.layer == families[0].out
    if _is_scanned_second(weight, model, families):
        rule = Muon(in_axes=(0, 2)) if is_out else Muon(in_axes=0, out_axes=(2, 3))
        return one_of((rule, f"{_WITH_HEADS}, scanned along its second axis"))
    with_heads = _FROM_HEADS if is_out else _INTO_HEADS
    has_heads = _has_heads(weight, model, families)
    if has_heads is None:
        return one_of((with_heads, _WITH_HEADS), STACK)
    return with_heads if has_heads else None


def _by_axis_names(weight: Weight) -> Muon | None:
    """Flax's logical names, as in `("embed", "heads", "kv")`."""
    names = weight.axis_names
    if len(names) != 3 or None in names:
        return None
    first, second, third = map(str, names)
    if second.endswith("heads") and third != "embed":
        return _INTO_HEADS
    if first.endswith("heads") and "embed" in (second, third):
        return _HEADS_FIRST if second == "embed" else _FROM_HEADS
    return None


def _under_another_name(weight: Weight, model: Model) -> Muon | Unclear | None:
    """Such as latent attention's `wkv_b`. It is no stack of layers if a plain matrix lies beside it."""
    if len(weight.shape) != 3 or not weight.is_in_attention or "expert" in weight.path.lower():
        return None
    features, heads, head_size = weight.shape
    if not _is_one_layer(weight, model):
        return one_of((_INTO_HEADS, _WITH_HEADS), STACK) if features > heads and model.bias(weight) is None else None
    if "conv" in weight.layer.lower():
        return None
    if features > heads and head_size <= max(features, _LARGEST_HEAD):
        return _INTO_HEADS
    return one_of((_FROM_HEADS, "[heads, size, out]"), (_INTO_HEADS, "[in, heads, size]"), STACK)


def _is_one_layer(weight: Weight, model: Model) -> bool:
    """Whether it is known that none of its own axes counts layers."""
    return weight.is_scanned or any(len(x.leaf_shape) == 2 for x in model.siblings(weight))


def _query_and_out(weight: Weight, model: Model, families: list[_Names]) -> tuple[Shape, Shape] | None:
    """The shapes of those two projections of its attention, if both are in the tree."""
    shapes = {x.layer: x.shape for x in (weight, *model.siblings(weight)) if x.is_scanned == weight.is_scanned}
    for names in families:
        if names.query in shapes and names.out in shapes:
            return shapes[names.query], shapes[names.out]
    return None


def _is_scanned_second(weight: Weight, model: Model, families: list[_Names]) -> bool:
    """As in MaxText: a query `[features, layers, heads, size]`, and an output `[heads, layers, size, features]`."""
    pair = _query_and_out(weight, model, families)
    if not pair:
        return False
    query, out = pair
    return len(query) == len(out) == len(weight.shape) == 4 and query[0] != out[0] and query[1] == out[1]


def _has_heads(weight: Weight, model: Model, families: list[_Names]) -> bool | None:
    """Tells attention from scanned dense layers of the same names. None if nothing does."""
    if weight.parent and _LINEN_ATTENTION.search(weight.parent[-1]):
        return True
    is_one_layer = weight.is_in_attention and _is_one_layer(weight, model)
    pair = _query_and_out(weight, model, families)
    if pair:
        has_heads = _pair_has_heads(*pair)
        return True if has_heads is None and is_one_layer else has_heads
    if is_one_layer:
        return True
    *stack, n_in, n_out = weight.shape
    is_out = weight.layer == families[0].out
    if model.bias(weight) == (*stack, n_out) and (is_out or stack[-1] != n_in):  # One for each matrix of a stack.
        return False
    if is_out:
        return _output_has_heads(weight.shape, weight.is_in_attention or weight.layer == "o_proj")
    return _input_has_heads(weight.shape)


def _pair_has_heads(query: Shape, out: Shape) -> bool | None:
    """With heads, they are `[features, heads, size]` and `[heads, size, features]`. The two sizes may differ."""
    if min(len(query), len(out)) < 3 or query[-2] != out[-3]:
        return False
    if query[-1] != out[-2] and query[-3] != out[-1]:
        return False
    return None if len(query) == 3 and query[0] == query[1] else True


def _input_has_heads(shape: Shape) -> bool | None:
    """A model has more features than heads, and fewer layers than features."""
    features, heads, head_size = shape[-3:]
    if features < heads:
        return False
    return True if features > heads and 2 * features >= heads * head_size else None


def _output_has_heads(shape: Shape, in_attention: bool) -> bool | None:
    """A head is narrower than the model, and heads usually add up to its width."""
    heads, head_size, features = shape[-3:]
    if head_size >= features or head_size > _LARGEST_HEAD:
        return False
    return True if in_attention and heads * head_size == features else None
