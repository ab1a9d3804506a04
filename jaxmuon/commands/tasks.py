"""`jaxmuon eval --tasks`: a model's scores on the tasks of lm-evaluation-harness."""

import contextlib
import difflib
import importlib.util
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jinja2

from jaxmuon.commands.errors import checking
from jaxmuon.commands.processes import joining
from jaxmuon.io.console import show
from jaxmuon.io.paths import as_path


def run(arguments: Namespace) -> None:
    with checking(), _blaming(arguments.tasks), contextlib.redirect_stdout(sys.stderr):  # For its progress.
        _check_flags(arguments)
        import lm_eval
        from lm_eval.utils import handle_non_serializable, make_table

        from jaxmuon import harness

        manager, tasks = _find_tasks(arguments.tasks, arguments.include_path)
        make_model: Any = harness.JaxmuonLM  # The harness's decorator hides its type.
        model = make_model(arguments.model, arguments.overrides, step=arguments.step, ema=arguments.ema)
        evaluate: Any = lm_eval.simple_evaluate
        outcome = evaluate(
            model=model,
            tasks=tasks,
            task_manager=manager,
            limit=arguments.limit,
            num_fewshot=arguments.num_fewshot,
            apply_chat_template=arguments.chat,
            log_samples=False,
        )
    if arguments.json:
        kept = {key: outcome[key] for key in ("results", "n-shot", "n-samples", "versions")}
        show(json.dumps(kept, default=handle_non_serializable))
    else:
        show(make_table(outcome).rstrip())


@contextlib.contextmanager
def _blaming(tasks: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(f"A task of {tasks} needs a further package, which pip can install: {error}") from None
    except jinja2.TemplateError as error:
        raise ValueError(f"A task of {tasks} has a mistake in a template of its YAML file: {error}") from None


def _check_flags(arguments: Namespace) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise ValueError("--tasks needs lm-evaluation-harness. Run pip install 'jaxmuon[eval]'.")
    if joining(arguments):
        raise ValueError("--tasks runs in one process. Give it that host's devices with mesh.")
    if arguments.past_max_positions:
        raise ValueError("--tasks keeps to the model's positions, as the harness does. Leave --past-max-positions out.")
    if arguments.limit is not None and arguments.limit < 1:
        raise ValueError(f"--limit is {arguments.limit}, but must be 1 or more.")
    if (arguments.num_fewshot or 0) < 0:
        raise ValueError(f"--num-fewshot is {arguments.num_fewshot}, but must be 0 or more.")
    if not arguments.chat and any(key.startswith("data.chat_template_kwargs") for key in arguments.overrides):
        raise ValueError("data.chat_template_kwargs is set, but only a chat has a template. Add --chat.")


def _find_tasks(listed: str, folder: str | None) -> tuple[Any, list[str]]:
    """The harness's manager, and the names of the tasks, in which a glob stands for all that it matches."""
    from lm_eval.tasks import TaskManager

    names = [name.strip() for name in listed.split(",") if name.strip()]
    if not names:
        raise ValueError("--tasks names no task. Give some, as in --tasks hellaswag,gsm8k.")
    if folder is not None and not as_path(folder).is_dir():
        raise ValueError(f"--include-path is {folder}, which is no folder. Name the one with the tasks' YAML files.")
    include_path = folder and as_path(folder)
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # To list the harness's own takes many seconds.
        manager = TaskManager(include_path=include_path)
    for name in names:
        if not manager.match_tasks([name]):
            close = difflib.get_close_matches(name, manager.all_tasks)
            advice = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists the harness's."
            raise ValueError(f"{name} is no task. {advice} For one of your own, name its folder with --include-path.")
    return manager, manager.match_tasks(names)
