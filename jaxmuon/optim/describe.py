"""A table of what `muon` does to each parameter."""

import collections
import inspect
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxmuon.optim.base.matrices import matrix_shapes
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path
from jaxmuon.optim.base.rules import AdamW, Frozen, MatrixRule, Muon, Rule, is_normuon
from jaxmuon.optim.muon import muon, value_at
from jaxmuon.optim.options.from_config import as_scalar
from jaxmuon.optim.options.leaf_options import LeafOptions, PerParameterOptions
from jaxmuon.optim.routing.copies import hiding
from jaxmuon.optim.ties import Ties, copies_of, deduplicate


class _TableRow(NamedTuple):
    """The fields' names are the table's header."""

    path: str
    shape: str
    rule: str
    matrices: str = ""
    lr_ratio: str = ""
    decay: str = ""
    rate: str = ""
    momentum: str = ""
    mu_dtype: str = ""


_USUAL_COLUMNS = 6  # The later ones show only if a row has something in them.


def describe(params: PyTree, *, ties: Ties | None = None, step: int = 0, **options: Any) -> str:
    """Tabulates each leaf's rule, matrices, ratio and decay, and counts the parameters under each rule.

    Further columns show the learning rate if AdamW has its own, the momentum if it is a schedule, and `mu_dtype`.

    Args:
        params: The parameters, or their shapes.
        ties: What `tied` gets, if it wraps the optimizer.
        step: The step at which to show schedules.
        **options: What `muon` gets.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"embed": jnp.zeros((10, 4)), "experts": jnp.zeros((2, 4, 8))}
        >>> print(jaxmuon.describe(params, lr_ratio=jaxmuon.by_path({"embed": 0.5})))
        path     shape      rule   matrices  lr_ratio  decay
        embed    (10, 4)    AdamW            0.5       0.01
        experts  (2, 4, 8)  Muon   2 of 4x8  1         0.01
        Parameters: AdamW 40, Muon 64
    """
    arguments = _muon_arguments(options)
    copies = {}
    if ties is not None:
        jax.eval_shape(lambda tree: deduplicate(tree, Ties(ties.groups)), params)  # Checks the paths.
        copies = copies_of(ties)
    owners = map_with_path(lambda path, leaf: None if path in copies else leaf, params)
    arguments["is_symmetric"] = arguments["scaling"] == "rms"
    per_parameter = {name: arguments[name] for name in inspect.signature(PerParameterOptions).parameters}
    with hiding(copies):
        options_by_path = PerParameterOptions(**per_parameter).resolve(owners, jnp.int32(step))

    rows = []
    counts = collections.Counter()
    for path, leaf in leaves_by_path(params).items():
        shape = jnp.shape(leaf)
        if path in copies:
            rows.append(_TableRow(path, str(shape), f"tied to {copies[path].owner}"))
        else:
            rows.append(_row(path, shape, options_by_path[path], arguments, step))
            counts[_rule_name(options_by_path[path].rule)] += math.prod(shape)
    totals = ", ".join(f"{rule} {count:,}" for rule, count in sorted(counts.items()))
    return f"{_format_table(rows)}\nParameters: {totals}"


def _muon_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """`options` and the defaults of `muon`. It refuses what the optimizer would."""
    with_a_rate: dict[str, Any] = {"learning_rate": 0.0} | options
    muon(**with_a_rate)
    bound = inspect.signature(muon).bind_partial(**options)
    bound.apply_defaults()
    scalars = bound.arguments.keys() & {"learning_rate", "adam_learning_rate", "momentum", "adam_b1"}
    return bound.arguments | {name: as_scalar(name, bound.arguments[name]) for name in scalars}


def _row(path: str, shape: tuple[int, ...], options: LeafOptions, arguments: dict[str, Any], step: int) -> _TableRow:
    def at_step(name: str) -> str:
        return _format_numbers(value_at(arguments[name], jnp.int32(step))) if name in arguments else ""

    rule = options.rule
    if not isinstance(rule, Muon | AdamW):
        return _TableRow(path, str(shape), Frozen.__name__)
    is_muon = isinstance(rule, Muon)
    has_two_rates = arguments["adam_learning_rate"] is not None
    decay = np.asarray(0 if rule.hyperball else options.weight_decay * options.decay_mask)
    return _TableRow(
        path,
        str(shape),
        rule=_rule_name(rule) + (" hyperball" if rule.hyperball else ""),
        matrices=_format_matrices(shape, rule) if is_muon or rule.hyperball else "",
        lr_ratio=_format_numbers(options.lr_ratio),
        decay=_format_numbers(decay) + (" cautious" if arguments["cautious_decay"] and decay.any() else ""),
        rate=at_step("learning_rate" if is_muon else "adam_learning_rate") if has_two_rates else "",
        momentum=at_step("momentum" if is_muon else "adam_b1") if callable(arguments["momentum"]) else "",
        mu_dtype="" if arguments["mu_dtype"] is None else jnp.dtype(arguments["mu_dtype"]).name,
    )


def _rule_name(rule: Rule) -> str:
    return "NorMuon" if is_normuon(rule) else type(rule).__name__


def _format_matrices(shape: tuple[int, ...], rule: MatrixRule) -> str:
    stacked = math.prod(size for axis, size in enumerate(shape, start=-len(shape)) if axis not in rule.axes)
    slices = collections.Counter(matrix_shapes(shape, rule))
    return ", ".join(f"{stacked * count} of {n_in}x{n_out}" for (n_in, n_out), count in slices.items())


def _format_numbers(values: ArrayLike) -> str:
    """One number if all are equal, and otherwise a list, abridged if it is long."""
    texts = [f"{value:.3g}" for value in np.ravel(values)]
    if len(set(texts)) == 1:
        return texts[0]
    if len(texts) > 8:
        texts = [*texts[:3], "...", *texts[-3:]]
    return f"[{' '.join(texts)}]"


def _format_table(rows: list[_TableRow]) -> str:
    shown = [index < _USUAL_COLUMNS or any(row[index] for row in rows) for index in range(len(_TableRow._fields))]
    table = [list(itertools.compress(row, shown)) for row in (_TableRow._fields, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table]
    return "\n".join(line.rstrip() for line in lines)
