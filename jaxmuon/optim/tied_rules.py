"""Warns where a tied copy was given another rule than its owner, whose rule applies to both.

`tied` hides the copies from the optimizer inside it, which alone knows the rules. So it names them here during `init`.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping

from jaxmuon.optim.options import PerParameter, given_for
from jaxmuon.optim.routing.auto import AutoRules
from jaxmuon.optim.rules import MatrixRule, Muon, Rule, is_normuon

_OWNER_OF = contextvars.ContextVar[Mapping[str, str] | None]("owner_of", default=None)


@contextlib.contextmanager
def hidden_copies(owner_of: Mapping[str, str]) -> Iterator[None]:
    token = _OWNER_OF.set(owner_of)
    try:
        yield
    finally:
        _OWNER_OF.reset(token)


def warn_of_other_rules(rules: PerParameter, default: Rule | AutoRules, resolved: Mapping[str, Rule]) -> None:
    for copy, owner in (_OWNER_OF.get() or {}).items():
        if owner not in resolved:
            continue
        rule, given = resolved[owner], given_for(rules, copy, default)
        if isinstance(given, AutoRules):  # It gives Muon for want of a telling name, so only its AdamW is a choice.
            is_automatic = isinstance(given_for(rules, owner, default), AutoRules)
            other = "AdamW() by its name" if is_automatic and isinstance(rule, Muon) and given.excludes(copy) else None
        else:
            other = given if isinstance(given, Rule) and _kind(given) != _kind(rule) else None
        if other:
            warnings.warn(
                f"{copy} would get {other}, but is tied to {owner}, whose rule {rule} applies to both. "
                "Give them the same rule, or name the other first in Ties.",
                stacklevel=2,
            )


def _kind(rule: Rule) -> tuple[object, ...]:
    """All but the axes, in which a transposed copy rightly differs."""
    if not isinstance(rule, MatrixRule):
        return (type(rule),)
    return type(rule), rule.hyperball, is_normuon(rule), rule.split and (rule.split.sizes, rule.split.groups)
