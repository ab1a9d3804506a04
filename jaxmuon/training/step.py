"""The compiled functions of a run: initialise, train one step, evaluate."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

import jaxmuon
from jaxmuon.models.glm5 import Glm5, abstract_glm5, weight_dtype
from jaxmuon.models.moe import ExpertBias, update_expert_bias
from jaxmuon.optim.paths import map_with_path
from jaxmuon.training.config import Config
from jaxmuon.training.mesh import BATCH_AXES
from jaxmuon.training.objective import Samples, layer_groups, total_loss
from jaxmuon.training.optimizer import build_optimizer, build_schedule
from pipeline import Pipeline

Metrics = dict[str, Float[Array, ""]]


class TrainState(NamedTuple):
    """`params` (float32) and `expert_biases` are the pipeline's stacks."""

    step: Int[Array, ""]
    params: dict[str, Array]
    expert_biases: dict[str, Array]
    optimizer: optax.OptState


class Trainer:
    """Holds no arrays, and compiles nothing until it is used."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        model = abstract_glm5(config.model)
        groups = layer_groups(model, config.loss)
        chunks = np.array_split(
            [len(group) for group in groups], mesh.shape["stage"] * config.pipeline.chunks_per_stage
        )
        self.pipe = Pipeline(
            {path: layer for group in groups for path, layer in group.items()},
            total_loss,
            mesh,
            microbatches=config.batch.microbatches,
            schedule=config.pipeline.schedule,
            chunks_per_stage=config.pipeline.chunks_per_stage,
            layout=[int(chunk.sum()) for chunk in chunks],
            batch_axes=BATCH_AXES,
        )
        self._tx = build_optimizer(config, self.pipe)
        self.abstract_state = self._with_shardings(jax.eval_shape(self._start, model), mesh)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.start = jax.jit(self._start, out_shardings=shardings)
        self.step = jax.jit(self._step, donate_argnums=0, out_shardings=(shardings, None))
        self.evaluate = jax.jit(self._evaluate)

    def init(self) -> TrainState:
        """Draws the plain model and then stacks it, so a seed gives the same weights on every mesh."""
        return self.start(Glm5(self.config.model, nnx.Rngs(self.config.seed)))

    def _start(self, model: Glm5) -> TrainState:
        params, biases = map(self.pipe.stack, nnx.state(model, nnx.Param, ExpertBias))
        return TrainState(jnp.int32(0), params, biases, self._tx.init(params))

    def _step(self, state: TrainState, tokens: Samples) -> tuple[TrainState, Metrics]:
        (loss, stats), grads = self._call(self.pipe.value_and_grad, state, tokens)
        updates, optimizer = self._tx.update(grads, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        metrics = {
            "loss": loss,
            **self._loss_terms(stats),
            "grad_norm": jaxmuon.global_norm(grads),
            "learning_rate": jnp.float32(build_schedule(self.config)(state.step)),
        }
        return TrainState(state.step + 1, params, self._balance(state.expert_biases, stats), optimizer), metrics

    def _evaluate(self, state: TrainState, tokens: Samples) -> Float[Array, ""]:
        _, stats = self._call(self.pipe.evaluate, state, tokens)
        return self._loss_terms(stats)["lm_loss"]

    def _call(self, method: Any, state: TrainState, tokens: Samples) -> Any:
        dtype = self.config.dtype
        params = {stack: weights.astype(weight_dtype(stack, dtype)) for stack, weights in state.params.items()}
        # Accelerators round the operands of a float32 product unless told not to.
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            return method(params, tokens, None, state=state.expert_biases)

    def _loss_terms(self, stats: Mapping[str, Array]) -> Metrics:
        """Each term before its weight, summed over layers and averaged over the batch."""
        terms = {}
        for path, total in stats.items():
            if (name := posixpath.basename(path)).endswith("_loss"):
                terms[name] = terms.get(name, 0) + total / (self.config.batch.microbatches * self.config.mesh.data)
        return terms

    def _balance(self, biases: dict[str, Array], stats: Mapping[str, Array]) -> dict[str, Array]:
        def update(path: str, bias: Array) -> Array:
            load = stats[path.replace("mlp/router/bias", "expert_load")]
            return update_expert_bias(bias, load, self.config.loss.expert_bias_rate)

        return self.pipe.stack(map_with_path(update, self.pipe.unstack(biases)))

    def _with_shardings(self, state: TrainState, mesh: Mesh) -> TrainState:
        """Shards each moment as its weights are, and expert biases by stage."""
        by_stack = self.pipe.shardings | dict.fromkeys(state.expert_biases, NamedSharding(mesh, PartitionSpec("stage")))

        def place(keys: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = by_stack.get(getattr(keys[-1], "key", ""), NamedSharding(mesh, PartitionSpec()))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, state)
