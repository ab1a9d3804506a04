"""What a config and a model's declarations give each weight, as trees like the plain model's parameters."""

import dataclasses
import fnmatch
from typing import Any

import jax
from jaxtyping import PyTree

import jaxmuon
from jaxmuon.models.weights import Declaration, declaration_of
from jaxmuon.optim import leaves_by_path, map_with_path, match_globs, resolve_argument
from jaxmuon.training.config.settings import OptimizerConfig
from jaxmuon.training.step.model import PipelinedModel


def trained_mask(settings: OptimizerConfig, model: PipelinedModel) -> PyTree:
    frozen = _by_globs("frozen", settings, model, default=False)

    def is_trained(path: str, _: Any) -> bool:
        is_declared_frozen = declaration_of(model.variables[path]).rule == jaxmuon.Frozen()
        return not (frozen[path] or is_declared_frozen or model.layers[model.owners[path]].frozen)

    trained = map_with_path(is_trained, model.abstract_params)
    if not any(jax.tree.leaves(trained)):
        raise ValueError(
            "optimizer.frozen freezes every weight. The first glob that matches wins: put exceptions first."
        )
    return trained


def lr_ratios(settings: OptimizerConfig, model: PipelinedModel) -> PyTree:
    ratios = _by_globs("lr_ratio", settings, model, default=1.0)
    depths = model.depths()
    return map_with_path(lambda path, _: ratios[path] * settings.layer_decay ** depths[path], model.abstract_params)


def weight_decays(settings: OptimizerConfig, model: PipelinedModel) -> PyTree:
    ratios = _by_globs("weight_decay_ratio", settings, model, default=None)

    def decay(path: str, weight: Any) -> float:
        return settings.weight_decay * (weight.ndim > 1 if ratios[path] is None else ratios[path])

    return map_with_path(decay, model.abstract_params)


def update_rules(settings: OptimizerConfig, model: PipelinedModel) -> PyTree:
    plain = model.abstract_params
    names = _by_globs("rules", settings, model, None)
    on_sphere = _by_globs("hyperball", settings, model, False)

    def declared(path: str, _: Any) -> Any:
        is_adamw = (names[path] or settings.name) == "adamw"
        return (
            jaxmuon.AdamW() if is_adamw else _declared_rule(declaration_of(model.variables[path]), settings.muon_split)
        )

    def configured(path: str, rule: Any) -> Any:
        if isinstance(rule, jaxmuon.Frozen):
            return rule
        if names[path] in ("muon", "normuon") and isinstance(rule, jaxmuon.AdamW):
            rule = jaxmuon.Muon()
        if isinstance(rule, jaxmuon.Muon) and (names[path] or settings.name) == "normuon":
            rule = dataclasses.replace(rule, normuon=True)
        return dataclasses.replace(rule, hyperball=True) if on_sphere[path] else rule

    is_symmetric = settings.scaling == "rms" and "normuon" not in (settings.name, *names.values())
    try:
        rules = resolve_argument("The rule", map_with_path(declared, plain), plain, None, is_symmetric=is_symmetric)
    except ValueError as error:
        raise ValueError(f"{error} In a family, the weight declares it: kernel_metadata=declare(rule=RULE).") from None
    return resolve_argument("optimizer.rules", map_with_path(configured, rules), plain, default=None)


def rule_names(settings: OptimizerConfig, model: PipelinedModel) -> dict[str, str]:
    """For each weight's path, `muon`, `normuon`, `adamw` or `frozen`."""

    def name(rule: Any) -> str:
        return "normuon" if isinstance(rule, jaxmuon.Muon) and rule.normuon else type(rule).__name__.lower()

    return {path: name(rule) for path, rule in leaves_by_path(update_rules(settings, model)).items()}


def _by_globs(key: str, settings: OptimizerConfig, model: PipelinedModel, default: Any) -> dict[str, Any]:
    """For each weight's path, its value under a setting that maps globs to values."""
    globs = jaxmuon.by_path(getattr(settings, key))
    paths = leaves_by_path(model.abstract_params)
    values = match_globs(f"optimizer.{key}", globs, [*paths, *model.base], hidden=())
    for glob, value in getattr(settings, key).items() if model.base else ():
        keeps_still = value if key == "frozen" else not value
        if not (keeps_still or any(fnmatch.fnmatchcase(path, glob) for path in paths)):
            raise ValueError(
                f"optimizer.{key} has {glob!r}, which matches no adapter, and lora.rank freezes all other weights. "
                "Leave it out, or name adapters, whose paths end in lora_a and lora_b."
            )
    return {path: values.get(path, default) for path in paths}


def _declared_rule(declared: Declaration, may_split: bool) -> Any:
    if declared.rule == "adamw":
        return jaxmuon.AdamW()
    if declared.rule == "muon":
        return jaxmuon.Muon(split=jaxmuon.Split(-1, declared.muon_split) if declared.muon_split and may_split else None)
    return declared.rule or jaxmuon.auto_rules()
