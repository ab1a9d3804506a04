"""Muon for optax, with per-parameter learning-rate ratios."""

from jaxmuon.optim.lr_ratio import scale_by_lr_ratio
from jaxmuon.optim.momentum import scale_by_muon
from jaxmuon.optim.muon import muon
from jaxmuon.optim.newton_schulz import NewtonSchulz, orthogonalize
from jaxmuon.optim.norm import clip_by_global_norm, global_norm
from jaxmuon.optim.options import by_path, resolve
from jaxmuon.optim.routing import auto_rules
from jaxmuon.optim.rules import AdamW, Frozen, Muon, Split

__all__ = [
    "AdamW",
    "Frozen",
    "Muon",
    "NewtonSchulz",
    "Split",
    "auto_rules",
    "by_path",
    "clip_by_global_norm",
    "global_norm",
    "muon",
    "orthogonalize",
    "resolve",
    "scale_by_lr_ratio",
    "scale_by_muon",
]
