"""Linen modules inside `nnx.bridge.ToNNX`, which by itself drops whatever they sow."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import core, errors, nnx, traverse_util
from flax.nnx.bridge import ToNNX

_NEVER_SOWN = "params", "batch_stats", "cache", "perturbations"


class _SowingBridge(ToNNX):
    """Applies the Linen module with its variables read-only, and sows in NNX what that one sows."""

    def __call__(self, *args: Any, rngs: Any = None, method: Any = None, mutable: Any = None, **kwargs: Any) -> Any:
        keys = _linen_keys(self.to_nnx__rngs if rngs is None else rngs)

        def apply(variables: dict[str, Any], mutable: Any) -> Any:
            return self.to_nnx__module.apply(variables, *args, rngs=keys, method=method, mutable=mutable, **kwargs)

        stored = self._linen_variables()  # With what `lazy_init` has sown, to which a call would add.
        variables = {name: stored[name] for name in stored if not _is_sown(name, stored, apply)}
        y, sown = apply(variables, core.DenyList([*_NEVER_SOWN, *variables]))
        entries = traverse_util.flatten_dict(sown)
        n_collections = collections.Counter(path[1:] for path in entries)
        for (collection, *path), values in entries.items():
            name = "/".join(path) if n_collections[tuple(path)] == 1 else f"{'/'.join(path)}.{collection}"
            for value in values if type(values) is tuple else [values]:
                self.sow(nnx.Intermediate, name, value)
        return y

    def _linen_variables(self) -> dict[str, Any]:
        """By collection. They are not boxed, or Linen would constrain their sharding, which `shard_map` refuses."""
        attributes = {name: x for name, x in vars(self).items() if not name.startswith(("to_nnx__", "__", "_pytree__"))}
        variables: dict[Any, Any] = traverse_util.flatten_dict(attributes)
        values = {
            (nnx.variable_name_from_type(type(variable), allow_register=True), *keys): variable.get_value()
            for keys, variable in variables.items()
        }
        return traverse_util.unflatten_dict(values)


def _is_sown(collection: str, variables: dict[str, Any], apply: Callable[[dict[str, Any], Any], Any]) -> bool:
    """Whether the module runs without that collection, and yet writes it where it may. Its name tells nothing."""
    if collection in _NEVER_SOWN:
        return False
    others = {name: values for name, values in variables.items() if name != collection}
    try:
        jax.eval_shape(lambda: apply(others, False))
    except errors.ScopeCollectionNotFound:
        return False
    return bool(jax.tree.leaves(jax.eval_shape(lambda: apply(others, [collection])[1])))


def let_bridges_sow(module: nnx.Module) -> None:
    """Changes the module, which must be the pipeline's own copy."""
    for _, part in nnx.iter_modules(module):
        if isinstance(part, ToNNX):
            object.__setattr__(part, "__class__", _sowing(type(part)))


@functools.cache
def _sowing(kind: type) -> type:
    return _SowingBridge if kind is ToNNX else type(kind.__name__, (kind, _SowingBridge), {})


def _linen_keys(rngs: nnx.Rngs | jax.Array | None) -> dict[str, Any]:
    if rngs is None:
        return {}
    if not isinstance(rngs, nnx.Rngs):
        return {"params": rngs}
    keys = {name: stream() for name, stream in rngs.items()}
    if "default" in keys and "params" not in keys:  # Linen falls back on that one.
        keys["params"] = keys.pop("default")
    return keys
