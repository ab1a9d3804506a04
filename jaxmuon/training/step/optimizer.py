"""The optimizer, written against the plain model's paths and carried over to the pipeline's stacks."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

import jaxmuon
from jaxmuon.models.ops import Architecture, Kernels
from jaxmuon.optim import leaves_by_path, map_with_path, matrix_shapes
from jaxmuon.training.config.ops import MUON_OP
from jaxmuon.training.config.settings import Config
from jaxmuon.training.step.model import StagedModel
from jaxmuon.training.step.per_weight import lr_ratios, trained_mask, update_rules, weight_decays
from jaxmuon.training.step.schedules import Peaks, build_schedule

MUON_KERNELS: dict[Architecture | None, str] = {"hopper": "Mosaic symmetric product", "tpu": "Pallas symmetric product"}
_PASSED_ON = {"cautious_decay", "nesterov", "scaling", "scale", "normuon_beta", "adam_b1", "adam_b2", "adam_eps"}


def build_optimizer(
    config: Config,
    model: StagedModel,
    moments_since: Mapping[str, int],
    kernel: bool = False,
    start: int = 0,
    peaks: Peaks | None = None,
) -> optax.GradientTransformation:
    """Its schedules begin at the count `start`. The `peaks` may be traced, and are by default the config's."""
    pipe, frozen, clip_norm = model.pipe, frozen_slots(config, model), config.optimizer.clip_norm
    starts = pipe.stack_options(map_with_path(lambda path, _: moments_since.get(path, 0), model.abstract_params))
    tx = jaxmuon.muon(
        lr_ratio={stack: x * ~frozen[stack] for stack, x in pipe.stack_options(lr_ratios(config, model)).items()},
        rules={
            stack: jaxmuon.Frozen() if frozen[stack].all() else x for stack, x in _stack_rules(config, model).items()
        },
        weight_decay=_scheduled_decays(config, pipe.stack_options(weight_decays(config, model)), start),
        adam_start={stack: start if np.any(start) else 0 for stack, start in starts.items()},
        shardings=pipe.shardings,
        **_common_options(config, peaks or Peaks.of(config), kernel, start),
    )
    clip = optax.identity() if clip_norm is None else jaxmuon.clip_by_global_norm(clip_norm)
    return optax.named_chain(("clip", clip), ("muon", tx))


def describe_weights(config: Config, model: StagedModel) -> str:
    """A table of what each weight gets, at the end of the warm-up."""
    rules = jax.tree.map(
        lambda rule, is_trained: rule if is_trained else jaxmuon.Frozen(),
        update_rules(config, model),
        trained_mask(config, model),
    )
    return jaxmuon.describe(
        model.abstract_params,
        step=max(config.optimizer.warmup_steps - 1, 0),
        rules=rules,
        lr_ratio=lr_ratios(config, model),
        weight_decay=_scheduled_decays(config, weight_decays(config, model)),
        **_common_options(config, Peaks.of(config), kernel=False),
    )


def update_count(state: Mapping[str, Any]) -> Int[Array, ""]:
    """The steps that were not skipped."""
    return state["muon"].count


def frozen_slots(config: Config, model: StagedModel) -> dict[str, Any]:
    """For each stack, which of its weights are frozen, as booleans `[stage, slot]`. Padding counts as frozen."""
    return jax.tree.map(np.logical_not, model.pipe.stack_options(trained_mask(config, model)))


def held_weights(config: Config, model: StagedModel) -> set[str]:
    """Those that must keep their bits: frozen, or at a ratio of 0."""
    trained, ratios = leaves_by_path(trained_mask(config, model)), leaves_by_path(lr_ratios(config, model))
    return {path for path, ratio in ratios.items() if not (ratio and trained[path])}


def muon_shapes(config: Config, model: StagedModel) -> list[tuple[int, int]]:
    """The distinct shapes of the matrices that Muon orthogonalises."""
    return list(muon_matrices(config, model))


def muon_matrices(config: Config, model: StagedModel) -> dict[tuple[int, int], int]:
    """How many matrices of each shape Muon orthogonalises."""
    counts = collections.Counter()
    for path, rule in leaves_by_path(update_rules(config, model)).items():
        if isinstance(rule, jaxmuon.Muon):
            weight = model.variables[path].shape
            shapes = matrix_shapes(weight, rule)
            for shape in shapes:
                counts[shape] += math.prod(weight) // sum(map(math.prod, shapes))
    return dict(sorted(counts.items()))


def uses_muon_kernel(kernels: Kernels) -> bool:
    return kernels.architecture in MUON_KERNELS and kernels.allows(MUON_OP, MUON_KERNELS[kernels.architecture])


def newton_schulz(config: Config, kernel: bool) -> jaxmuon.NewtonSchulz:
    settings = config.optimizer.newton_schulz.model_dump()
    dtype = settings.pop("dtype") or ("float32" if config.dtype == "float32" else None)
    return jaxmuon.NewtonSchulz(**settings, dtype=dtype and jnp.dtype(dtype), kernel=kernel)


def _common_options(config: Config, peaks: Peaks, kernel: bool, start: int = 0) -> dict[str, Any]:
    """The arguments of `muon` that are the same for all weights."""
    settings = config.optimizer
    momentum = settings.momentum
    if settings.momentum_warmup_steps:
        momentum = optax.linear_schedule(settings.initial_momentum, momentum, settings.momentum_warmup_steps)
    return settings.model_dump(include=_PASSED_ON) | {
        "learning_rate": build_schedule(config, peaks.muon, start),
        "adam_learning_rate": build_schedule(config, peaks.adam, start),
        "momentum": momentum,
        "newton_schulz": newton_schulz(config, kernel),
        "mu_dtype": None if settings.mu_dtype == "float32" else settings.mu_dtype,
    }


def _scheduled_decays(config: Config, decays: PyTree, start: int = 0) -> Any:
    if (final := config.optimizer.final_weight_decay_fraction) == 1:
        return decays
    fraction = optax.linear_schedule(1.0, final, (config.total_steps or 1) - 1, start)
    return jaxmuon.Scheduled(lambda step: jax.tree.map(lambda decay: decay * fraction(step), decays))


def _stack_rules(config: Config, model: StagedModel) -> dict[str, Any]:
    rules = update_rules(config, model)
    try:
        return model.pipe.stack_options(rules)
    except ValueError as error:
        raise ValueError(f"optimizer.rules and optimizer.hyperball must treat like layers alike. {error}") from None
