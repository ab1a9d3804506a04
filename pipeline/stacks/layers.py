"""Takes NNX layers apart into pure functions and named variables, finding ties by the variables' identity."""

import dataclasses
import enum
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from pipeline.stacks import closures
from pipeline.stacks.bridges import let_bridges_sow
from pipeline.stacks.broadcast import Broadcast, Keywords, keywords_of
from pipeline.stacks.in_stack import InStack
from pipeline.stacks.jaxprs import forwarded_inputs, reached_outputs
from pipeline.stacks.stats import Reducer, Stats

Keys = tuple[str | int, ...]
LayerFn = Callable[..., Any]
Layers = Sequence[LayerFn] | Mapping[str, LayerFn]

_DIGITS = re.compile(r"\d+")


class Shared(nnx.Module):
    """A layer that computes `fn(module, x)`, so that one module can serve in several places and ways.

    A function that closed over the module would hold its weights as constants, and they would get no gradient from it.

    Example:
        An output head that is tied to the embedding:

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import pipeline
        >>> embed = nnx.Embed(10, 4, rngs=nnx.Rngs(0))
        >>> head = pipeline.Shared(embed, lambda embed, x: embed.attend(x))
        >>> head(embed(jnp.arange(3))).shape
        (3, 10)
    """

    def __init__(self, module: Any, fn: Callable[..., Any]) -> None:
        self.module = nnx.data(module)
        self.fn = fn

    def __call__(self, x: PyTree, **broadcast: PyTree) -> PyTree:
        return self.fn(self.module, x, **broadcast)


class _Function(nnx.Module):
    def __init__(self, fn: LayerFn) -> None:
        self.fn = nnx.static(fn)

    def __call__(self, x: PyTree, **broadcast: PyTree) -> PyTree:
        return self.fn(x, **broadcast)


class Role(enum.Enum):
    """Parameters get gradients, state is only read, and random streams are made anew for each call."""

    PARAM = enum.auto()
    STATE = enum.auto()
    RNG = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A variable of the plain model. Layers that are tied hold the same one."""

    keys: Keys
    box: Any  # The user's `nnx.Variable`, or a bare array.

    @functools.cached_property
    def path(self) -> str:
        return path_of(self.keys)

    @property
    def value(self) -> Any:
        (leaf,) = jax.tree.leaves(self.box)
        return leaf

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.value)

    @functools.cached_property
    def dtype(self) -> Any:
        return jnp.result_type(self.value)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def role(self) -> Role:
        if isinstance(self.box, nnx.RngState):
            return Role.RNG
        return Role.PARAM if isinstance(self.box, nnx.Param) else Role.STATE


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer's structure, and its variables under their paths within it."""

    name: str
    module: nnx.Module  # The user's own.
    graphdef: nnx.GraphDef
    treedef: Any
    variables: Mapping[str, Variable]
    skipped_keys: int  # How many leading keys of its state are left out of paths.
    keywords: Keywords

    @property
    def stored_variables(self) -> dict[str, Variable]:
        """Its parameters and state: all but the random streams."""
        return {name: variable for name, variable in self.variables.items() if variable.role is not Role.RNG}

    def as_it_is_now(self) -> "Layer":
        """With its module's static attributes, which `eval()` may since have changed."""
        graphdef, state = _split(self.module)
        if graphdef == self.graphdef:
            return self
        treedef = jax.tree.structure(state)
        if treedef != self.treedef:
            raise ValueError(f"Layer {self.name} has other variables than when its pipeline was made. Make a new one.")
        return dataclasses.replace(self, graphdef=graphdef)

    def apply(
        self, values: Mapping[str, Any], x: PyTree, key: PRNGKeyArray | None, broadcast: Broadcast, reducer: Reducer
    ) -> tuple[PyTree, Stats]:
        """Calls the layer with `values` for its parameters and state. Returns its output and what it sowed."""
        leaves = [
            _fresh_rng(variable, key, index) if variable.role is Role.RNG else values[name]
            for index, (name, variable) in enumerate(self.variables.items())
        ]
        y, sown, after = self._call(leaves, x, broadcast)
        if len(after) != len(leaves):
            raise ValueError(f"Layer {self.name} creates variables when called, which a pipeline would lose.")
        replaced = [
            index
            for index, variable in enumerate(self.variables.values())
            if after[index] is not leaves[index] and (key is None or variable.role is not Role.RNG)
        ]
        if replaced:
            self._check_unchanged(replaced, leaves, x, broadcast)
        by_path = {path_of(keys[self.skipped_keys :]): box.get_value() for keys, box in nnx.to_flat_state(sown)}
        return y, {path: reducer.of_call(path, entries) for path, entries in by_path.items()}

    def _call(self, leaves: list[Any], x: PyTree, broadcast: Broadcast) -> tuple[PyTree, nnx.State, list[Any]]:
        """The output, what was sown, and the variables' values afterwards."""
        module = nnx.merge(self.graphdef, jax.tree.unflatten(self.treedef, leaves))
        let_bridges_sow(module)
        y, sown = nnx.capture(lambda module: module(x, **self.keywords.select(broadcast)), nnx.Intermediate)(module)
        return y, sown, jax.tree.leaves(nnx.state(module))

    def _check_unchanged(self, replaced: Sequence[int], leaves: list[Any], x: PyTree, broadcast: Broadcast) -> None:
        """Refuses a call that changes state, or that uses random numbers although it was given no key.

        That a variable was `replaced` proves nothing, since `nnx.remat` and its like write back even the variables
        that they only read. The traced call shows which values really changed.
        """
        variables = list(self.variables.values())
        leaves = [
            jnp.zeros_like(leaf.stack, shape=leaf.stack.shape[-len(variable.shape) :])
            if isinstance(leaf, InStack)
            else leaf
            for leaf, variable in zip(leaves, variables, strict=True)
        ]
        jaxpr = jax.make_jaxpr(lambda leaves: self._call(leaves, x, broadcast))(leaves).jaxpr
        count = len(leaves)  # They are all of the inputs, and the last of the outputs.
        sources = forwarded_inputs(jaxpr)[-count:]
        changed = [variables[index] for index in replaced if sources[index] != index - count]
        changed_state = [variable for variable in changed if variable.role is not Role.RNG]
        if changed_state:
            raise ValueError(f"Layer {self.name} changes {changed_state[0].path}. Layers only read state: use `sow`.")
        # A bridged Linen module draws keys even if it uses none, so what counts is whether they reach a result.
        streams = [index for index, variable in enumerate(variables) if variable.role is Role.RNG]
        if changed and any(reached_outputs(jaxpr, streams)[:-count]):
            raise ValueError(f"Layer {self.name} draws random numbers, so pass key=.")


def take_apart(layers: Layers) -> list[Layer]:
    """Names every variable by its first use. A list's paths are those of `nnx.Sequential`."""
    if callable(layers):
        raise ValueError("layers must be a list of layers, or a mapping to them. For an nnx.Sequential, pass .layers.")
    is_named = isinstance(layers, Mapping)
    named = dict(layers) if isinstance(layers, Mapping) else {f"layers/{i}": layer for i, layer in enumerate(layers)}
    if not named:
        raise ValueError("layers is empty.")
    if is_named:
        _check_order(list(named))
    by_identity: dict[int, Variable] = {}
    result = []
    for name, layer in named.items():
        module = _as_module(name, layer)
        graphdef, state = _split(module)
        prefix = tuple(int(key) if key.isdecimal() else key for key in name.split("/"))
        skipped = int(is_named and isinstance(layer, Shared))  # A given path names the module, not its wrapper.
        variables = {}
        for key_path, box in jax.tree.leaves_with_path(state, is_leaf=_is_variable):
            keys = tuple(entry.key for entry in key_path[skipped:])
            variables[path_of(keys)] = by_identity.setdefault(id(box), Variable(prefix + keys, box))
        keywords = keywords_of(layer.fn, 2) if isinstance(layer, Shared) else keywords_of(layer, 1)
        result.append(Layer(name, module, graphdef, jax.tree.structure(state), variables, skipped, keywords))
    return result


def _check_order(names: list[str]) -> None:
    """JAX sorts a dict's keys as text, which puts a tenth layer before the second."""
    if names != sorted(names):
        return
    for before, after in itertools.pairwise(names):
        numbers = [[int(digits) for digits in _DIGITS.findall(name)] for name in (before, after)]
        if _DIGITS.sub("", before) == _DIGITS.sub("", after) and numbers[0] > numbers[1]:
            raise ValueError(
                f"layers has {before} before {after}, as a dict does that has passed through a JAX transformation. "
                "Use pipeline.abstract_layers or a collections.OrderedDict, which keep the order."
            )


def hold_as_jax_arrays(layers: Sequence[Layer]) -> None:
    """Converts NumPy parameters in place: a trace shows that a function closes over one only if it is a JAX array."""
    for layer in layers:
        for variable in layer.variables.values():
            if variable.role is Role.PARAM and not isinstance(variable.value, jax.Array | jax.ShapeDtypeStruct):
                variable.box.set_value(jnp.asarray(variable.value))


def path_of(keys: Sequence[Any]) -> str:
    """Joins NNX's keys, or the entries of a JAX key path, into a path such as `layers/0/kernel`."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _split(module: nnx.Module) -> tuple[nnx.GraphDef, nnx.State]:
    """Like `nnx.split`, without what a call outside the pipeline has sown."""
    graphdef, state = nnx.split(module)
    if not any(isinstance(box, nnx.Intermediate) for box in jax.tree.leaves(state, is_leaf=_is_variable)):
        return graphdef, state
    module = nnx.clone(module, variables=False)
    nnx.pop(module, nnx.Intermediate)
    return nnx.split(module)


def _as_module(name: str, layer: Any) -> nnx.Module:
    if not callable(layer):
        raise ValueError(f"Layer {name} is not callable. Use pipeline.Shared(module, fn) to say how to apply it.")
    if isinstance(layer, linen.Module):
        raise ValueError(f"Layer {name} is a Linen module. Wrap it in nnx.bridge.ToNNX(module, rngs).lazy_init(x).")
    return layer if isinstance(layer, nnx.Module) else _Function(layer)


def check_functions(layers: Sequence[Layer], constants: Sequence[Any]) -> None:
    """Refuses at once a function that plainly holds weights. Tracing finds those that one hides in a closure."""
    for layer in layers:
        bound = _bound_modules(layer.module.fn) if isinstance(layer.module, _Function) else []
        weights = closures.arrays_of([nnx.state(module, nnx.Param) for module in bound])
        if not all(closures.is_among(weight, constants) for weight in weights):
            raise ValueError(
                f"Layer {layer.name} is a function bound to a module, whose weights would get no gradient. "
                f"{closures.ADVICE}"
            )


def _bound_modules(fn: Any) -> list[nnx.Module]:
    """The modules that a bound method or a `functools.partial` holds."""
    if isinstance(fn, functools.partial):
        return [module for part in (fn.func, *fn.args, *fn.keywords.values()) for module in _bound_modules(part)]
    return [part for part in (fn, getattr(fn, "__self__", None)) if isinstance(part, nnx.Module)]


def _fresh_rng(variable: Variable, key: PRNGKeyArray | None, index: int) -> Array:
    """A new key for a random stream, or zero for its counter."""
    if not isinstance(variable.box, nnx.RngKey):
        return jnp.zeros(variable.value.shape, variable.value.dtype)
    if key is None:  # A layer may hold a stream that it does not use, as dropout does in evaluation.
        key = jax.random.key(0)
    return jax.random.split(jax.random.fold_in(key, index), variable.value.shape)
