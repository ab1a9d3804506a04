"""The default choice between Muon and AdamW."""

import dataclasses
import posixpath
from collections.abc import Mapping, Sequence

from jaxmuon.optim.rules import AdamW, Muon, Rule

Shapes = Mapping[str, tuple[int, ...]]

# Slashes keep "head" from matching MultiHeadDotProductAttention.
_USUAL_EXCLUDES = ("embed", "/wte/", "/wpe/", "/head/", "lm_head", "router")
_FLAX_NON_MATRICES = ("embedding", "scale", "bias")
_FLAX_ATTENTION_RULES = {
    "query/kernel": Muon(in_axes=-3, out_axes=(-2, -1)),
    "key/kernel": Muon(in_axes=-3, out_axes=(-2, -1)),
    "value/kernel": Muon(in_axes=-3, out_axes=(-2, -1)),
    "out/kernel": Muon(in_axes=(-3, -2), out_axes=-1),
}


@dataclasses.dataclass(frozen=True)
class AutoRules:
    """What `auto_rules` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule."""

    exclude: tuple[str, ...]

    def rule(self, path: str, shapes: Shapes) -> Rule:
        rank = len(shapes[path])
        is_excluded = any(text.lower() in f"/{path.lower()}/" for text in self.exclude)
        if rank < 2 or is_excluded or posixpath.basename(path) in _FLAX_NON_MATRICES:
            return AdamW()
        if rule := _flax_attention_rule(path, shapes):
            return rule
        if rank > 3:
            raise ValueError(
                f"Cannot tell which axes of {path}, of shape {shapes[path]}, form a matrix. Give it a rule, such as "
                f"rules=by_path({{{path!r}: Muon(in_axes=-2, out_axes=-1)}}), or AdamW()."
            )
        return Muon()


def auto_rules(exclude: Sequence[str] = _USUAL_EXCLUDES) -> AutoRules:
    """Gives Muon to hidden matrices and stacks of them, and AdamW to the rest.

    AdamW goes to vectors, to Flax's `embedding`, `scale` and `bias` leaves of any rank, and to excluded paths.
    Other leaves above rank 3 raise, except the kernels of Flax's attention, whose axes are known.

    Args:
        exclude: Strings to look for in `/path/`, in any letter case. By default, the usual names of embeddings,
            heads and routers.
    """
    return AutoRules((exclude,) if isinstance(exclude, str) else tuple(exclude))


def _flax_attention_rule(path: str, shapes: Shapes) -> Muon | None:
    for name, rule in _FLAX_ATTENTION_RULES.items():
        module = path.removesuffix(name)
        query, out = shapes.get(f"{module}query/kernel", ()), shapes.get(f"{module}out/kernel", ())
        # The (heads, head size) pair that both share tells these from scanned dense layers with the same names.
        if module != path and len(query) > 2 and query[-2:] == out[-3:-1]:
            return rule
    return None
