"""Which of a model's products run in FP8."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxmuon.models.layers.experts.moe import Experts
from jaxmuon.models.layers.linear import Linear
from jaxmuon.models.ops.experts.tiles import round_stack
from jaxmuon.models.ops.projection import project_in_float8
from jaxmuon.models.weights import declaration_of, variables_by_path

__all__ = ["once_a_step", "use_float8"]


def use_float8(model: nnx.Module) -> bool:
    """Turns it on for the experts and the large projections, and returns whether there are any."""
    modules = [module for _, module in nnx.iter_modules(model)]
    experts = [module for module in modules if isinstance(module, Experts)]
    projections = [module for module in modules if isinstance(module, Linear) and module.is_large]
    for module in experts:
        module.in_float8 = True
    for module in projections:
        module.dot_general = project_in_float8
    return bool(experts or projections)


def once_a_step(model: nnx.Module) -> dict[str, Callable[[Any], Any]]:
    """By path, how to round the weights that are too large to round for each microbatch."""
    experts = [(keys, module) for keys, module in nnx.iter_modules(model) if isinstance(module, Experts)]
    return {
        "/".join(map(str, (*keys, name))): round_stack
        for keys, module in experts
        for name, variable in variables_by_path(module).items()
        if module.in_float8 and declaration_of(variable).in_place
    }
