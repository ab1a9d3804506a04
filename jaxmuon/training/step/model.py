"""Lays a model out on a mesh: which stage runs which layers, and which devices share which weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Key, PyTree

from jaxmuon.models import ModelConfig, PipelineLayer
from jaxmuon.models.axes import Group, MeshAxes
from jaxmuon.models.family import abstract_model, model_code
from jaxmuon.models.layers.experts.moe import Router
from jaxmuon.models.layers.precision import once_a_step, use_float8
from jaxmuon.models.lora import add_adapters
from jaxmuon.models.ops import choices_saveable, dear_saveable, products_saveable
from jaxmuon.models.settings import LoraConfig, LossConfig
from jaxmuon.models.weights import active_size, declaration_of, variables_by_path
from jaxmuon.optim import leaves_by_path
from jaxmuon.training.cluster.layout import BATCH_AXES, Layout
from jaxmuon.training.cluster.mesh import linked_neighbours
from jaxmuon.training.state import Stacks
from jaxmuon.training.step.qk_clip import MAX_STATS, sow_largest_logits
from pipeline import Pipeline, Shared, balanced_layout

_POLICIES: dict[str, Callable[..., Any]] = {
    "full": choices_saveable,
    "partial": dear_saveable,
    "selective": products_saveable,
    "none": jax.checkpoint_policies.everything_saveable,
}
_NO_ADAPTERS = LoraConfig()
# With their sorting and their exchange, routed experts take so many times as long as dense products. Modelled on H100s.
_ROUTED_SLOWNESS = 2.5


class PipelinedModel:
    """A run's model as a pipeline of abstract layers. Its input is the tokens and the family's `pipeline_batch`.

    `devices_per_host` is for devices that are not there, and so cannot say which of them fast links join.

    Attributes:
        variables: The model's abstract variables, by path.
        layers: Its `PipelineLayer`s, by name and in order.
        costs: Each layer's multiply-adds for a token, by name and in order.
        durations: Each layer's time, in the same unit. They balance the stages.
        chunks: The names of the layers in each chunk.
        pipe: The pipeline.
        base: Under LoRA, the paths of the parameters that are no adapters.
        base_stacks: The stacks that hold those.
        abstract_params: The plain tree of all other parameters, to write options against.
        evaluation_pipe: The same in `eval()` mode.
        is_random: Whether the layers hold random streams.
        sows_logits: Whether they have attention that tells its largest logits.
    """

    def __init__(
        self,
        family: ModelConfig,
        loss: LossConfig,
        seq_len: int,
        layout: Layout,
        mesh: Mesh | AbstractMesh,
        devices_per_host: int | None = None,
        in_float8: bool = False,
        lora: LoraConfig = _NO_ADAPTERS,
    ) -> None:
        self._in_float8 = in_float8
        self._loss = loss
        self._seq_len = seq_len
        self._layout = layout
        self._mesh = mesh
        self._axes = _mesh_axes(layout, mesh, devices_per_host or linked_neighbours(mesh))
        self._family = family.for_training(seq_len, loss)
        self._model = abstract_model(self._family, self._axes)
        self.base = frozenset(variables_by_path(self._model, nnx.Param) if lora.rank else ())
        add_adapters(self._model, lora)
        self.sows_logits = sow_largest_logits(self._model)
        if in_float8 and not use_float8(self._model):
            raise ValueError(
                f"dtype is float8, but {family.model_type} has none of jaxmuon's own projections or experts, which "
                "alone can use it. Set it to bfloat16."
            )
        self.variables = variables_by_path(self._model)
        self.is_random = bool(nnx.state(self._model, nnx.RngState))
        self.layers = self._layers_of(self._model)
        self.costs = {name: active_size(x.module) if x.cost is None else x.cost for name, x in self.layers.items()}
        self.durations = {name: self.costs[name] + _routing_delay(x) for name, x in self.layers.items()}
        self.chunks = self.balance(mesh.shape["stage"] * layout.chunks_per_stage)
        self.pipe = self.evaluation_pipe = self._pipeline(self.layers)
        self._check_variables()
        self.base_stacks = sorted({place.stack for path, place in self.pipe.places.items() if path in self.base})
        self.abstract_params = nnx.filter_state(
            self.pipe.abstract_params(), lambda keys, _: "/".join(map(str, keys)) not in self.base
        )
        deterministic = nnx.clone(self._model)
        deterministic.eval()
        if nnx.graphdef(deterministic) != nnx.graphdef(self._model):
            self.evaluation_pipe = self._pipeline(self._layers_of(deterministic))

    @property
    def active_parameters(self) -> int:
        return active_size(self._model)

    @property
    def routers(self) -> list[Router]:
        """One for each time that a token passes it."""
        modules = (module for layer in self.layers.values() for _, module in nnx.iter_modules(layer.module))
        return [module for module in modules if isinstance(module, Router)]

    @functools.cached_property
    def router_states(self) -> dict[str, set[str]]:
        """For each variable that steers a router and is no parameter, the paths of that router's weights."""
        states = {}
        for keys, module in nnx.iter_modules(self._model):
            if isinstance(module, Router):
                paths = {name: "/".join(map(str, (*keys, name))) for name in variables_by_path(module)}
                weights = {paths[name] for name in variables_by_path(module, nnx.Param)}
                states |= dict.fromkeys(set(paths.values()) - weights, weights)
        return states

    @property
    def flops_per_token(self) -> float:
        """Of the forward and backward passes, as in PaLM (arXiv 2204.02311), but only for keys that a query reads.

        Recomputation and the optimizer do not count, and frozen weights count like any others, but for a base
        under LoRA.
        """
        return (4 if self.base else 6) * sum(self.costs.values()) + self._family.attention_flops(
            self._seq_len, self._loss
        )

    @property
    def parameter_count(self) -> int:
        return sum(variable.size for variable in self.variables.values() if isinstance(variable, nnx.Param))

    @property
    def adapter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_params)) if self.base else 0

    def stack_options(self, tree: PyTree) -> dict[str, Any]:
        """As the pipeline's, for a tree like `abstract_params`. No stack has both adapters and weights of the base."""
        stacked = self.pipe.stack_options(dict.fromkeys(self.base, 0) | leaves_by_path(tree))
        return {stack: option for stack, option in stacked.items() if stack not in self.base_stacks}

    def init(self, key: Key[Array, ""]) -> tuple[Stacks, Stacks]:
        """The parameters and the other variables. A key gives the same values in every layout."""

        def make_layers(key: Key[Array, ""]) -> dict[str, Shared]:
            with model_code():
                model = self._family.build(nnx.Rngs(key), self._axes)
            sow_largest_logits(model)  # The pipeline expects the very layers that it was made from.
            if self._in_float8:
                use_float8(model)
            return _with_batch(self._layers_of(model))

        declared = {path: declaration_of(variable).initializer for path, variable in self.variables.items()}
        initializers = {path: initializer for path, initializer in declared.items() if initializer}
        params = self.pipe.init(make_layers, key, initializers=initializers)
        return params, self.pipe.init_state(make_layers, key, initializers=initializers)

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        """For each variable, the name of the first layer to use it."""
        uses = {f"{name}/{path}": name for name, x in self.layers.items() for path in variables_by_path(x.module)}
        return {path: uses[path] for path in self.variables}

    def depths(self) -> dict[str, int]:
        """For each variable, how far the first layer to use it is below the top."""
        by_layer = {
            name: len(self.layers) - index if layer.depth is None else layer.depth
            for index, (name, layer) in enumerate(self.layers.items(), 1)
        }
        return {path: by_layer[name] for path, name in self.owners.items()}

    def balance(self, chunks: int) -> list[list[str]]:
        """The names of the layers in each of so many chunks of like cost."""
        groups: list[list[str]] = []
        for name, layer in self.layers.items():
            if layer.with_previous and groups:
                groups[-1].append(name)
            else:
                groups.append([name])
        counts = balanced_layout([sum(self.durations[name] for name in group) for group in groups], chunks)
        remaining = iter(groups)
        return [[name for group in itertools.islice(remaining, count) for name in group] for count in counts]

    def _layers_of(self, model: nnx.Module) -> dict[str, PipelineLayer]:
        with model_code():
            layers = self._family.pipeline_layers(model, self._loss)
        if not (isinstance(layers, dict) and layers and all(isinstance(x, PipelineLayer) for x in layers.values())):
            raise ValueError("pipeline_layers must return a dict from paths to jaxmuon.models.PipelineLayer.")
        return layers

    def _pipeline(self, layers: Mapping[str, PipelineLayer]) -> Pipeline:
        layout = self._layout
        return Pipeline(
            _with_batch(layers),
            _last_output,
            self._mesh,
            microbatches=layout.microbatches,
            schedule=layout.schedule,  # pyright: ignore[reportArgumentType]
            chunks_per_stage=layout.chunks_per_stage,
            layout=[len(chunk) for chunk in self.chunks],
            costs=list(self.durations.values()),
            policy=_POLICIES[layout.recompute],
            max_stats=MAX_STATS if self.sows_logits else (),
            batch_axes=BATCH_AXES,
            specs={
                path: declaration_of(x).sharding
                for path, x in self.variables.items()
                if len(declaration_of(x).sharding)
            },
            layer_axes=self._axes.tensor,
            shard_weights="layer" if layout.fsdp else not self.base,  # A gathered base would be held twice.
            in_place=[path for path, x in self.variables.items() if declaration_of(x).in_place],
            prepare=once_a_step(self._model),
        )

    def _check_variables(self) -> None:
        places = self.pipe.places
        name = self._family.model_type
        missing = self.variables.keys() - places.keys()
        if missing:
            others = places.keys() - self.variables.keys()
            instead = f", which have {min(others)} instead" if others else ""
            raise ValueError(
                f"{min(missing)} of {name} is not among its pipeline_layers{instead}. Each module must be in one, and "
                "the first to use it must be named by its path in the model. Keep a tied one under a single attribute."
            )
        strays = places.keys() - self.variables.keys()
        if strays:
            raise ValueError(f"The pipeline_layers of {name} have {min(strays)}, which build did not put in the model.")
        for path, variable in self.variables.items():
            if not isinstance(variable, nnx.Variable):
                raise ValueError(f"{path} of {name} is a bare array. Make it an nnx.Param, or another nnx.Variable.")
            if isinstance(variable, nnx.Param) and variable.dtype != jnp.float32:
                raise ValueError(f"{path} of {name} is {variable.dtype}. Build it in float32: `dtype` sets the cast.")
        shardings = [tuple(declaration_of(variable).sharding) for variable in self.variables.values()]
        if self._axes.tensor and "tensor" not in jax.tree.leaves(shardings):
            raise ValueError(f"mesh.tensor is {self._layout.tensor}, but {name} shards no weight over it. Set it to 1.")


@dataclasses.dataclass(frozen=True)  # So that layers with the same `apply` are equal, and share their code.
class _PassBatchOn:
    apply: Callable[[Any, Any, Any], Any]

    def __call__(self, module: nnx.Module, inputs: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        x, batch = inputs
        with model_code():
            return self.apply(module, x, batch), batch


def _routing_delay(layer: PipelineLayer) -> float:
    """A layer that states its own cost is taken at its word."""
    shares = [(x.size, declaration_of(x).active_share) for x in variables_by_path(layer.module).values()]
    routed = sum(size * share for size, share in shares if share < 1)
    return (_ROUTED_SLOWNESS - 1) * routed if layer.cost is None else 0


def _with_batch(layers: Mapping[str, PipelineLayer]) -> dict[str, Shared]:
    return {name: Shared(layer.module, _PassBatchOn(layer.apply)) for name, layer in layers.items()}


def _last_output(outputs: tuple[PyTree, PyTree], targets: None) -> Array:
    loss, _ = outputs
    if getattr(loss, "shape", None) != ():
        raise ValueError(
            f"The last of pipeline_layers must return a scalar loss, not {jax.tree.map(jax.typeof, loss)}."
        )
    return loss


def _mesh_axes(layout: Layout, mesh: Mesh | AbstractMesh, devices_per_host: int) -> MeshAxes:
    tensor = ("tensor",) if layout.tensor > 1 else ()
    experts = tuple(name for name in ("expert", "tensor") if mesh.shape[name] > 1) if layout.expert > 1 else ()
    experts_per_host = devices_per_host if experts and devices_per_host < mesh.size else None
    context = Group(BATCH_AXES, layout.context) if layout.context > 1 else None
    return MeshAxes(tensor, experts, experts_per_host, context)
