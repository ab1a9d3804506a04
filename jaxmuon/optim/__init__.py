"""The optimizer. Start at `muon.py`, which is the update rule.

Its public names are exported by `jaxmuon`. The names exported here serve the trainer, and are not public.
"""

from jaxmuon.optim.base.matrices import matrix_shapes
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path
from jaxmuon.optim.base.rules import Rule
from jaxmuon.optim.distributed.batching import GPU_BATCH_BYTES
from jaxmuon.optim.options.arguments import resolve_argument
from jaxmuon.optim.options.globs import match_globs

__all__ = [
    "GPU_BATCH_BYTES",
    "Rule",
    "leaves_by_path",
    "map_with_path",
    "match_globs",
    "matrix_shapes",
    "resolve_argument",
]
