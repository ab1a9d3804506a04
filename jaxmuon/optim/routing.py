"""The default choice between Muon and AdamW."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence

from jaxmuon.optim.rules import AdamW, Muon, Rule

Shapes = Mapping[str, tuple[int, ...]]

# Slashes keep "head" from matching MultiHeadDotProductAttention.
_USUAL_EXCLUDES = ("embed", "/wte/", "/wpe/", "/head/", "lm_head", "/classifier/", "logits", "router")
_FLAX_NON_MATRICES = ("embedding", "scale", "bias")
_ATTENTION_NAMES = (
    ("query", "key", "value", "out"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
)
_INTO_HEADS, _FROM_HEADS = Muon(in_axes=-3, out_axes=(-2, -1)), Muon(in_axes=(-3, -2), out_axes=-1)


@dataclasses.dataclass(frozen=True)
class AutoRules:
    """What `auto_rules` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule."""

    exclude: tuple[str, ...]

    def rule(self, path: str, shapes: Shapes) -> Rule:
        rank = len(shapes[path])
        is_excluded = any(text.lower() in f"/{path.lower()}/" for text in self.exclude)
        if rank < 2 or is_excluded or posixpath.basename(path) in _FLAX_NON_MATRICES:
            return AdamW()
        if rule := _attention_rule(path, shapes):
            return rule
        if rank > 3 or (rank == 3 and not _is_stack(path, shapes)):
            raise _unknown_axes(path, shapes)
        return Muon()


def auto_rules(exclude: Sequence[str] = _USUAL_EXCLUDES) -> AutoRules:
    """Gives Muon to hidden matrices and stacks of them, and AdamW to the rest.

    AdamW goes to vectors, to Flax's `embedding`, `scale` and `bias` leaves of any rank, and to excluded paths.
    The axes of Flax's attention kernels are known. Any other leaf above rank 3 raises, as does one of rank 3 whose bias
    shows that it is no stack of matrices.

    Args:
        exclude: Strings to look for in `/path/`, in any letter case. By default, the usual names of embeddings,
            heads and routers.
    """
    strings = (exclude,) if isinstance(exclude, str) else exclude
    if not isinstance(strings, list | tuple | set | frozenset) or not all(isinstance(text, str) for text in strings):
        raise ValueError("exclude must be a list of strings. As an option, write auto_rules() with its parentheses.")
    return AutoRules(tuple(strings))


AUTO_RULES = auto_rules()


def _attention_rule(path: str, shapes: Shapes) -> Muon | None:
    """For the kernel of a `DenseGeneral` that has an axis for heads."""
    layer = posixpath.basename(posixpath.dirname(path))
    if not path.endswith("/kernel") or len(shapes[path]) < 3:
        return None
    module = path.removesuffix(f"{layer}/kernel")
    for names in (names for names in _ATTENTION_NAMES if layer in names):
        if not re.search(r"MultiHead(DotProduct)?Attention_\d+/$", module):
            # Scanned dense layers may have the same names, but share no (heads, head size) between query and out.
            query, out = (shapes.get(f"{module}{name}/kernel", ()) for name in (names[0], names[-1]))
            if len(query) < 3 or query[-2:] != out[-3:-1]:
                continue
            if len(query) == 3 and query[0] == query[1]:  # As many heads, or as many layers, as features.
                raise _unknown_axes(path, shapes)
        return _FROM_HEADS if layer == names[-1] else _INTO_HEADS
    return None


def _is_stack(path: str, shapes: Shapes) -> bool:
    """A stack has a bias per matrix, which a convolution or a `DenseGeneral` has not."""
    count, _, n_out = shapes[path]
    bias = shapes.get(posixpath.join(posixpath.dirname(path), "bias"))
    return posixpath.basename(path) != "kernel" or bias in (None, (count, n_out), (count, 1, n_out))


def _unknown_axes(path: str, shapes: Shapes) -> ValueError:
    flattened = f"Muon(in_axes={tuple(range(len(shapes[path]) - 1))}, out_axes=-1)"
    return ValueError(
        f"Cannot tell which axes of {path}, of shape {shapes[path]}, form a matrix. Give it a rule with "
        f"rules=by_path({{{path!r}: RULE}}): Muon() for a stack of matrices, {flattened} for a convolution, or AdamW()."
    )
