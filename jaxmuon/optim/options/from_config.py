"""Options written as plain text, numbers, lists and mappings, as YAML, ml_collections and Hydra give them.

A name is looked up in a fixed table, so a config can never name code to import.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import optax

from jaxmuon.optim.base.arrays import Scalar
from jaxmuon.optim.base.rules import AdamW, Frozen, Muon, Rule, Split
from jaxmuon.optim.options.deferred import Scheduled
from jaxmuon.optim.options.globs import ByPath, by_path, layerwise_decay
from jaxmuon.optim.routing.auto import AutoRules, auto_rules


@runtime_checkable
class ConfigMapping(Protocol):
    """A dict, or a config library's kind of one."""

    def items(self) -> Any: ...


Number = Scalar | str
"""PyYAML reads `3e-4` as text."""
NumberOrSchedule = Number | optax.Schedule | ConfigMapping

_RULES: dict[str, Callable[..., Rule | AutoRules]] = {
    "muon": Muon,
    "normuon": Muon,
    "adamw": AdamW,
    "frozen": Frozen,
    "auto": auto_rules,
}
_SCHEDULES: dict[str, Callable[..., optax.Schedule]] = {
    "constant": optax.constant_schedule,
    "linear": optax.linear_schedule,
    "polynomial": optax.polynomial_schedule,
    "cosine_decay": optax.cosine_decay_schedule,
    "exponential_decay": optax.exponential_decay,
    "warmup_constant": optax.warmup_constant_schedule,
    "warmup_cosine_decay": optax.warmup_cosine_decay_schedule,
    "warmup_exponential_decay": optax.warmup_exponential_decay_schedule,
}


def as_scalar(name: str, value: Any) -> Any:
    """A number or a schedule. Anything else is left for the argument's own check."""
    if is_mapping(value) and "schedule" in value:
        return _schedule(name, plain(value))
    return _as_number(value)


def as_option(name: str, value: Any) -> Any:
    """A per-parameter option, in which globs, rules and schedules are of their own types."""
    if isinstance(value, ByPath):
        return dataclasses.replace(value, globs=tuple((glob, as_option(name, x)) for glob, x in value.globs))
    if isinstance(value, str):
        return _rule(name, {"name": value}) if value.lower() in _RULES else _as_number(value)
    if is_mapping(value):
        return _from_mapping(name, value)
    if not _is_list(value):
        return value
    if all(map(is_mapping, value)) and any(map(_has_globs, value)):
        return as_option(name, ByPath(tuple(item for entry in value for item in entry.items())))
    return [as_option(name, entry) for entry in value]


def plain(value: Any) -> Any:
    """With dicts and lists in place of a config library's containers, and numbers in place of their text."""
    if is_mapping(value):
        return {key: plain(entry) for key, entry in value.items()}
    return [plain(entry) for entry in value] if _is_list(value) else _as_number(value)


def call_with(name: str, build: Callable[..., Any], fields: Mapping[str, Any]) -> Any:
    """`build(**fields)`, with an error that lists the keys that it takes."""
    signature = inspect.signature(build)
    try:
        signature.bind(**fields)
    except TypeError as error:
        raise ValueError(f"{name} is {dict(fields)}: {error}. Its keys are {list(signature.parameters)}.") from None
    return build(**fields)


def is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or (hasattr(type(value), "items") and hasattr(type(value), "to_dict"))


def _from_mapping(name: str, value: Any) -> Any:
    if _has_globs(value):
        return as_option(name, by_path(value))
    if isinstance(value.get("name"), str):
        return _rule(name, plain(value))
    if isinstance(value.get("schedule"), str):
        return Scheduled(_schedule(name, plain(value)))
    if set(value.keys()) == {"layerwise_decay", "layers"}:
        return layerwise_decay(_as_number(value["layerwise_decay"]), plain(value["layers"]))
    return {key: as_option(name, entry) for key, entry in value.items()}


def _rule(name: str, fields: dict[str, Any]) -> Rule | AutoRules:
    kind = fields.pop("name").lower()
    if kind not in _RULES:
        raise ValueError(f"{name} names the rule {kind!r}, but the rules are {list(_RULES)}.")
    if isinstance(fields.get("split"), dict):
        fields["split"] = call_with(f"A split in {name}", Split, fields["split"])
    if kind == "normuon":
        fields["normuon"] = True
    return call_with(f"The rule {kind} in {name}", _RULES[kind], fields)


def _schedule(name: str, fields: dict[str, Any]) -> optax.Schedule:
    kind = fields.pop("schedule")
    if kind not in list(_SCHEDULES):
        raise ValueError(f"{name} names the schedule {kind!r}, but the schedules are {list(_SCHEDULES)}.")
    return call_with(f"The schedule of {name}", _SCHEDULES[kind], fields)


def _as_number(value: Any) -> Any:
    if not isinstance(value, str) or "e" not in value.lower():
        return value
    try:
        return float(value)
    except ValueError:
        return value


def _has_globs(mapping: Any) -> bool:
    return any("*" in str(key) for key in mapping)


def _is_list(value: Any) -> bool:
    is_named_tuple = hasattr(type(value), "_fields")
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and not is_named_tuple
