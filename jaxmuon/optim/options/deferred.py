"""Values of an option that wait for something: the step, or the default of the argument that they are given to."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxmuon.optim.base.arrays import Step


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """Ratios as a function of the step, which counts from 0 and is traced, so nothing recompiles when they change.

    It can be the whole `lr_ratio`, with `fn` returning any per-parameter option, or one value in it:
    `by_path({"embed/*": Scheduled(lambda step: step >= 1000)})`.

    Example:
        Hold a weight for its first update:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> tx = jaxmuon.muon(0.1, lr_ratio=jaxmuon.Scheduled(lambda step: step >= 1))
        >>> weight, grad = jnp.zeros(()), jnp.ones(())
        >>> state = tx.init(weight)
        >>> for _ in range(2):
        ...     update, state = tx.update(grad, state, weight)
        ...     print(f"{weight + update:.1f}")
        0.0
        -0.1
    """

    fn: Callable[[Step], Any]


@dataclasses.dataclass(frozen=True)
class Default:
    """What `resolve` gives a leaf that no glob matched, since it cannot know which argument the option is for.

    Attributes:
        given_default: Maps that argument's default to the value. A pipeline's stack may mix it with other values.
    """

    given_default: Callable[[Any], Any] = dataclasses.field(default=lambda default: default, repr=False)

    def __bool__(self) -> bool:
        raise ValueError("No glob matched this leaf, so it has no value outside jaxmuon. Give resolve a default=.")
