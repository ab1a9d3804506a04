"""Muon for optax, with per-parameter learning-rate ratios and a gradient norm that counts tied weights once."""

from jaxmuon.optim.base.rules import AdamW, Frozen, Muon, Split
from jaxmuon.optim.describe import describe
from jaxmuon.optim.lr_ratio import scale_by_lr_ratio
from jaxmuon.optim.master_weights import master_weights
from jaxmuon.optim.muon import muon
from jaxmuon.optim.newton_schulz.settings import NewtonSchulz
from jaxmuon.optim.norm import clip_by_global_norm, global_norm
from jaxmuon.optim.options.arguments import resolve
from jaxmuon.optim.options.deferred import Scheduled
from jaxmuon.optim.options.globs import by_path, layerwise_decay
from jaxmuon.optim.routing.auto import auto_rules
from jaxmuon.optim.scale_by_muon import scale_by_muon
from jaxmuon.optim.ties import Ties, Transposed, deduplicate, tied
from jaxmuon.optim.update.orthogonalize import orthogonalize
from jaxmuon.optim.update.state import MuonState

__all__ = [
    "AdamW",
    "Frozen",
    "Muon",
    "MuonState",
    "NewtonSchulz",
    "Scheduled",
    "Split",
    "Ties",
    "Transposed",
    "auto_rules",
    "by_path",
    "clip_by_global_norm",
    "deduplicate",
    "describe",
    "global_norm",
    "layerwise_decay",
    "master_weights",
    "muon",
    "orthogonalize",
    "resolve",
    "scale_by_lr_ratio",
    "scale_by_muon",
    "tied",
]
