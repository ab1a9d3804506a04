"""Follows `eval()`, `train()` and any other change to the layers' static attributes."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

from pipeline.execution.executor import PipelinePlan
from pipeline.execution.step import Step
from pipeline.stacks.layers import Layer

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Modes:
    """A pipeline's compiled functions, for each mode in which its layers have been."""

    _all: ClassVar[weakref.WeakSet["Modes"]] = weakref.WeakSet()

    def __init__(self, plan: PipelinePlan) -> None:
        self._plan = plan
        self._boxes = {id(variable.box) for layer in plan.layers for variable in layer.variables.values()}
        self._first = _mode(plan.layers)
        self._steps = {self._first: Step(plan)}
        self._is_pinned = False
        # Of two pipelines that are made from one model, to train it and to evaluate it, each keeps its own mode.
        for other in self._all:
            if not self._boxes.isdisjoint(other._boxes) and _mode(other._current_layers()) != other._first:
                self._is_pinned = other._is_pinned = True
        self._all.add(self)

    def step(self) -> Step:
        layers = self._current_layers()
        mode = self._first if self._is_pinned else _mode(layers)
        if mode not in self._steps:
            self._steps[mode] = Step(self._plan._replace(layers=layers))
        return self._steps[mode]

    def _current_layers(self) -> list[Layer]:
        return [layer.as_it_is_now() for layer in self._plan.layers]


def per_mode(method: _Method) -> _Method:
    """Makes a method of `Pipeline` another function in each mode. `jax.jit` would else reuse another mode's trace."""
    return cast(_Method, _PerMode(method))


class _PerMode:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._variants = weakref.WeakKeyDictionary[Step, Callable[..., Any]]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __get__(self, pipe: Any, _: type) -> Callable[..., Any]:
        if pipe is None:
            return self._method
        new = functools.update_wrapper(functools.partial(self._method), self._method)
        return types.MethodType(self._variants.setdefault(pipe._modes.step(), new), pipe)


def _mode(layers: Sequence[Layer]) -> tuple[object, ...]:
    return tuple(layer.graphdef for layer in layers)
