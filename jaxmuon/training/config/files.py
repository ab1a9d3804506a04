"""Reads a config from YAML files and `KEY=VALUE` overrides."""

import contextlib
import functools
import os
import posixpath
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic

from jaxmuon.io.paths import as_path, is_file, is_in_bucket, is_url
from jaxmuon.models import ModelConfig
from jaxmuon.models.family import family_of
from jaxmuon.models.hf import pretrained_config
from jaxmuon.models.settings import LossConfig
from jaxmuon.training.config.errors import explain
from jaxmuon.training.config.ops import check_op_names
from jaxmuon.training.config.saved import check_is_run, resumed_settings, where_it_now_is
from jaxmuon.training.config.settings import (
    BUDGETS,
    MAX_PARTS,
    BatchConfig,
    Config,
    LayoutSettings,
    MeshConfig,
    PipelineConfig,
)
from jaxmuon.training.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from jaxmuon.training.migrate import STANDARD_LIBRARY, current_settings
from jaxmuon.training.run_folder import checkpoint_manifests, run_and_step

Model = TypeVar("Model", bound=pydantic.BaseModel)
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
"""A recipe's name, a YAML file, or what such a file holds."""

_PACKAGE = Path(__file__).parents[2]
# The wheel carries the recipes inside the package, and a checkout beside it.
_RECIPES = {path.stem: path for root in (_PACKAGE.parent, _PACKAGE) for path in root.glob("configs/*.yaml")}
# As YAML, a name such as 2024 or "draft #2" would change.
_NAME_KEYS = (
    *("output_dir", "init_from", "data.tokenizer", "data.text_key"),
    *("model.pretrained", "model.revision", "loss.reference"),
)
_COMMIT = re.compile("[0-9a-f]{40}")


class _Layer(NamedTuple):
    """What one recipe or file says, or all the overrides."""

    settings: dict[str, Any]
    recipe: str | None = None


class _Mesh(pydantic.BaseModel):
    mesh: MeshConfig = MeshConfig()


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The run's folder defaults to `runs/` and the config's name. Settings that have no name must give it."""
    return validated(Config, read_settings(source, overrides))


def read_settings(source: ConfigSource, overrides: Sequence[str]) -> dict[str, Any]:
    """What `load_config` checks."""
    settings, resumed = _merged_settings(source, overrides)
    pretrained = _section(settings, "model").get("pretrained")
    if pretrained and isinstance(pretrained, str):
        settings["model"] = _pretrained_model(_section(settings, "model"), _section(resumed, "model"))
    if _section(settings, "lora").get("rank") and isinstance(settings.get("optimizer"), dict):
        settings["optimizer"] = {"name": "adamw"} | settings["optimizer"]  # On adapters it measured better than Muon.
    return _with_mtp_input(settings, resumed)


def outline_layout(source: ConfigSource, overrides: Sequence[str] = ()) -> LayoutSettings:
    """Enough to join the processes and start their devices, read without the hub. Use nothing of it but the mesh."""
    settings, _ = _merged_settings(source, overrides)
    pretrained = _section(settings, "model").get("pretrained")
    if not isinstance(pretrained, str) or is_url(pretrained) or os.path.isdir(os.path.expanduser(pretrained)):
        return load_config(source, overrides).layout
    mesh = validated(_Mesh, settings).mesh
    # For `mesh.stage=auto`, the model is taken to have layers enough.
    return LayoutSettings(
        mesh=mesh, pipeline=PipelineConfig(), batch=BatchConfig(size=1), blocks=MAX_PARTS, most_chunks=MAX_PARTS
    )


def stored_config(settings: Mapping[str, Any]) -> Config:
    """From a checkpoint's settings. Keys that have been added since get their defaults."""
    try:
        return validated(Config, current_settings(settings))
    except ValueError as error:
        raise ValueError(f"In the checkpoint's config, {error}") from error


def trained_model(settings: Mapping[str, Any]) -> ModelConfig:
    """The config that describes the weights of a checkpoint with these settings."""
    config = stored_config(settings)
    return config.model.as_trained(config.data.seq_len, config.loss)


def _merged_settings(source: ConfigSource, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are asked for, and those of the run that they resume or branch from."""
    changes = read_overrides(overrides)
    if isinstance(source, Mapping):
        defaults = {}
        layers = _with_bases(dict(source), Path("the config"), [])
    else:
        defaults = {"output_dir": f"runs/{Path(source).stem}"}
        layers = _read_with_bases(os.fspath(source), Path(), [])
    layers.append(_Layer(changes))
    asked = defaults | _flatten(layers)
    resumed = resumed_settings(asked.get("output_dir"))
    began_without_path = bool(resumed) and _section(resumed, "data").get("path") in (None, STANDARD_LIBRARY)
    if resumed:  # A change to a recipe must not change the loss of a run that is under way.
        layers = _with_loss(LossConfig().model_dump() | _section(resumed, "loss"), layers)
    parent = asked.get("init_from")
    if parent and isinstance(parent, str):
        if not checkpoint_manifests(as_path(str(asked.get("output_dir")))):
            check_is_run(parent)
        resumed = resumed or resumed_settings(str(run_and_step(parent)[0]))
        layers = _with_model_of(resumed, layers)
    settings = defaults | _flatten(layers)
    if began_without_path and _section(settings, "data").get("path") is None:  # Which once meant Python's sources.
        settings = _merge(settings, {"data": {"path": STANDARD_LIBRARY}})
    check_op_names(settings.get("kernels"))
    return settings, resumed


def read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """As nested settings."""
    changes: dict[str, Any] = {}
    for override in overrides:
        _set_override(changes, override)
    return changes


def validated(kind: type[Model], settings: dict[str, Any]) -> Model:
    try:
        return kind.model_validate(settings)
    except pydantic.ValidationError as error:
        message = explain(error, lambda: dotted(load_config("glm5-tiny").model_dump()), lambda: _model_keys(settings))
        raise ValueError(message) from error.errors()[0].get("ctx", {}).get("error")  # A check may be a user's code.


def revised(settings: dict[str, Any], changes: dict[str, Any]) -> Config:
    """The config with nested `changes`, merged as a file's are."""
    return validated(Config, _extend(settings, changes))


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested settings into their `KEY=VALUE` names."""
    flat = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
    return flat


def _model_keys(settings: dict[str, Any]) -> list[str]:
    return [f"model.{name}" for name in family_of(_section(settings, "model")).model_fields]


def _with_loss(loss: dict[str, Any], layers: list[_Layer]) -> list[_Layer]:
    """In place of what a recipe says of it."""
    return [x._replace(settings=x.settings | {"loss": loss}) if x.recipe else x for x in layers]


def _with_model_of(run: dict[str, Any], layers: list[_Layer]) -> list[_Layer]:
    """A run's model, adapters and tokenizer take the place of a recipe's. The user's own files still apply."""
    if not run:
        return layers
    stripped = [_Layer(_without_model(layer.settings), layer.recipe) if layer.recipe else layer for layer in layers]
    # How its multi-token prediction layer is fed is part of the model.
    stripped = [_Layer(_without(x.settings, "loss", ["mtp_input"]), x.recipe) if x.recipe else x for x in stripped]
    if _section(run, "data").get("path") not in (None, STANDARD_LIBRARY):
        stripped = [_Layer(_without_demonstration(x.settings), x.recipe) if x.recipe else x for x in stripped]
    is_named = any("tokenizer" in _section(layer.settings, "data") for layer in stripped)
    tokenizer = {} if is_named else {"data": {"tokenizer": _section(run, "data").get("tokenizer")}}
    # The tokenizer comes last, since `model.pretrained` drops any before it.
    return [_Layer({name: _section(run, name) for name in ("model", "lora")}), *stripped, _Layer(tokenizer)]


def _without_model(settings: dict[str, Any]) -> dict[str, Any]:
    return _without({key: value for key, value in settings.items() if key != "model"}, "data", ["tokenizer"])


def _without_demonstration(settings: dict[str, Any]) -> dict[str, Any]:
    """A recipe names Python's sources only to show its own model."""
    is_demonstration = _section(settings, "data").get("path") == STANDARD_LIBRARY
    return _without(settings, "data", ["path"]) if is_demonstration else settings


def _with_mtp_input(settings: dict[str, Any], resumed: dict[str, Any]) -> dict[str, Any]:
    """Unless it is set, a multi-token prediction layer is fed as it has been trained."""
    model = _section(settings, "model")
    loss = settings.get("loss", {})
    if not isinstance(loss, dict) or "mtp_input" in loss:
        return settings
    if resumed:
        trained = _section(resumed, "loss").get("mtp_input")
    elif model.get("pretrained") and model.get("num_nextn_predict_layers"):
        trained = model.get("mtp_input") or "after_norm"  # As transformers and vLLM feed a released one.
    else:
        trained = None
    return settings | {"loss": loss | {"mtp_input": trained}} if trained else settings


def _pretrained_model(asked: dict[str, Any], resumed: dict[str, Any]) -> dict[str, Any]:
    """The model's settings under those `asked`. A resumed run has its own, whatever has become of their source."""
    revision = asked.get("revision")
    if not isinstance(revision, str | None):
        raise ValueError(f"model.revision is {reprlib.repr(revision)}, but must be text. Put it in quotes.")
    if resumed.get("pretrained") == asked["pretrained"]:
        model = resumed
    else:
        model = pretrained_config(asked["pretrained"], revision).model_dump()
    is_commit = revision and _COMMIT.fullmatch(revision)  # A branch or a tag may have moved on since.
    return _merge(model, asked) | {"revision": revision if is_commit else model.get("revision") or revision}


def _flatten(layers: Sequence[_Layer]) -> dict[str, Any]:
    return functools.reduce(_extend, (layer.settings for layer in layers))


def _read_with_bases(name: str, folder: Path, extended_by: list[Path]) -> list[_Layer]:
    path = as_path(name)
    if not is_in_bucket(path):
        path = path if path.is_absolute() else folder / name
    path = as_path(_without_dots(str(path))) if is_in_bucket(path) else Path(os.path.realpath(path))
    if name in _RECIPES and not is_file(path):
        path = _RECIPES[name]
    if not is_file(path):
        subject = f"{extended_by[-1]} extends {name!r}, which" if extended_by else f"The config {name!r}"
        raise ValueError(f"{subject} is neither a file nor a recipe. The recipes are: {', '.join(sorted(_RECIPES))}.")
    if path in extended_by:
        raise ValueError(f"extends goes round in a cycle: {' -> '.join(map(str, [*extended_by, path]))}.")
    if len(extended_by) == MAX_DEPTH:
        raise ValueError(f"{extended_by[0]} extends a chain of more than {MAX_DEPTH} files, which is the limit.")
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold settings as `key: value`, such as `extends: glm5-tiny`.")
    return _with_bases(where_it_now_is(path, settings), path, extended_by)


def _without_dots(url: str) -> str:
    """A bucket takes `..` for a name like any other."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{posixpath.normpath(rest)}"


def _with_bases(settings: dict[str, Any], path: Path, extended_by: list[Path]) -> list[_Layer]:
    """What the settings extend comes first."""
    settings = dict(settings)
    base = settings.pop("extends", None)
    if not (base is None or (isinstance(base, str) and base.isprintable())):
        raise ValueError(f"extends in {path} must name one config, such as glm5-tiny.")
    bases = [] if base is None else _read_with_bases(base, path.parent, [*extended_by, path])
    return [*bases, _Layer(settings, path.stem if path in _RECIPES.values() else None)]


def _set_override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ValueError(f"The override {override!r} must be KEY=VALUE, such as steps=100.")
    if key == "extends":
        raise ValueError(f"extends cannot be overridden. Set it in the file, or give {text} as the config.")
    *sections, last = key.split(".")
    if len(sections) > MAX_DEPTH:
        raise ValueError(f"The key {reprlib.repr(key)} is nested more than {MAX_DEPTH} deep, which is the limit.")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    is_path = key in ("data.path", "lora.targets") or key.startswith("eval.data.")
    is_several = is_path and text[:1] + text[-1:] in ("[]", "{}")
    is_name = (is_path or key in _NAME_KEYS) and text != "null" and not is_several
    value = text if is_name else parse_yaml(text, f"The value of {key}")
    settings[last] = value if is_several else _merge(settings.get(last), value)


def _extend(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges, but without what the base says of a model, a budget or sources that the changes replace."""
    new_model = _section(changes, "model")
    if new_model.get("pretrained"):
        base = _without_demonstration(_without_model(base))
    if any(changes.get(budget) is not None for budget in BUDGETS):
        base = {key: value for key, value in base.items() if key not in BUDGETS}
    if "model_type" in new_model:
        with contextlib.suppress(ValueError):  # An unknown family is reported with the other mistakes.
            before = family_of(_section(base, "model"))
            now = family_of(new_model)
            base = _without(base, "model", before.model_fields.keys() - now.model_fields.keys())
    if _section(changes, "lora").get("rank", 0) is None:
        base = _without(base, "lora", ["alpha", "targets"])
    if "path" in _section(changes, "data"):
        base = _without(base, "data", ["path"])
    return _merge(base, changes) if changes else base


def _without(settings: dict[str, Any], name: str, keys: Collection[str]) -> dict[str, Any]:
    section = _section(settings, name)
    if not section:
        return settings
    return settings | {name: {key: value for key, value in section.items() if key not in keys}}


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return settings[name] if isinstance(settings.get(name), dict) else {}


def _merge(base: Any, changes: Any) -> Any:
    """Changed keys come first, so that among the globs of `lr_ratio` they win. `{}` clears."""
    if not (isinstance(base, dict) and isinstance(changes, dict) and changes):
        return changes
    merged = {key: _merge(base.get(key), value) for key, value in changes.items()}
    return merged | {key: value for key, value in base.items() if key not in changes}
