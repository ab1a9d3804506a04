"""The optimizer, written against the plain model's paths and carried over to the pipeline's stacks."""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

import jaxmuon
from jaxmuon.models.ops import Architecture, Kernels
from jaxmuon.optim import leaves_by_path, map_with_path, matrix_shapes
from jaxmuon.training.config.ops import MUON_OP
from jaxmuon.training.config.settings import OptimizerConfig
from jaxmuon.training.config.specs import Schedule, StepSpec
from jaxmuon.training.state import Stacks
from jaxmuon.training.step.model import PipelinedModel
from jaxmuon.training.step.per_weight import lr_ratios, trained_mask, update_rules, weight_decays
from jaxmuon.training.step.schedules import PeakLearningRates, build_schedule

MUON_KERNELS: dict[Architecture | None, str] = {"hopper": "Mosaic symmetric product", "tpu": "Pallas symmetric product"}
_PASSED_ON = {"cautious_decay", "nesterov", "scaling", "scale", "normuon_beta", "adam_b1", "adam_b2", "adam_eps"}


class Rates(NamedTuple):
    """An argument of the compiled step, so that one program serves a whole sweep of rates or of `lr_ratio`.

    The `ratios` of all stacks' slots lie end to end, since each array of an argument takes a copy to each device.
    """

    peaks: PeakLearningRates
    ratios: Float[Array | np.ndarray, " slots"]

    @classmethod
    def of(cls, settings: OptimizerConfig, model: PipelinedModel) -> Self:
        ratios = model.stack_options(lr_ratios(settings, model))
        by_slot = [np.ravel(ratios[stack] * ~frozen) for stack, frozen in frozen_slots(settings, model).items()]
        return cls(PeakLearningRates.of(settings), np.concatenate(by_slot, dtype=np.float32))

    def by_stack(self, frozen: Mapping[str, Any]) -> dict[str, Any]:
        """Shaped like the `frozen_slots`."""
        ends = np.cumsum([slots.size for slots in frozen.values()])
        return {
            stack: self.ratios[end - slots.size : end].reshape(slots.shape)
            for (stack, slots), end in zip(frozen.items(), ends, strict=True)
        }


def build_optimizer(
    spec: StepSpec,
    model: PipelinedModel,
    moments_since: Mapping[str, int],
    kernel: bool = False,
    rates: Rates | None = None,
) -> optax.GradientTransformation:
    """The `rates` may be traced, and are by default those of the settings."""
    settings = spec.optimizer
    by_stack = model.stack_options
    frozen = frozen_slots(settings, model)
    rates = rates or Rates.of(settings, model)
    rules = _stack_rules(settings, model)
    starts = by_stack(map_with_path(lambda path, _: moments_since.get(path, 0), model.abstract_params))
    tx = jaxmuon.muon(
        lr_ratio=rates.by_stack(frozen),
        rules={stack: jaxmuon.Frozen() if frozen[stack].all() else rule for stack, rule in rules.items()},
        weight_decay=_scheduled_decays(settings, spec.schedule, by_stack(weight_decays(settings, model))),
        adam_start={stack: start if np.any(start) else 0 for stack, start in starts.items()},
        shardings={stack: sharding for stack, sharding in model.pipe.shardings.items() if stack in frozen},
        **_common_options(spec, rates.peaks, kernel),
    )
    clip = optax.identity() if settings.clip_norm is None else jaxmuon.clip_by_global_norm(settings.clip_norm)
    return optax.named_chain(("clip", clip), ("muon", tx))


def describe_weights(spec: StepSpec, model: PipelinedModel) -> str:
    """A table of what each weight gets, at the end of the warm-up."""
    settings = spec.optimizer
    rules = jax.tree.map(
        lambda rule, is_trained: rule if is_trained else jaxmuon.Frozen(),
        update_rules(settings, model),
        trained_mask(settings, model),
    )
    return jaxmuon.describe(
        model.abstract_params,
        step=max(settings.warmup_steps - 1, 0),
        rules=rules,
        lr_ratio=lr_ratios(settings, model),
        weight_decay=_scheduled_decays(settings, spec.schedule, weight_decays(settings, model)),
        **_common_options(spec, PeakLearningRates.of(settings), kernel=False),
    )


def frozen_slots(settings: OptimizerConfig, model: PipelinedModel) -> dict[str, Any]:
    """For each stack, which of its weights are frozen, as booleans `[stage, slot]`. Padding counts as frozen."""
    return jax.tree.map(np.logical_not, model.stack_options(trained_mask(settings, model)))


def held_weights(settings: OptimizerConfig, model: PipelinedModel) -> set[str]:
    """Those that must keep their bits: frozen, at a ratio of 0, or the base of adapters."""
    trained = leaves_by_path(trained_mask(settings, model))
    ratios = leaves_by_path(lr_ratios(settings, model))
    return {path for path, ratio in ratios.items() if not (ratio and trained[path])} | model.base


def muon_shapes(settings: OptimizerConfig, model: PipelinedModel) -> list[tuple[int, int]]:
    """The distinct shapes of the matrices that Muon orthogonalises."""
    return list(muon_matrices(settings, model))


def muon_matrices(settings: OptimizerConfig, model: PipelinedModel) -> dict[tuple[int, int], int]:
    """How many matrices of each shape Muon orthogonalises."""
    counts = collections.Counter()
    for path, rule in leaves_by_path(update_rules(settings, model)).items():
        if isinstance(rule, jaxmuon.Muon):
            weight = model.variables[path].shape
            shapes = matrix_shapes(weight, rule)
            for shape in shapes:
                counts[shape] += math.prod(weight) // sum(map(math.prod, shapes))
    return dict(sorted(counts.items()))


def uses_muon_kernel(kernels: Kernels) -> bool:
    return kernels.architecture in MUON_KERNELS and kernels.allows(MUON_OP, MUON_KERNELS[kernels.architecture])


def newton_schulz(spec: StepSpec, kernel: bool) -> jaxmuon.NewtonSchulz:
    settings = spec.optimizer.newton_schulz.model_dump()
    dtype = settings.pop("dtype") or ("float32" if spec.dtype == "float32" else None)
    return jaxmuon.NewtonSchulz(**settings, dtype=dtype and jnp.dtype(dtype), kernel=kernel)


def _common_options(spec: StepSpec, peaks: PeakLearningRates, kernel: bool) -> dict[str, Any]:
    """The arguments of `muon` that are the same for all weights."""
    settings = spec.optimizer
    momentum = settings.momentum
    if settings.momentum_warmup_steps:
        momentum = optax.linear_schedule(settings.initial_momentum, momentum, settings.momentum_warmup_steps)
    return settings.model_dump(include=_PASSED_ON) | {
        "learning_rate": build_schedule(settings, spec.schedule, peaks.muon),
        "adam_learning_rate": build_schedule(settings, spec.schedule, peaks.adam),
        "momentum": momentum,
        "newton_schulz": newton_schulz(spec, kernel),
        "mu_dtype": None if settings.mu_dtype == "float32" else settings.mu_dtype,
    }


def _scheduled_decays(settings: OptimizerConfig, schedule: Schedule, decays: PyTree) -> Any:
    final = settings.final_weight_decay_fraction
    if final == 1:
        return decays
    fraction = optax.linear_schedule(1.0, final, (schedule.total_steps or 1) - 1, schedule.start)
    return jaxmuon.Scheduled(lambda step: jax.tree.map(lambda decay: decay * fraction(step), decays))


def _stack_rules(settings: OptimizerConfig, model: PipelinedModel) -> dict[str, Any]:
    rules = update_rules(settings, model)
    try:
        return model.stack_options(rules)
    except ValueError as error:
        raise ValueError(f"optimizer.rules and optimizer.hyperball must treat like layers alike. {error}") from None


def moving_average(average: Stacks, params: Stacks, decay: float, updates: Array) -> Stacks:
    """Exponential, and debiased as Adam's moments are, so that the weights before the first update have no part."""
    share = (1 - decay) / -jnp.expm1(updates * math.log(decay))
    return {stack: before + share * (params[stack] - before) for stack, before in average.items()}
