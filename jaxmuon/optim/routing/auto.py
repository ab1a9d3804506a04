"""`auto_rules`: which leaves are hidden matrices, and along which axes."""

import dataclasses
import functools
from collections.abc import Collection

from jaxmuon.optim.base.checks import check_flag
from jaxmuon.optim.base.rules import AdamW, Muon, Rule
from jaxmuon.optim.routing.axes import TRANSPOSED, in_out_rule, out_in_rule
from jaxmuon.optim.routing.layouts import Layout, Layouts
from jaxmuon.optim.routing.roles import Roles, is_table
from jaxmuon.optim.routing.unclear import OUT_IN, Unclear, one_of
from jaxmuon.optim.routing.weight import Model, Weight


@dataclasses.dataclass(frozen=True)
class AutoRules:
    """What `auto_rules` returns. It is not callable, so `optax.inject_hyperparams` does not take it for a schedule."""

    exclude: tuple[str, ...] | None = None
    layout: Layout | None = None
    normuon: bool = False


def auto_rules(
    exclude: Collection[str] | None = None, *, layout: Layout | None = None, normuon: bool = False
) -> AutoRules:
    """Gives Muon to hidden matrices and stacks of them, and AdamW to the rest.

    AdamW goes to embeddings, output layers, routers, vectors of any rank, class tokens and depthwise kernels. A leaf's
    role and axes are read from its own module and its neighbours. Leaves that these do not settle get one error, with
    rules to copy.

    Args:
        exclude: Strings to look for in `/path/`, in any letter case. If given, they alone say which matrices are
            embeddings, output layers or routers.
        layout: `in_out` for Flax's matrices `[in, out]`, or `out_in` for those of Equinox and PyTorch. By default it
            is read from the model.
        normuon: Whether the Muon rules are NorMuon's.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"gate": jnp.zeros((4, 2)), "experts": jnp.zeros((2, 4, 8))}
        >>> rules = jaxmuon.resolve(jaxmuon.auto_rules(), params)
        >>> {path: type(rule).__name__ for path, rule in rules.items()}
        {'experts': 'Muon', 'gate': 'AdamW'}
        >>> linear = {"weight": jnp.zeros((8, 4)), "bias": jnp.zeros(8)}
        >>> print(jaxmuon.resolve(jaxmuon.auto_rules(), linear)["weight"])
        Muon(in_axes=-1, out_axes=-2)
    """
    strings = (exclude,) if isinstance(exclude, str) else exclude
    is_collection = isinstance(strings, list | tuple | set | frozenset)
    if strings is not None and not (is_collection and all(isinstance(text, str) for text in strings)):
        raise ValueError("exclude must be a list of strings. As an option, write auto_rules() with its parentheses.")
    if layout not in (None, "in_out", "out_in"):
        raise ValueError(f"layout must be 'in_out' or 'out_in', but is {layout!r}.")
    check_flag("normuon", normuon)
    return AutoRules(None if strings is None else tuple(strings), layout, normuon)


AUTO_RULES = auto_rules()


class Router:
    """Applies one `AutoRules` to the leaves of a model.

    Args:
        settings: The arguments of `auto_rules`.
        model: All leaves, whatever their rules.
        is_symmetric: Whether the optimizer scales a matrix and its transpose alike.
    """

    def __init__(self, settings: AutoRules, model: Model, is_symmetric: bool) -> None:
        self._settings = settings
        self._model = model
        self._is_symmetric = is_symmetric
        self._layouts = Layouts(model, settings.layout, widths={x.shape[1] for x in model.matrices if is_table(x)})
        self._roles = Roles(model, self._layouts)
        self.rule = functools.cache(self._rule)

    def is_excluded(self, path: str) -> bool:
        """Whether it is surely no hidden matrix."""
        return self._by_role(self._model.weights[path]) == AdamW()

    def _rule(self, path: str) -> Rule | Unclear:
        weight = self._model.weights[path]
        found = self._by_role(weight) or self._by_axes(weight)
        if isinstance(found, Unclear):
            return one_of(*((self._for_leaf(rule, weight), meaning) for rule, meaning in found.readings))
        return self._for_leaf(found, weight)

    def _by_role(self, weight: Weight) -> AdamW | Unclear | None:
        if weight.is_vector or weight.name == "embedding":
            return AdamW()
        if self._settings.exclude is None:
            return self._roles.rule(weight)
        is_listed = any(text.lower() in f"/{weight.path.lower()}/" for text in self._settings.exclude)
        return AdamW() if is_listed else None

    def _by_axes(self, weight: Weight) -> Rule | Unclear:
        layout = self._layouts.of(weight)
        if layout == "out_in":
            return out_in_rule(weight, self._model)
        rule = in_out_rule(weight, self._model)
        if layout == "in_out" or rule != Muon():
            return rule
        is_square = weight.shape[-2] == weight.shape[-1]
        if (is_square or self._is_symmetric) and not self._settings.normuon:
            return rule
        return one_of((TRANSPOSED, OUT_IN), (Muon(), "[in, out]"))

    def _for_leaf(self, rule: Rule, weight: Weight) -> Rule:
        if not isinstance(rule, Muon):
            return rule
        return dataclasses.replace(weight.on_leaf(rule), normuon=self._settings.normuon)
