"""Says plainly what is wrong with a config, and what would work."""

import json
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

from jaxmuon.training.config.suggestions import suggestions

_EXAMPLES_OF_UNSET = {
    "init_from": "runs/base",
    "tokens": "2e9",
    "epochs": 3,
    "batch.ramp.size": 8,
    "batch.ramp.tokens": "1e9",
    "checkpoint.keep_every": 5000,
    "data.path": "book.txt",
    "data.tokenizer": "tokenizer.json",
    "lora.rank": 16,
    "lora.alpha": 32,
    "lora.targets": '["*/mlp/*"]',
    "loss.reference": "my-model",
    "model.pretrained": "my-model",
    "model.pad_token_id": 0,
    "model.rope_parameters.factor": 4,
    "optimizer.adam_learning_rate": 3e-4,
    "optimizer.ema": 0.999,
    "optimizer.qk_clip": 100,
}
_EXAMPLES_FOR_GLOBS = {
    "optimizer.lr_ratio": "0.5",
    "optimizer.weight_decay_ratio": "0.5",
    "optimizer.frozen": "true",
    "optimizer.hyperball": "true",
    "optimizer.rules": "adamw",
}


def explain(
    error: pydantic.ValidationError, good_settings: Callable[[], dict[str, Any]], model_keys: Callable[[], list[str]]
) -> str:
    """One line on the first mistake.

    `good_settings` gives those of a config that works, by dotted key, and `model_keys` those of the chosen family.
    """
    # A misspelt key also makes the right one look missing, so it goes first.
    first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = ".".join(name if name.isprintable() else repr(name) for name in map(str, first["loc"]))
    if first["type"] in ("value_error", "assertion_error"):
        return f"{key}{'.' if key else ''}{first['msg'].removeprefix('Value error, ')}"
    examples = good_settings() | _EXAMPLES_OF_UNSET
    del examples["batch.ramp"]  # It is a section.
    if first["type"] == "extra_forbidden" and first["loc"][:-1] == ("model",) and key not in examples:
        others = [name for name in examples if not name.startswith("model.") or name.count(".") > 1]
        return _explain_unknown(key, str(first["loc"][-1]), [*model_keys(), *others])
    if first["type"] == "extra_forbidden":
        return _explain_unknown(key, str(first["loc"][-1]), [*examples])
    if key.startswith("data.path"):
        return "data.path must be a path, a list of paths, or paths with positive weights, as in {a.txt: 3, b.txt: 1}."
    if first["loc"][:1] == ("kernels",):
        return (
            f"kernels is {reprlib.repr(first['input'])}, but must be auto, xla, or one of those for each op that it "
            "names, as in {attention: xla}."
        )
    if first["loc"][:2] == ("eval", "data"):
        return (
            "eval.data must give each source a name of letters, digits, _ or -, and a path or a list of paths. "
            "For example, eval.data.books=books.txt would work."
        )
    example = _EXAMPLES_FOR_GLOBS.get(".".join(map(str, first["loc"][:2])))
    if example:
        examples = {key: example if len(first["loc"]) > 2 else f'{{"embed/*": {example}}}'}
    # pydantic appends the name of a union's member to the key.
    key = next((name for name in examples if key.startswith(f"{name}.")), key)
    name = next((name for name in examples if f"{name}.".startswith(f"{key}.")), None)
    advice = f" For example, {name}={_as_yaml(examples[name])} would work." if name else ""
    if first["type"] == "missing" and name is None:
        return f"{key} is missing."
    if first["type"] == "missing":
        return f"{key} is missing.{advice if name == key else ''} To start from a recipe, add `extends: glm5-tiny`."
    requirement = (
        "should hold settings" if first["type"] == "model_type" else re.sub("^(Input|String) ", "", first["msg"])
    )
    return f"{key} is {reprlib.repr(first['input'])}, but {requirement}.{advice}"


def _as_yaml(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _explain_unknown(key: str, last: str, names: Sequence[str]) -> str:
    if key in names and "." not in last:
        return f"{key} is not a setting of this model.model_type."
    if key in names:
        section, _, rest = last.partition(".")
        return f"{key} has dots only on the command line. In a file, indent `{rest}:` under `{section}:`."
    known = sorted({*names, *(name.rpartition(".")[0] for name in names), "extends"} - {""})
    meant = suggestions(key, known)
    if meant:
        return f"{key} is not a setting. Did you mean {' or '.join(meant)}?"
    section = key.rpartition(".")[0]
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    place = f"Those of {section}" if section else "The settings and sections"
    return f"{key} is not a setting. {place} are {', '.join(siblings)}." if siblings else f"{key} is not a setting."
