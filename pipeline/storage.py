"""Where each variable is held: like layers in stacks over the stages, and a tied variable once."""

import collections
import fnmatch
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from pipeline.layers import Layer, Role, Variable

STAGE = "stage"

Stacked = dict[str, Array]


class Place(NamedTuple):
    """A variable is `tree[stack][stage, slot]`, or if it is tied, `tree[stack]` with no stage or slot."""

    stack: str
    stage: int | None
    slot: int | None


class Spread(NamedTuple):
    """The mesh axes `names` cut a variable's `axis`, which is negative so that it also holds in a stack."""

    axis: int
    names: tuple[str, ...]


class Storage:
    """Maps the plain model's variables to a flat dict of sharded arrays, and back.

    Attributes:
        places: Each variable's place, by plain path.
        specs: How each variable is sharded when a layer sees it, by plain path.
        spreads: For each stack of parameters that is held in finer shards than that, where it is cut further.
        kinds: For each layer, a number that it shares with the layers that differ from it only in untied values.
        slots: For each layer, its index among the layers of its kind on its stage.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        stages: Sequence[int],
        mesh: Mesh,
        specs: Mapping[str, PartitionSpec],
        spread_over: Sequence[str],
    ) -> None:
        stored = [{name: v for name, v in layer.variables.items() if v.role is not Role.RNG} for layer in layers]
        uses = collections.Counter(variable for variables in stored for variable in variables.values())
        self.mesh = mesh
        self.variables = {variable.path: variable for variable in uses}
        if len(self.variables) < len(uses):
            raise ValueError("Two variables have the same path. Give the layers paths that do not overlap.")
        self.specs = _match_specs(specs, self.variables, mesh)
        self.places: dict[str, Place] = {}
        self.kinds: list[int] = []
        self.slots: list[int] = []
        kind_of: dict[Any, int] = {}
        filled: collections.Counter[tuple[int, int]] = collections.Counter()
        for layer, variables, stage in zip(layers, stored, stages, strict=True):
            signature = tuple(
                v if uses[v] > 1 else (jnp.shape(v.value), jnp.result_type(v.value), self.specs[v.path])
                for v in variables.values()
            )
            kind = kind_of.setdefault((layer.graphdef, layer.treedef, signature), len(kind_of))
            slot = filled[kind, stage]
            filled[kind, stage] += 1
            self.kinds.append(kind)
            self.slots.append(slot)
            for name, variable in variables.items():
                tied = Place(f"tied/{variable.path}", None, None)
                self.places[variable.path] = tied if uses[variable] > 1 else Place(f"stack{kind}/{name}", stage, slot)
        self._members: dict[str, list[str]] = collections.defaultdict(list)
        for path, place in self.places.items():
            self._members[place.stack].append(path)
        self.spreads = {
            stack: spread
            for stack, (path, *_) in self._members.items()
            if (spread := _spread(self.variables[path], self.specs[path], mesh, spread_over))
        }

    def held_spec(self, path: str) -> PartitionSpec:
        """How a variable is sharded within its stage between calls."""
        spec = self.specs[path]
        if (spread := self.spreads.get(self.places[path].stack)) is None:
            return spec
        entries = [*spec, *[None] * (jnp.ndim(self.variables[path].value) - len(spec))]
        entries[spread.axis] = (*jax.tree.leaves(entries[spread.axis]), *spread.names)
        return PartitionSpec(*entries)

    def with_role(self, role: Role) -> dict[str, Variable]:
        return {path: variable for path, variable in self.variables.items() if variable.role is role}

    def shardings(self, paths: Collection[str]) -> dict[str, NamedSharding]:
        """The shardings of the stacks that hold `paths`."""
        shardings = {}
        for path in paths:
            stack, stage, _ = self.places[path]
            leading = () if stage is None else (STAGE, None)
            shardings[stack] = NamedSharding(self.mesh, PartitionSpec(*leading, *self.held_spec(path)))
        return shardings

    def abstract(self, role: Role) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape, dtype and sharding of each stack."""
        stacks = {}
        for stack, sharding in self.shardings(self.with_role(role)).items():
            value = self.variables[self._members[stack][0]].value
            shape = self._leading_shape(stack) + jnp.shape(value)
            stacks[stack] = jax.ShapeDtypeStruct(shape, jnp.result_type(value), sharding=sharding)
        return stacks

    def check(self, name: str, stacked: Stacked, role: Role) -> None:
        """Refuses a tree from another layout, which indexing would otherwise clamp to without a word."""
        expected = {stack: array.shape for stack, array in self.abstract(role).items()}
        given = {stack: getattr(array, "shape", None) for stack, array in stacked.items()}
        for stack in [*expected, *given]:
            if given.get(stack) != expected.get(stack):
                raise ValueError(
                    f"{name} must be shaped like pipe.{name}(), in which {stack} is {expected.get(stack, 'absent')}, "
                    f"but it is {given.get(stack, 'absent')}."
                )

    def stack(self, values: Mapping[str, Any]) -> Stacked:
        for path, value in values.items():
            if isinstance(value, jax.ShapeDtypeStruct):
                raise ValueError(f"{path} is abstract, so it has no value to stack.")
            if jnp.shape(value) != (shape := jnp.shape(self.variables[path].value)):
                raise ValueError(f"{path} has shape {jnp.shape(value)}, but the layer's has {shape}.")
        shardings = self.shardings(values)

        def stack_all(values: Mapping[str, Array]) -> Stacked:
            return {stack: self._arrange(stack, values, jnp) for stack in shardings}

        return jax.jit(stack_all, out_shardings=shardings)(dict(values))

    def unstack(self, stacked: Stacked) -> nnx.State:
        if unknown := stacked.keys() - self._members.keys():
            raise ValueError(f"{min(unknown)} is not a stack of this pipeline.")

        def members(stack: str, array: Array) -> dict[str, Array]:
            paths = self._members[stack]
            if self.places[paths[0]].stage is None:
                return {paths[0]: array}
            whole = jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(None, None, *self.specs[paths[0]])))
            return {path: whole[self.places[path][1:]] for path in paths}

        parts = jax.jit(lambda stacked: [members(*item) for item in stacked.items()])(stacked)
        return self.plain_tree({path: value for part in parts for path, value in part.items()})

    def stack_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        stacked = {}
        for stack in self.shardings(options):
            own = {path: options[path] for path in self._members[stack]}
            if all(isinstance(option, numbers.Number | np.generic | np.ndarray | jax.Array) for option in own.values()):
                # Options are arrays over leading axes, so they broadcast the other way round from NumPy's.
                aligned = np.broadcast_arrays(*(np.asarray(option).T for option in own.values()))
                stacked[stack] = self._arrange(stack, {path: a.T for path, a in zip(own, aligned, strict=True)}, np)
                continue
            (first, option), *others = ((path, self._restated(path, option)) for path, option in own.items())
            for path, other in others:
                if other != option:
                    raise ValueError(
                        f"{first} and {path} share a stack, so their options must agree, but they are {option} and "
                        f"{other}. To freeze part of a stack, give it a ratio of 0."
                    )
            stacked[stack] = option
        return stacked

    def plain_tree(self, values: Mapping[str, Any]) -> nnx.State:
        """Boxes values as their variables are boxed, and nests them by path."""
        variables = [self.variables[path] for path in values]
        return nnx.from_flat_state({v.keys: jax.tree.structure(v.box).unflatten([values[v.path]]) for v in variables})

    def by_path(self, tree: PyTree) -> dict[str, Any]:
        """Flattens a plain tree, boxed or not, that holds all the parameters, all the state, or both."""
        leaves = jax.tree.leaves_with_path(nnx.as_pure(tree))
        values = {jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in leaves}
        if "" in values:
            raise ValueError(f"Expected a tree with a leaf for each variable, as jaxmuon.resolve gives, not {tree!r}.")
        if unknown := values.keys() - self.variables.keys():
            raise ValueError(f"{min(unknown)} is not a variable of the pipeline's layers.")
        roles = {self.variables[path].role for path in values}
        if missing := [path for role in roles for path in self.with_role(role) if path not in values]:
            raise ValueError(f"The tree has no entry for {missing[0]}.")
        return values

    def _leading_shape(self, stack: str) -> tuple[int, ...]:
        slots = [slot for path in self._members[stack] if (slot := self.places[path].slot) is not None]
        return (self.mesh.shape[STAGE], max(slots) + 1) if slots else ()

    def _arrange(self, stack: str, values: Mapping[str, Any], xp: Any) -> Any:
        """Builds `[stage, slot, ...]`, with zeros where a stage has fewer layers of the kind than another."""
        first, leading = values[self._members[stack][0]], self._leading_shape(stack)
        if not leading:
            return first
        at = {self.places[path][1:]: values[path] for path in self._members[stack]}
        rows = [at.get(index, xp.zeros_like(first)) for index in np.ndindex(leading)]
        return xp.stack(rows).reshape(*leading, *first.shape)

    def _restated(self, path: str, option: Any) -> Any:
        # An optimizer rule that counts axes from the front would name other axes in a stack.
        return option.for_shape(jnp.shape(self.variables[path].value)) if hasattr(option, "for_shape") else option


def axes_of(spec: PartitionSpec) -> list[str]:
    """The mesh axes that a spec splits over."""
    return jax.tree.leaves(tuple(spec))


def _spread(variable: Variable, spec: PartitionSpec, mesh: Mesh, axes: Sequence[str]) -> Spread | None:
    """Cuts the first axis of a parameter that divides among the replicas that hold the same shard of it."""
    names = tuple(name for name in axes if name not in axes_of(spec) and mesh.shape[name] > 1)
    if variable.role is not Role.PARAM or not names:
        return None
    shard, count = (
        NamedSharding(mesh, spec).shard_shape(jnp.shape(variable.value)),
        math.prod(map(mesh.shape.__getitem__, names)),
    )
    return next((Spread(axis, names) for axis in range(-len(shard), 0) if shard[axis] % count == 0), None)


def _match_specs(
    specs: Mapping[str, PartitionSpec], variables: Mapping[str, Variable], mesh: Mesh
) -> dict[str, PartitionSpec]:
    matched: dict[str, PartitionSpec] = {}
    for glob, spec in specs.items():
        paths = [path for path in variables if fnmatch.fnmatchcase(path, glob)]
        if not paths:
            raise ValueError(f"specs has {glob!r}, which matches no variable.")
        if not set(axes_of(spec)) <= set(mesh.axis_names) - {STAGE}:
            raise ValueError(f"specs gives {glob!r} {spec}, but may use only the mesh's axes other than {STAGE!r}.")
        matched = dict.fromkeys(paths, spec) | matched
    for path, spec in matched.items():
        shape = jnp.shape(variables[path].value)
        parts = [math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes)) for axes in spec]
        if len(parts) > len(shape) or any(size % part for size, part in zip(shape, parts, strict=False)):
            raise ValueError(f"specs gives {path} {spec}, but its shape {shape} does not divide by {tuple(parts)}.")
    return dict.fromkeys(variables, PartitionSpec()) | matched
