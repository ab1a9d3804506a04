"""Convolutions. The window and the input channels together are the matrix's input, as in Keller Jordan's Muon.

A depthwise one has a small filter for each channel and mixes none, so there is no matrix, and it gets AdamW.
"""

import re

from jaxmuon.optim.base.rules import AdamW, Muon
from jaxmuon.optim.routing.weight import Model, Weight

_CONVOLUTION = re.compile(r"conv(?!er|local)", re.IGNORECASE)  # Not `converter`, nor Flax's unshared `ConvLocal`.
_PLAIN_CONVOLUTION = re.compile(r"conv(transpose)?(\d_?d)?_?\d*", re.IGNORECASE)  # Not `GraphConv_0`.
_WIDEST_WINDOW = 32  # A vision transformer's largest patch.
_WIDEST_USUAL_WINDOW = 11  # AlexNet's.


def channels_last(rank: int) -> Muon:
    """Flax's `[*window, in, out]`."""
    return Muon(in_axes=tuple(range(rank - 1)))


def channels_first(rank: int) -> Muon:
    """Equinox's and PyTorch's `[out, in, *window]`."""
    return Muon(in_axes=tuple(range(1, rank)), out_axes=0)


def _is_named_convolution(weight: Weight) -> bool:
    return bool(_CONVOLUTION.search(weight.equinox_class or weight.layer))


def is_depthwise(weight: Weight) -> bool:
    """`[*window, 1, channels]`, and not the `[in, 1, size]` of a projection to one head."""
    *window, n_in, _ = weight.shape
    return n_in == 1 and (_is_named_convolution(weight) or max(window) <= _WIDEST_WINDOW)


def is_channels_last(weight: Weight, model: Model) -> bool:
    """Whether it is one Flax convolution, and not a stack of them."""
    *window, _, n_out = weight.shape
    if weight.name not in ("kernel", "w") or not _is_named_convolution(weight):
        return False
    bias = model.bias(weight)
    if bias:
        return bias == (n_out,)
    return weight.is_scanned or (len(set(window)) == 1 and window[0] <= _WIDEST_WINDOW)


def is_channels_first(weight: Weight, model: Model) -> bool:
    """Whether it is a convolution of Equinox or PyTorch. Those in a list of layers have no name to tell by."""
    n_out, n_in, *window = weight.shape
    if weight.name != "weight" or weight.equinox_class == "Linear":
        return False
    bias = model.bias(weight)
    if bias:
        return bias in ((n_out,), (n_out, *[1] * len(window)))
    if len(set(window)) > 1:
        return False
    if _is_named_convolution(weight):
        return window[0] <= _WIDEST_WINDOW
    could_be_stack = len(window) == 1 and (window[0] >= n_out or window[0] == n_in)
    return window[0] <= _WIDEST_USUAL_WINDOW and not could_be_stack


def could_be_a_stack(weight: Weight, model: Model) -> bool:
    """Of rank 3 and without a bias, only a plain name and a usual window tell a convolution from scanned layers."""
    if len(weight.shape) != 3 or model.bias(weight) or weight.is_scanned or weight.equinox_class:
        return False
    window = weight.shape[-1 if weight.name == "weight" else 0]
    return not _PLAIN_CONVOLUTION.fullmatch(weight.layer) or window > _WIDEST_USUAL_WINDOW


def channels_first_rule(weight: Weight) -> Muon | AdamW:
    is_depthwise = weight.shape[1] == 1
    return AdamW() if is_depthwise else channels_first(len(weight.shape))
