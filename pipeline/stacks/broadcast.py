"""Hands out the inputs that are the same for every layer and microbatch, each to the functions that name it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from jaxtyping import PyTree

Broadcast = Mapping[str, PyTree]


class Keywords(NamedTuple):
    """The keyword arguments that a function takes: `names`, or any at all if it has `**kwargs`."""

    names: frozenset[str] = frozenset()
    takes_any: bool = False

    def select(self, broadcast: Broadcast) -> dict[str, PyTree]:
        return {name: value for name, value in broadcast.items() if self.takes_any or name in self.names}


def keywords_of(fn: Callable[..., Any], positional: int) -> Keywords:
    """Those that `fn` still takes when it is called with so many positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return Keywords()
    names = frozenset(
        parameter.name
        for index, parameter in enumerate(parameters)
        if parameter.kind is Parameter.KEYWORD_ONLY
        or (parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and index >= positional)
    )
    return Keywords(names, any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters))


def checked_broadcast(broadcast: Any, readers: Iterable[Keywords]) -> dict[str, PyTree]:
    """Refuses an input that nothing reads: were its name misspelt, the layers would run with their defaults."""
    if broadcast is None:
        return {}
    if not isinstance(broadcast, Mapping) or not all(isinstance(name, str) for name in broadcast):
        raise ValueError(
            f"broadcast must be a dict by keyword, such as {{'mask': mask}}, but is a {type(broadcast).__name__}."
        )
    read = {name for keywords in readers for name in keywords.select(broadcast)}
    unread = broadcast.keys() - read
    if unread:
        raise ValueError(f"broadcast has {min(unread)!r}, but no layer takes an argument of that name.")
    return dict(broadcast)
