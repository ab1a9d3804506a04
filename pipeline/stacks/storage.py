"""Where each variable is held: like layers in stacks over the stages, and a tied variable once."""

import collections
import fnmatch
import math
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from pipeline.stacks.layers import Layer, Role, Variable
from pipeline.stacks.layout import resolve_layout

STAGE = "stage"
_STACK_NAME = re.compile(r"(stack\d+)(_[0-9a-f]{8})?(/.+)")

Stacked = dict[str, Array]
"""Parameters, gradients or state, by the names of their stacks."""
StackedLike = Mapping[str, Array | np.ndarray]


class Place(NamedTuple):
    """A variable is `tree[stack][stage, slot]`, or if it is tied, `tree[stack]` with no stage or slot.

    Example:
        >>> import jax
        >>> from flax import nnx
        >>> import pipeline
        >>> mesh = jax.make_mesh((1,), ("stage",), (jax.sharding.AxisType.Auto,))
        >>> layers = [nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2)]
        >>> pipe = pipeline.Pipeline(layers, lambda y, _: y.sum(), mesh, microbatches=1)
        >>> pipe.places["layers/1/kernel"]
        Place(stack='stack0/kernel', stage=0, slot=1)
    """

    stack: str
    stage: int | None
    slot: int | None


class FsdpAxis(NamedTuple):
    """The axis along which a parameter is sharded among data-parallel replicas between calls.

    Attributes:
        axis: Negative, so that it is the same axis of the parameter's stack.
        mesh_axes: The mesh axes of the replicas.
    """

    axis: int
    mesh_axes: tuple[str, ...]

    def all_gather(self, shard: Array) -> Array:
        return jax.lax.all_gather(shard, self.mesh_axes, axis=shard.ndim + self.axis, tiled=True)

    def reduce_scatter(self, grad: Array) -> Array:
        return jax.lax.psum_scatter(grad, self.mesh_axes, scatter_dimension=grad.ndim + self.axis, tiled=True)


class Storage:
    """Gives each of the plain model's variables a place in a flat dict of sharded arrays.

    Attributes:
        variables: The parameters and state by plain path, which is their path in the model without a pipeline.
        places: Each variable's place, by plain path.
        members: The plain paths of the variables in each stack.
        specs: How each variable is sharded when a layer sees it, by plain path.
        fsdp_axes: The further axis along which a stack of parameters is sharded between calls, if it has one.
        kinds: For each layer, a number that it shares with the layers that differ from it only in untied values.
        slots: For each layer, its index among the layers of its kind on its stage.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        stages: Sequence[int],
        mesh: Mesh | AbstractMesh,
        specs: Any,
        fsdp_over: Sequence[str],
    ) -> None:
        uses = collections.Counter(variable for layer in layers for variable in layer.stored_variables.values())
        tied = {variable for variable, count in uses.items() if count > 1}
        self.mesh = mesh
        self.variables = {variable.path: variable for variable in uses}
        if len(self.variables) < len(uses):
            raise ValueError("Two variables have the same path. Give the layers paths that do not overlap.")
        self.specs = _match_specs(specs, self.variables, mesh)
        self.kinds = _number_kinds(layers, tied, self.specs)
        self.slots = _number_slots(self.kinds, stages)

        labels = _label_kinds(self.kinds, stages, mesh.shape[STAGE])
        self.places: dict[str, Place] = {}
        for layer, kind, stage, slot in zip(layers, self.kinds, stages, self.slots, strict=True):
            for name, variable in layer.stored_variables.items():
                if variable in tied:
                    self.places[variable.path] = Place(f"tied/{variable.path}", None, None)
                else:
                    self.places[variable.path] = Place(f"{labels[kind]}/{name}", stage, slot)

        self.members: dict[str, list[str]] = {}
        for path, place in self.places.items():
            self.members.setdefault(place.stack, []).append(path)

        self.fsdp_axes: dict[str, FsdpAxis] = {}
        for stack, (path, *_) in self.members.items():
            fsdp = _choose_fsdp_axis(self.variables[path], self.specs[path], mesh, fsdp_over)
            if fsdp:
                self.fsdp_axes[stack] = fsdp

    @property
    def names_by_bare_name(self) -> dict[str, str]:
        """The stacks' names, by what is left of them without the mark of their layout."""
        return {_STACK_NAME.sub(r"\1\3", name): name for name in self.members}

    def check_names(self, names: Collection[Any]) -> None:
        """Refuses the stacks of another layout, whose shapes may well be the same."""
        for name in names:
            match = isinstance(name, str) and name not in self.members and _STACK_NAME.fullmatch(name)
            own = match and self.names_by_bare_name.get(match[1] + match[3])
            if not own:
                continue
            advice = "Move them with pipe.stack(other.unstack(tree)), or with other.save and pipe.restore."
            if name in self.names_by_bare_name:
                advice += " If an earlier jaxmuon stored them from this very layout, pass them through pipe.adopt."
            raise ValueError(f"{name} is from another layout than this pipeline's {own}, with other layers. {advice}")

    def held_spec(self, path: str) -> PartitionSpec:
        """How a variable is sharded within its stage between calls: by its spec, and along its FSDP axis."""
        spec = self.specs[path]
        fsdp = self.fsdp_axes.get(self.places[path].stack)
        if fsdp is None:
            return spec
        entries = [*spec] + [None] * (len(self.variables[path].shape) - len(spec))
        entries[fsdp.axis] = (*jax.tree.leaves(entries[fsdp.axis]), *fsdp.mesh_axes)
        return PartitionSpec(*entries)

    def whole_stacks(self, name: str, paths: Collection[str]) -> frozenset[str]:
        """The stacks of these paths, which the argument `name` must list with all their members."""
        given = set(paths)
        unknown = given - self.places.keys()
        if unknown:
            raise ValueError(f"{name} has {min(unknown)!r}, which is not the path of a variable.")
        stacks = frozenset(self.places[path].stack for path in given)
        missing = {path for stack in stacks for path in self.members[stack]} - given
        if missing:
            raise ValueError(f"{name} must treat like layers alike, so add {min(missing)!r}.")
        return stacks

    def with_role(self, role: Role) -> dict[str, Variable]:
        return {path: variable for path, variable in self.variables.items() if variable.role is role}

    def shardings(self, paths: Collection[str]) -> dict[str, NamedSharding]:
        """The shardings of the stacks that hold `paths`."""
        shardings = {}
        for path in paths:
            stack, stage, _ = self.places[path]
            if stack not in shardings:
                leading = () if stage is None else (STAGE, None)
                shardings[stack] = NamedSharding(self.mesh, PartitionSpec(*leading, *self.held_spec(path)))
        return shardings

    def abstract(self, role: Role) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape, dtype and sharding of each stack."""
        stacks = {}
        for stack, sharding in self.shardings(self.with_role(role)).items():
            member = self.variables[self.members[stack][0]]
            shape = self.leading_shape(stack) + member.shape
            stacks[stack] = jax.ShapeDtypeStruct(shape, member.dtype, sharding=sharding)
        return stacks

    def check(self, name: str, stacked: Mapping[str, Any], role: Role) -> None:
        """Refuses a tree from another layout, where an index out of range would silently be clamped."""
        self.check_names(stacked)
        expected = {stack: array.shape for stack, array in self.abstract(role).items()}
        given = {stack: getattr(array, "shape", None) for stack, array in stacked.items()}
        for stack in [*expected, *given]:
            if given.get(stack) != expected.get(stack):
                raise ValueError(
                    f"{name} must be shaped like pipe.{name}(), in which {stack} is {expected.get(stack, 'absent')}, "
                    f"but it is {given.get(stack, 'absent')}."
                )

    def plain_tree(self, values: Mapping[str, Any]) -> nnx.State:
        """Boxes values as their variables are boxed, and nests them by path."""
        boxed = {}
        for path, value in values.items():
            variable = self.variables[path]
            boxed[variable.keys] = jax.tree.structure(variable.box).unflatten([value])
        return nnx.from_flat_state(boxed)

    def position(self, path: str) -> tuple[int | None, int | None]:
        place = self.places[path]
        return place.stage, place.slot

    def leading_shape(self, stack: str) -> tuple[int, ...]:
        """The numbers of stages and of slots, or nothing for a tied variable."""
        places = [self.places[path] for path in self.members[stack]]
        slots = [place.slot for place in places if place.slot is not None]
        return (self.mesh.shape[STAGE], max(slots) + 1) if slots else ()

    def arrange(self, stack: str, values: Mapping[str, Any], xp: ModuleType) -> Any:
        """Builds `[stage, slot, ...]` in NumPy or `jax.numpy`, with zeros in the slots that no layer fills."""
        first = values[self.members[stack][0]]
        leading = self.leading_shape(stack)
        if not leading:
            return first
        filled = {self.position(path): values[path] for path in self.members[stack]}
        rows = [filled[position] if position in filled else xp.zeros_like(first) for position in np.ndindex(leading)]
        return xp.stack(rows).reshape(*leading, *first.shape)


def axes_of(spec: PartitionSpec) -> list[str]:
    """The mesh axes that a spec splits over."""
    return jax.tree.leaves(tuple(spec))


def _number_kinds(layers: Sequence[Layer], tied: Collection[Variable], specs: Mapping[str, PartitionSpec]) -> list[int]:
    """Layers are of one kind if they have the same structure and ties, and their other variables the same types."""
    seen: dict[Any, int] = {}
    kinds = []
    for layer in layers:
        variables = tuple(
            variable if variable in tied else (variable.shape, variable.dtype, specs[variable.path])
            for variable in layer.stored_variables.values()
        )
        kinds.append(seen.setdefault((layer.graphdef, layer.treedef, variables), len(seen)))
    return kinds


def _label_kinds(kinds: Sequence[int], stages: Sequence[int], stage_count: int) -> dict[int, str]:
    """Each kind's name. It has a digest of its layers' stages, unless they are those of the default layout.

    So two stacks of one name and shape hold the same layers in the same slots.
    """
    counts = resolve_layout(None, np.ones(len(kinds)), stage_count)
    default_stages = np.repeat(np.arange(stage_count), counts)
    labels = {}
    for kind in set(kinds):
        own, default = (np.compress(np.equal(kinds, kind), x).tolist() for x in (stages, default_stages))
        labels[kind] = f"stack{kind}" if own == default else f"stack{kind}_{zlib.crc32(str(own).encode()):08x}"
    return labels


def _number_slots(kinds: Sequence[int], stages: Sequence[int]) -> list[int]:
    filled = collections.Counter()
    slots = []
    for kind, stage in zip(kinds, stages, strict=True):
        slots.append(filled[kind, stage])
        filled[kind, stage] += 1
    return slots


def _choose_fsdp_axis(
    variable: Variable, spec: PartitionSpec, mesh: Mesh | AbstractMesh, fsdp_over: Sequence[str]
) -> FsdpAxis | None:
    """The first axis of a parameter that divides evenly among the replicas that would hold the same shard of it."""
    mesh_axes = tuple(name for name in fsdp_over if name not in axes_of(spec) and mesh.shape[name] > 1)
    if variable.role is not Role.PARAM or not mesh_axes:
        return None
    replicas = math.prod(mesh.shape[name] for name in mesh_axes)
    shard = NamedSharding(mesh, spec).shard_shape(variable.shape)
    for axis in range(-len(shard), 0):
        if shard[axis] % replicas == 0:
            return FsdpAxis(axis, mesh_axes)
    return None


def _matching_paths(glob: str, paths: Collection[str]) -> list[str]:
    """A glob without wildcards is looked up, since there may be one for each of thousands of variables."""
    if not any(wildcard in glob for wildcard in "*?["):
        return [glob] if glob in paths else []
    return [path for path in paths if fnmatch.fnmatchcase(path, glob)]


def _as_spec(entries: Any) -> PartitionSpec:
    """A config has a list for a spec, and for an axis that several mesh axes split."""
    if isinstance(entries, PartitionSpec):
        return entries
    if isinstance(entries, str):
        raise ValueError(f"specs needs a PartitionSpec or a list with an entry for each axis, but has {entries!r}.")
    return PartitionSpec(*(entry if entry is None or isinstance(entry, str) else tuple(entry) for entry in entries))


def _match_specs(specs: Any, variables: Mapping[str, Variable], mesh: Mesh | AbstractMesh) -> dict[str, PartitionSpec]:
    """Each variable's spec. One that no glob matches is replicated."""
    matched: dict[str, PartitionSpec] = {}
    for glob, entries in specs.items():
        spec = _as_spec(entries)
        paths = _matching_paths(glob, variables)
        if not paths:
            raise ValueError(f"specs has {glob!r}, which matches no variable.")
        if not set(axes_of(spec)) <= set(mesh.axis_names) - {STAGE}:
            raise ValueError(f"specs gives {glob!r} {spec}, but may use only the mesh's axes other than {STAGE!r}.")
        if glob != "*" and all(path in matched for path in paths):
            raise ValueError(f"specs has {glob!r}, but earlier globs take all that it matches. Move it to the front.")
        for path in paths:
            matched.setdefault(path, spec)  # The first match wins.
    for path, spec in matched.items():
        shape = variables[path].shape
        parts = [math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes)) for axes in spec]
        if len(parts) > len(shape) or any(size % part for size, part in zip(shape, parts, strict=False)):
            raise ValueError(f"specs gives {path} {spec}, but its shape {shape} does not divide by {tuple(parts)}.")
    return dict.fromkeys(variables, PartitionSpec()) | matched
