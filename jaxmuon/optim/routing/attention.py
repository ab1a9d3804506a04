"""Attention's projections, which often have an axis for heads. All heads together are one matrix."""

import re
from typing import NamedTuple

from jaxmuon.optim.routing.weight import STACK, Shape, Unclear, Weight, perhaps_a_stack
from jaxmuon.optim.rules import Muon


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
)
_LINEN_ATTENTION = re.compile(r"MultiHead(DotProduct)?Attention_\d+/$")
_ANY_ATTENTION = re.compile(r"attn|attention|/o_proj/", re.IGNORECASE)
_LARGEST_HEAD = 512

_INTO_HEADS = Muon(in_axes=-3, out_axes=(-2, -1))  # [features, heads, head size]
_FROM_HEADS = Muon(in_axes=(-3, -2), out_axes=-1)  # [heads, head size, features]
_HEADS_FIRST = Muon(in_axes=-2, out_axes=(-3, -1))  # [heads, features, head size]
# Gemma's. A further first axis tells q, k and v apart, so each is a matrix of its own.
_EINSUMS = {
    "q_einsum": _HEADS_FIRST,
    "kv_einsum": _HEADS_FIRST,
    "qkv_einsum": _HEADS_FIRST,
    "attn_vec_einsum": _FROM_HEADS,
}


def attention_rule(weight: Weight) -> Muon | Unclear | None:
    """The rule for a leaf of rank 3 or more that is named as a projection of attention, and None for any other."""
    if rule := _by_axis_names(weight):
        return rule
    if weight.layer in _EINSUMS and weight.name in ("kernel", "w"):
        return _EINSUMS[weight.layer]
    families = [names for names in _NAMES if weight.layer in names]
    if weight.name != "kernel" or not families:
        return None
    is_out = weight.layer == families[0].out
    if _is_scanned_second(weight, families):
        rule = Muon(in_axes=(0, 2)) if is_out else Muon(in_axes=0, out_axes=(2, 3))
        return Unclear(((rule, "a projection with an axis for heads, scanned along its second axis"),))
    with_heads, has_heads = _FROM_HEADS if is_out else _INTO_HEADS, _has_heads(weight, families)
    if has_heads is None:
        reading = with_heads, "a projection with an axis for heads"
        is_only_an_output = weight.layer == "out" and len(weight.shape) == 3 and not _is_in_attention(weight)
        return perhaps_a_stack(reading) if is_only_an_output else Unclear((reading, (Muon(), STACK)))
    return with_heads if has_heads else None


def _by_axis_names(weight: Weight) -> Muon | None:
    """Flax's logical names, as in `("embed", "heads", "kv")`."""
    names = weight.axis_names
    if len(names) != 3 or None in names or names.count("embed") != 1:
        return None
    features = names.index("embed")
    heads = 1 if features == 0 else 0
    return (_INTO_HEADS, _HEADS_FIRST, _FROM_HEADS)[features] if str(names[heads]).endswith("heads") else None


def _is_in_attention(weight: Weight) -> bool:
    return bool(_ANY_ATTENTION.search(f"/{weight.path}"))


def _query_and_out(weight: Weight, families: list[_Names]) -> tuple[Shape, Shape] | None:
    """The shapes of those two projections of its attention, if both are in the tree."""
    module = weight.path.removesuffix(f"{weight.layer}/kernel")
    for names in families:
        query, out = (weight.neighbour(f"{module}{layer}/kernel") for layer in (names.query, names.out))
        if query and out:
            return query, out
    return None


def _is_scanned_second(weight: Weight, families: list[_Names]) -> bool:
    """As in MaxText: a query `[features, layers, heads, size]`, and an output `[heads, layers, size, features]`."""
    if not (pair := _query_and_out(weight, families)):
        return False
    query, out = pair
    return len(query) == len(out) == len(weight.shape) == 4 and query[0] != out[0] and query[1] == out[1]


def _has_heads(weight: Weight, families: list[_Names]) -> bool | None:
    """Tells attention from scanned dense layers of the same names. None if nothing does."""
    if _LINEN_ATTENTION.search(weight.path.removesuffix(f"{weight.layer}/kernel")):
        return True
    if pair := _query_and_out(weight, families):
        query, out = pair
        if len(query) < 3 or query[-2:] != out[-3:-1]:  # With heads, both have (heads, head size).
            return False
        return None if len(query) == 3 and query[0] == query[1] else True
    *stack, n_in, n_out = weight.shape
    is_out = weight.layer == families[0].out
    if weight.bias == (*stack, n_out) and (is_out or stack[-1] != n_in):  # One for each matrix of a stack.
        return False
    return _output_has_heads(weight.shape, _is_in_attention(weight)) if is_out else _input_has_heads(weight.shape)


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
