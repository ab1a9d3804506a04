"""`auto_rules`: which leaves are hidden matrices, and along which axes."""

import dataclasses
import posixpath
import re
from collections.abc import Collection
from typing import Literal

from jaxmuon.optim.checks import check_flag
from jaxmuon.optim.routing import convolutions
from jaxmuon.optim.routing.attention import attention_rule
from jaxmuon.optim.routing.weight import STACK, Unclear, Weight, perhaps_a_stack
from jaxmuon.optim.rules import AdamW, Muon, Rule

Layout = Literal["in_out", "out_in"]

# Slashes keep "head" from matching MultiHeadDotProductAttention.
_USUAL_EXCLUDES = ("embed", "/wte/", "/wpe/", "/head/", "lm_head", "/classifier/", "logits", "logitdense", "router")
_NON_MATRICES = re.compile(r"embedding|scale|bias|cls|(cls|class|mask|reg|register|dist)_tokens?")
_LINEAR_MAPS = ("kernel", "weight", "w")
_NORM = re.compile(r"norm_?\d*$|^ln(_|\d|$)", re.IGNORECASE)
_TRANSPOSED = Muon(in_axes=-1, out_axes=-2)
_CHANNELS_FIRST = "a convolution [out, in, *window]"
_CHANNELS_LAST = "a convolution [*window, in, out]"
_MOST_LAYERS_PER_INPUT = 4  # Beyond this, the first axis of a kernel is more likely its input than its layers.
_FEWEST_FEATURES = 64  # From here on, such a first axis is almost surely no count of layers.
_NARROW_STACKS = re.compile(r"lora|adapter|expert|moe", re.IGNORECASE)  # These have many matrices with few inputs.
_FEWEST_INPUTS = 32  # A last axis as long as this is no window.


@dataclasses.dataclass(frozen=True)
class AutoRules:
    """What `auto_rules` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule."""

    exclude: tuple[str, ...]
    layout: Layout = "in_out"
    normuon: bool = False

    def rule(self, weight: Weight) -> Rule | Unclear:
        if len(weight.shape) < 2 or self.excludes(weight.path):
            return AdamW()
        found = _in_out_rule(weight) if self.layout == "in_out" else _out_in_rule(weight)
        if isinstance(found, Unclear):
            readings = tuple((self._for_leaf(rule, weight), meaning) for rule, meaning in found.readings)
            return dataclasses.replace(found, readings=readings)
        return self._for_leaf(found, weight)

    def excludes(self, path: str) -> bool:
        """Whether its name alone gives a leaf AdamW."""
        is_listed = any(text.lower() in f"/{path.lower()}/" for text in self.exclude)
        return is_listed or bool(_NON_MATRICES.fullmatch(posixpath.basename(path)))

    def _for_leaf(self, rule: Rule, weight: Weight) -> Rule:
        return dataclasses.replace(weight.on_leaf(rule), normuon=self.normuon) if isinstance(rule, Muon) else rule


def auto_rules(
    exclude: Collection[str] = _USUAL_EXCLUDES, *, layout: Layout = "in_out", normuon: bool = False
) -> AutoRules:
    """Gives Muon to hidden matrices and stacks of them, and AdamW to the rest.

    AdamW goes to vectors of any rank, class tokens, depthwise kernels, Flax's `embedding`, `scale` and `bias` leaves,
    and excluded paths. It knows the axes of convolutions, of Flax's attention and of Gemma's einsums, and finds a
    scanned axis by its name in Flax's metadata. Leaves whose axes are unclear get one error or warning, with
    rules to copy.

    Args:
        exclude: Strings to look for in `/path/`, in any letter case. By default, the usual names of embeddings,
            heads and routers.
        layout: `in_out` for Flax's matrices `[in, out]` and convolutions `[*window, in, out]`. `out_in` for
            Equinox's `[out, in]` and `[out, in, *window]`.
        normuon: Whether the Muon rules are NorMuon's.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"bias": jnp.zeros(4), "gate": jnp.zeros((4, 2)), "up": jnp.zeros((4, 8))}
        >>> rules = jaxmuon.resolve(jaxmuon.auto_rules(exclude=["gate"]), params)
        >>> {path: type(rule).__name__ for path, rule in rules.items()}
        {'bias': 'AdamW', 'gate': 'AdamW', 'up': 'Muon'}
        >>> print(jaxmuon.resolve(jaxmuon.auto_rules(layout="out_in"), params)["up"])
        Muon(in_axes=-1, out_axes=-2)
    """
    strings = (exclude,) if isinstance(exclude, str) else exclude
    if not isinstance(strings, list | tuple | set | frozenset) or not all(isinstance(text, str) for text in strings):
        raise ValueError("exclude must be a list of strings. As an option, write auto_rules() with its parentheses.")
    if layout not in ("in_out", "out_in"):
        raise ValueError(f"layout must be 'in_out' or 'out_in', but is {layout!r}.")
    check_flag("normuon", normuon)
    return AutoRules(tuple(strings), layout, normuon)


AUTO_RULES = auto_rules()


def _in_out_rule(weight: Weight) -> Rule | Unclear:
    rank = len(weight.shape)
    if rank == 2:
        is_row_vector = weight.shape[0] == 1 and not _is_linear_map(weight)
        return AdamW() if is_row_vector else Muon()
    if convolutions.is_channels_first(weight):
        meaning = f'{_CHANNELS_FIRST} (for a whole Equinox model, write "*": auto_rules(layout="out_in"))'
        convolution = convolutions.channels_first_rule(weight), meaning
        return (
            perhaps_a_stack(convolution)
            if convolutions.could_be_a_stack(weight)
            else Unclear((convolution, (Muon(), STACK)))
        )
    if rule := attention_rule(weight):
        return rule
    if _holds_vectors(weight):
        return AdamW()
    if convolutions.is_channels_last(weight):
        rule = convolutions.channels_last(rank)
        return perhaps_a_stack((rule, _CHANNELS_LAST)) if convolutions.could_be_a_stack(weight) else rule
    return Muon() if rank == 3 and _is_stack(weight) else _unclear_in_out(weight)


def _is_linear_map(weight: Weight) -> bool:
    return weight.name in _LINEAR_MAPS or weight.name.lower().startswith("lora")


def _holds_vectors(weight: Weight) -> bool:
    """A class token `[1, 1, width]`, a gain `[channels, 1, 1]` or a depthwise kernel `[*window, 1, channels]`."""
    if _is_linear_map(weight):
        return "lora" not in weight.path.lower() and convolutions.is_depthwise(weight)
    return 1 in weight.shape[-2:]


def _is_stack(weight: Weight) -> bool:
    """Whether a leaf of rank 3 is a stack of matrices, and not a `DenseGeneral` or scanned along its second axis."""
    if weight.name != "kernel":
        return True
    count, n_in, n_out = weight.shape
    if weight.bias is not None:
        return weight.bias in ((count, n_out), (count, 1, n_out))
    has_few_layers = count < _MOST_LAYERS_PER_INPUT * n_in or bool(_NARROW_STACKS.search(weight.path))
    return has_few_layers and not weight.layer.startswith("DenseGeneral")


def _unclear_in_out(weight: Weight) -> Unclear:
    shape, rank = weight.shape, len(weight.shape)
    stack, flattened = (Muon(), STACK), (convolutions.channels_last(rank), _CHANNELS_LAST)
    if weight.name == "weight":
        return Unclear((stack, (convolutions.channels_first(rank), _CHANNELS_FIRST)))
    if rank > 3:
        looks_like_window = len(set(shape[:-2])) == 1 or weight.bias == shape[-1:]
        return Unclear((flattened, stack) if looks_like_window else (stack, flattened))
    two_outputs = Muon(in_axes=0, out_axes=(1, 2)), "[in, heads, size]"
    scanned_second = Muon(in_axes=0, out_axes=2), "[in, layers, out]"
    if weight.bias == shape[-1:]:
        return Unclear(((flattened[0], "[heads, size, out] or a convolution"), stack))
    if weight.bias == (shape[2], shape[1]):
        return Unclear((scanned_second, two_outputs, stack))
    if weight.bias is None and shape[0] < _FEWEST_FEATURES and not weight.layer.startswith("DenseGeneral"):
        return perhaps_a_stack(two_outputs, scanned_second, flattened)
    return Unclear((two_outputs, scanned_second, flattened, stack))


def _out_in_rule(weight: Weight) -> Rule | Unclear:
    shape, rank = weight.shape, len(weight.shape)
    if weight.name == "weight" and _NORM.search(weight.layer):  # Equinox's name for a gain, which a stack gives rank 2.
        return AdamW()
    if rank > 2 and convolutions.is_channels_first(weight) and not convolutions.could_be_a_stack(weight):
        return convolutions.channels_first_rule(weight)
    if weight.name != "weight" and 1 in shape[-2:]:
        return AdamW()
    is_stack = weight.bias == shape[:-1] or (rank == 3 and (weight.name != "weight" or shape[-1] >= _FEWEST_INPUTS))
    if rank == 2 or is_stack:
        return _TRANSPOSED
    return Unclear(((_TRANSPOSED, STACK), (convolutions.channels_first(rank), _CHANNELS_FIRST)))
