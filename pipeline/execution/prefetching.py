"""The executor for one stage under FSDP, or with mostly frozen weights. While a layer runs, the next one's are fetched.

To fetch a weight is to gather its shards, and for a frozen one to copy it out of its stack. The copies of all layers
would be a second model.

Barriers between the layers say when each collective may start and by when it must end. Within those bounds the
compiler overlaps it with the layer's work. Without them it could gather all layers at once, or merge the gathers of the
two passes, and so hold the whole model.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PyTree

from pipeline.execution.executor import LayerVariables, ScalarInt
from pipeline.execution.programs import (
    LayerArguments,
    LayerProgram,
    differentiate,
    naming_errors,
    residuals_of,
    with_residuals,
)
from pipeline.execution.unrolled import Totals, UnrolledExecutor, barrier
from pipeline.stacks.storage import Stacked

_NO_VARIABLES: LayerVariables = {}, {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _InSlot:
    """A variable that is still in its stack."""

    stack: Array
    slot: int = dataclasses.field(metadata={"static": True})


class _BackwardPass(NamedTuple):
    """`run` maps the gathered `shards` and the cotangent of a layer's output to its gradients and its input's."""

    shards: LayerVariables
    run: Callable[[LayerVariables, PyTree], tuple[Stacked, PyTree]]


class PrefetchingExecutor(UnrolledExecutor):
    def _variables(self, layer: int, program: LayerProgram) -> LayerVariables:
        params, state = super()._variables(layer, program)
        slot = self.plan.storage.slots[layer]
        return params, state | {stack: _InSlot(self.state[stack], slot) for stack in state if not self._is_whole(stack)}

    def _forward(
        self, variables: list[LayerVariables], microbatch: ScalarInt, save: bool
    ) -> tuple[PyTree, list[PyTree], list[_BackwardPass]]:
        x, whole = self._gather_after(self._microbatch(self.inputs, microbatch), variables[0])
        stats = []
        pullbacks = []
        for layer, program in enumerate(self._program_of_layer):
            is_last = program.output_type is None
            x, prefetched = self._gather_after(x, _NO_VARIABLES if is_last else variables[layer + 1])
            arguments = LayerArguments(*whole, x, *self._side_inputs(layer, microbatch))
            with naming_errors(self.plan.layers[layer]):
                if save:
                    x, sown, pullback = differentiate(program.apply, arguments)
                    pullbacks.append(_for_later(program, arguments, pullback, variables[layer]))
                else:
                    x, sown, _ = program.apply(*arguments)
            stats.append(sown)
            whole = prefetched
        return x, stats, pullbacks

    def _backward(self, pullbacks: list[_BackwardPass], cotangent: PyTree, totals: Totals) -> Totals:
        """A layer's gradient is reduce-scattered while the layer below runs."""
        whole = _NO_VARIABLES
        grads_above = {}
        above = 0
        for layer in reversed(range(len(pullbacks))):
            below = pullbacks[layer - 1].shards if layer else _NO_VARIABLES
            cotangent, prefetched = self._gather_after(cotangent, below)
            sums = self._accumulate(totals, grads_above, above)
            with naming_errors(self.plan.layers[layer]):
                grads, cotangent = pullbacks[layer].run(whole, cotangent)
            cotangent, whole, grads_above, sums = barrier((cotangent, prefetched, grads, sums))
            totals = totals | sums
            above = layer
        return totals | self._accumulate(totals, grads_above, above)

    def _gather_after(self, x: PyTree, shards: LayerVariables) -> tuple[PyTree, LayerVariables]:
        """Returns `x`, and a layer's whole variables, whose gather cannot start before `x` exists."""
        x, (params, state) = barrier((x, shards))
        state = {
            stack: held.stack[0, held.slot] if isinstance(held, _InSlot) else held for stack, held in state.items()
        }
        return x, (self._all_gather(params), self._all_gather(state))


def _for_later(
    program: LayerProgram, arguments: LayerArguments, pullback: Any, shards: LayerVariables
) -> _BackwardPass:
    """A pullback holds the whole weights that it saw. So only its residuals are kept, to make it anew from."""
    if program.output_type is None:  # The last layer's backward pass follows at once.
        return _BackwardPass(_NO_VARIABLES, lambda _, cotangent: pullback((cotangent, {})))
    saved = residuals_of(program, pullback)

    def run(whole: LayerVariables, cotangent: PyTree) -> tuple[Stacked, PyTree]:
        params, state = whole
        _, _, recomputed = differentiate(program.apply, arguments._replace(params=params, state=state))
        return with_residuals(recomputed, saved)((cotangent, {}))

    return _BackwardPass(shards, run)
