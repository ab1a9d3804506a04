"""Reduces statistics over a layer's calls, the microbatches and the devices: by sum, or by maximum."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Num, PyTree

Stats = dict[str, PyTree]
"""Statistics by path. A statistic's name, under which it was sown, is the last part of its path."""

_METRIC = "<loss_fn>/"  # Metrics travel among the last layer's statistics, under this prefix.


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Takes the elementwise maximum of the statistics that `max_stats` names, and sums all others."""

    max_stats: frozenset[str] = frozenset()

    def is_max(self, path: str) -> bool:
        return _name(path) in self.max_stats

    def of_call(self, path: str, sown: PyTree) -> PyTree:
        """Reduces what `sow` collected in one call, in a type wide enough to go on adding."""
        entries = sown if type(sown) is tuple else (sown,)  # By default, `sow` appends to a tuple.
        reduce = functools.partial(functools.reduce, jnp.maximum) if self.is_max(path) else sum
        return jax.tree.map(lambda *values: reduce(map(_widen, values)), *entries)

    def of_metrics(self, metrics: Mapping[str, PyTree]) -> Stats:
        return {_METRIC + name: self.of_call(name, (value,)) for name, value in metrics.items()}

    def initial(self, zeros: Stats) -> Stats:
        """What a reduction starts from. A stage keeps it for the layers that it does not run, so it must not count."""
        return self._map(lambda zero: zero, _lowest_like, zeros)

    def operators(self, stats: Stats) -> Stats:
        """For each leaf, the function that combines two of its values."""
        return self._map(lambda _: jnp.add, lambda _: jnp.maximum, stats)

    def combine(self, totals: Stats, new: Stats) -> Stats:
        return jax.tree.map(operator.call, self.operators(new), totals, new)

    def across_devices(self, totals: Stats, axes: tuple[str, ...]) -> Stats:
        return self._map(lambda x: jax.lax.psum(x, axes), lambda x: _pmax(x, axes), totals)

    def by_path(self, layers: Sequence[str], totals: Sequence[Stats], loss_weight: Float[Array, ""]) -> Stats:
        """Joins each layer's statistics under its name. Metrics keep their own, and are averaged as the loss is."""
        stats = {}
        metrics = {}
        for layer, own in zip(layers, totals, strict=True):
            for path, total in own.items():
                if path.startswith(_METRIC):
                    metrics[path.removeprefix(_METRIC)] = total
                else:
                    stats[f"{layer}/{path}"] = total
        taken = stats.keys() & metrics.keys()
        if taken:
            raise ValueError(f"loss_fn returns the metric {min(taken)!r}, which is the path of a statistic too.")
        return stats | self._map(lambda total: loss_weight * total, lambda largest: largest, metrics)

    def _map(self, for_sum: Callable[[Any], Any], for_max: Callable[[Any], Any], stats: Stats) -> Stats:
        return {path: jax.tree.map(for_max if self.is_max(path) else for_sum, tree) for path, tree in stats.items()}


class AuxLosses(NamedTuple):
    """The statistics that join the loss.

    Attributes:
        weights: By the names that they are sown under.
        count_fn: If the loss is a sum, what counts the targets that it is a sum over.
    """

    weights: Mapping[str, float]
    count_fn: Callable[[Any], Any] | None

    def of_layer(self, stats: Stats) -> Float[Array, ""]:
        total = jnp.float32(0)
        for path, value in stats.items():
            if _name(path) in self.weights:
                if jax.tree.map(jnp.shape, value) != ():
                    raise ValueError(f"aux_losses has {_name(path)!r}, which must be sown as a scalar.")
                total += self.weights[_name(path)] * value
        return total

    def added_to(self, loss: Float[Array, ""], total: Float[Array, ""], targets: PyTree) -> Float[Array, ""]:
        return loss + total * (1 if self.count_fn is None else self.count_fn(targets))


def check_names(argument: str, given: Iterable[str], paths: Iterable[str]) -> None:
    """Refuses a name that nothing sows: were it misspelt, the statistic that was meant would just be summed."""
    names = {_name(path) for path in paths}
    unknown = set(given) - names
    if unknown:
        raise ValueError(f"{argument} has {min(unknown)!r}, but the statistics' names are {sorted(names)}.")


def make_reducer(max_stats: str | Collection[str]) -> Reducer:
    names = [max_stats] if isinstance(max_stats, str) else list(max_stats)
    for name in names:
        if not isinstance(name, str) or "/" in name:
            raise ValueError(f"max_stats takes the names that statistics are sown under, without a path, not {name!r}.")
    return Reducer(frozenset(names))


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _widen(value: Any) -> Array:
    narrowest = jnp.float32 if jnp.issubdtype(jnp.result_type(value), jnp.inexact) else jnp.int32
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), narrowest))


def _lowest_like(x: Num[Array, "*shape"]) -> Num[Array, "*shape"]:
    return jnp.full_like(x, -jnp.inf if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.iinfo(x.dtype).min)


def _pmax(x: Num[Array, "*shape"], axes: tuple[str, ...]) -> Num[Array, "*shape"]:
    """A NaN on any device gives NaN, as in `jnp.max`. The collective alone may drop it."""
    largest = jax.lax.pmax(jax.lax.stop_gradient(x), axes)  # It has no derivative.
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return largest
    return jnp.where(jax.lax.psum(jnp.isnan(x).astype(jnp.int32), axes) > 0, jnp.nan, largest)
