"""Which axes of a hidden weight form its matrices, in either layout."""

import re

from jaxmuon.optim.base.rules import AdamW, Muon, Rule
from jaxmuon.optim.routing import convolutions
from jaxmuon.optim.routing.attention import attention_rule
from jaxmuon.optim.routing.unclear import STACK, Unclear, one_of
from jaxmuon.optim.routing.weight import MATRIX_NAMES, Model, Weight

TRANSPOSED = Muon(in_axes=-1, out_axes=-2)
_OUT_IN_STACK = TRANSPOSED, "a stack of matrices [out, in]"
_CHANNELS_FIRST = "a convolution [out, in, *window]"
_CHANNELS_LAST = "a convolution [*window, in, out]"
_MOST_LAYERS_PER_INPUT = 4  # Beyond this, the first axis of a kernel is more likely its input than its layers.
_FEWEST_FEATURES = 64  # From here on, such a first axis is almost surely no count of layers.
_NARROW_STACKS = re.compile(r"lora|adapter|expert|moe", re.IGNORECASE)  # These have many matrices with few inputs.
_FEWEST_INPUTS = 32  # A last axis as long as this is no window.


def in_out_rule(weight: Weight, model: Model) -> Rule | Unclear:
    rank = len(weight.shape)
    if rank == 2:
        is_row_vector = weight.shape[0] == 1 and not _is_linear_map(weight)
        return AdamW() if is_row_vector else Muon()
    if convolutions.is_channels_first(weight, model):
        rule = convolutions.channels_first_rule(weight)
        return one_of((rule, _CHANNELS_FIRST), STACK) if convolutions.could_be_a_stack(weight, model) else rule
    rule = attention_rule(weight, model)
    if rule:
        return rule
    if _holds_vectors(weight):
        return AdamW()
    if convolutions.is_channels_last(weight, model):
        rule = convolutions.channels_last(rank)
        return one_of(STACK, (rule, _CHANNELS_LAST)) if convolutions.could_be_a_stack(weight, model) else rule
    return Muon() if rank == 3 and _is_stack(weight, model) else _unclear_in_out(weight, model)


def out_in_rule(weight: Weight, model: Model) -> Rule | Unclear:
    shape = weight.shape
    rank = len(shape)
    if rank > 2 and convolutions.is_channels_first(weight, model) and not convolutions.could_be_a_stack(weight, model):
        return convolutions.channels_first_rule(weight)
    if not _is_linear_map(weight) and 1 in shape[-2:]:
        return AdamW()
    has_no_window = weight.name != "weight" or shape[-1] >= _FEWEST_INPUTS
    is_stack = weight.equinox_class == "Linear" or model.bias(weight) == shape[:-1] or (rank == 3 and has_no_window)
    if rank == 2 or is_stack:
        return TRANSPOSED
    return one_of(_OUT_IN_STACK, (convolutions.channels_first(rank), _CHANNELS_FIRST))


def _is_linear_map(weight: Weight) -> bool:
    return weight.name in MATRIX_NAMES or weight.name.lower().startswith("lora")


def _holds_vectors(weight: Weight) -> bool:
    """A class token `[1, 1, width]`, a gain `[channels, 1, 1]` or a depthwise kernel `[*window, 1, channels]`."""
    if _is_linear_map(weight):
        return not weight.is_adapter and convolutions.is_depthwise(weight)
    return 1 in weight.shape[-2:]


def _is_stack(weight: Weight, model: Model) -> bool:
    """Whether a leaf of rank 3 is a stack of matrices, and not a `DenseGeneral` or scanned along its second axis."""
    count, n_in, n_out = weight.shape
    bias = model.bias(weight)
    if bias:
        return bias in ((count, n_out), (count, 1, n_out))
    has_few_layers = count < _MOST_LAYERS_PER_INPUT * n_in or bool(_NARROW_STACKS.search(weight.path))
    return has_few_layers and not weight.layer.startswith("DenseGeneral")


def _unclear_in_out(weight: Weight, model: Model) -> Unclear:
    shape = weight.shape
    bias = model.bias(weight)
    rank = len(shape)
    flattened = convolutions.channels_last(rank), _CHANNELS_LAST
    if weight.name == "weight":
        return one_of(STACK, (convolutions.channels_first(rank), _CHANNELS_FIRST))
    if rank > 3:
        looks_like_window = len(set(shape[:-2])) == 1 or bias == shape[-1:]
        return one_of(flattened, STACK) if looks_like_window else one_of(STACK, _OUT_IN_STACK, flattened)
    two_outputs = Muon(in_axes=0, out_axes=(1, 2)), "[in, heads, size]"
    scanned_second = Muon(in_axes=0, out_axes=2), "[in, layers, out]"
    if bias == shape[-1:]:
        return one_of((convolutions.channels_last(rank), "[heads, size, out] or a convolution"), STACK)
    if bias == (shape[2], shape[1]):
        return one_of(scanned_second, two_outputs, STACK)
    if bias is None and shape[0] < _FEWEST_FEATURES and not weight.layer.startswith("DenseGeneral"):
        return one_of(STACK, two_outputs, scanned_second, flattened)
    return one_of(two_outputs, scanned_second, flattened, STACK)
