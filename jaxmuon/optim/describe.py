"""A table of what `muon` does to each parameter."""

import collections
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxmuon.optim.matrices import matrix_shapes
from jaxmuon.optim.muon import muon
from jaxmuon.optim.paths import leaves_by_path, map_with_path
from jaxmuon.optim.plans import Plan, make_plans
from jaxmuon.optim.rules import AdamW, Frozen, Muon
from jaxmuon.optim.ties import Ties, deduplicate, owner_of_copies

_HEADER: tuple[str, ...] = ("path", "shape", "rule", "matrices", "lr_ratio", "decay")


def describe(params: PyTree, *, ties: Ties | None = None, step: int = 0, **options: Any) -> str:
    """Tabulates each leaf's rule, matrices, ratio and decay, and counts the parameters under each rule.

    Args:
        params: The parameters, or their shapes.
        ties: What `tied` gets, if it wraps the optimizer.
        step: The step at which to show `Scheduled` ratios.
        **options: What `muon` gets.
    """
    muon(options.pop("learning_rate", 0.0), **options)  # Refuses what the optimizer would.
    bound = inspect.signature(muon).bind_partial(**options)
    bound.apply_defaults()
    given = bound.arguments
    copies = {} if ties is None else owner_of_copies(ties)
    if ties is not None:
        jax.eval_shape(lambda tree: deduplicate(tree, Ties(ties.groups)), params)  # Checks the paths.
    owners = map_with_path(lambda path, leaf: None if path in copies else leaf, params)
    plans = make_plans(owners, given["rules"], given["lr_ratio"], given["weight_decay_mask"], jnp.int32(step))

    rows: list[tuple[str, ...]] = [_HEADER]
    counts, plan_at = collections.Counter(), leaves_by_path(plans)
    for path, leaf in leaves_by_path(params).items():
        shape = jnp.shape(leaf)
        if path in copies:
            rows.append((path, str(shape), f"tied to {copies[path]}", "", "", ""))
        else:
            rows.append((path, str(shape), *_cells(plan_at[path], shape, given["weight_decay"])))
            counts[type(plan_at[path].rule).__name__] += math.prod(shape)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [*lines, "Parameters: " + ", ".join(f"{rule} {count:,}" for rule, count in sorted(counts.items()))]
    )


def _cells(plan: Plan, shape: tuple[int, ...], weight_decay: float) -> tuple[str, ...]:
    rule, matrices = plan.rule, ""
    if not isinstance(rule, Muon | AdamW):
        return Frozen.__name__, "", "", ""
    if isinstance(rule, Muon) or rule.hyperball:
        stacked = math.prod(size for axis, size in enumerate(shape, -len(shape)) if axis not in rule.axes)
        pieces = collections.Counter(matrix_shapes(shape, rule))
        matrices = ", ".join(f"{stacked * count} of {n_in}x{n_out}" for (n_in, n_out), count in pieces.items())
    name = type(rule).__name__ + " hyperball" * rule.hyperball
    return name, matrices, _numbers(plan.ratio), _numbers(0 if rule.hyperball else weight_decay * plan.decays)


def _numbers(values: ArrayLike) -> str:
    texts = [f"{value:.3g}" for value in np.ravel(values)]
    if len(set(texts)) == 1:
        return texts[0]
    return f"[{' '.join(texts if len(texts) <= 8 else [*texts[:3], '...', *texts[-3:]])}]"
