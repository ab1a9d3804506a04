"""A pipeline's stacks `[stage, slot, ...]`. They are known by their names, so that the optimizer need not import it."""

import re

import jax
from jaxtyping import PyTree

STACK_ADVICE = (
    "These are a pipeline's stacks, so write the option for the plain model and carry it over, as in "
    "rules=pipe.stack_options(jaxmuon.resolve(jaxmuon.auto_rules(), pipe.abstract_params()))."
)
_STACK = re.compile(r"stack\d+(_[0-9a-f]+)?/.+")


def stack_names(params: PyTree) -> list[str]:
    """The keys in `params` that name stacks. Each is one key, though it holds a slash."""
    keys = (getattr(key, "key", None) for keys, _ in jax.tree.leaves_with_path(params) for key in keys)
    return [key for key in keys if isinstance(key, str) and _STACK.fullmatch(key)]


def are_stacks(params: PyTree) -> bool:
    return bool(stack_names(params))
