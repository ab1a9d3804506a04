"""The `jaxmuon` command. Each subcommand imports what it needs, so that `--help` does not wait for Flax and Orbax."""

import argparse
import contextlib
import functools
import gc
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from jaxmuon.io.console import show

if TYPE_CHECKING:
    from jaxmuon.training.cluster.launch import Join


def main(argv: Sequence[str] | None = None) -> None:
    # Tracing makes millions of objects that live on. At the default threshold, rescanning them takes half its time.
    gc.set_threshold(100_000)
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse leaves over the overrides that follow a flag.
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    with contextlib.ExitStack() as stack:
        try:
            if getattr(arguments, "distributed", False) or getattr(arguments, "coordinator", None):
                from jaxmuon.training.cluster.exits import exiting_with_others

                stack.enter_context(exiting_with_others())
            arguments.run(arguments)
        except (OSError, FloatingPointError) as error:
            _fail(error)
        except KeyboardInterrupt:
            print("jaxmuon: interrupted.", file=sys.stderr)
            sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxmuon", description="Train language models with Muon.")
    parser.add_argument("--version", action="version", version=f"jaxmuon {importlib.metadata.version('jaxmuon')}")
    commands = parser.add_subparsers(dest="command", required=True)
    config = argparse.ArgumentParser(add_help=False)
    config.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a recipe such as glm5-tiny")
    config.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as data.path=book.txt")

    train = commands.add_parser("train", parents=[config], help="start a run, or resume it from its latest checkpoint")
    train.set_defaults(run=_train)
    train.add_argument("--profile", action="store_true", help="trace three steps, for TensorBoard or Perfetto")
    _add_process_flags(train)

    check = commands.add_parser("check", help="compare this machine's kernels and a small step with their references")
    check.set_defaults(run=_check)
    check.add_argument("config", metavar="CONFIG", nargs="?", help="whose shapes and mesh to check, if any")
    check.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as mesh.data=8")
    _add_process_flags(check)

    plan = commands.add_parser("plan", parents=[config], help="say whether a run fits, and how much of it idles")
    plan.set_defaults(run=_plan)
    plan.add_argument("--target", metavar="NAME", help="the kind of device to plan for, such as h100 or v5p")
    plan.add_argument("--devices", metavar="N", type=int, help="list the best layouts that fit so many of the target")
    plan.add_argument("--compile", action="store_true", help="also compile the step, for the target or else for CPU")
    plan.add_argument("--hlo", metavar="FILE", type=Path, help="compile the step, and write it as text")
    plan.add_argument("--weights", action="store_true", help="also list each weight's rule, ratio and decay")
    plan.add_argument("--json", action="store_true", help="print one JSON object")
    _add_device_flags(plan)

    prepare = commands.add_parser("prepare", help="tokenise text into a Megatron .bin and .idx pair")
    prepare.set_defaults(run=_prepare)
    prepare.add_argument("files", metavar="FILE", nargs="+", help="text, JSON, CSV, Parquet or Arrow; a folder; a glob")
    prepare.add_argument("--tokenizer", metavar="NAME", required=True, help="bytes, a tokenizer.json or a hub name")
    prepare.add_argument("--out", metavar="PREFIX", required=True, help="writes PREFIX.bin and PREFIX.idx")
    prepare.add_argument("--text-key", metavar="KEY", help="the field or column with the text, if not `text`")

    export = commands.add_parser("export", help="write a run's latest checkpoint as a Hugging Face folder")
    export.set_defaults(run=_export)
    export.add_argument("folder", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT_DIR", help="a new or empty folder")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    export.add_argument("--step", metavar="N", type=int, help="an earlier checkpoint than the latest")

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a run's folder, a Hugging Face folder or a hub name")
    model.add_argument("--step", metavar="N", type=int, help="an earlier checkpoint of a run than the latest")
    model.add_argument("--past-max-positions", action="store_true", help="allow more positions than the model has")

    evaluate = commands.add_parser("eval", parents=[model], help="score a model on all of data.path")
    evaluate.set_defaults(run=_eval)
    evaluate.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as data.path=test.txt")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _add_process_flags(evaluate)

    generate = commands.add_parser("generate", parents=[model], help="print what a model writes after a prompt")
    generate.set_defaults(run=_generate)
    generate.add_argument("--prompt", metavar="TEXT", required=True)
    generate.add_argument("--chat", action="store_true", help="make the prompt a user's turn in the chat template")
    generate.add_argument("--max-tokens", metavar="N", type=int, help="the most to write (default: up to 256)")
    generate.add_argument("--sample", action="store_true", help="sample, at the model's own temperature or else 1")
    generate.add_argument("--temperature", metavar="T", type=float, help="sample at this one; 0 is greedy")
    generate.add_argument("--top-p", metavar="P", type=float, help="sample among the likeliest P of mass")
    generate.add_argument("--top-k", metavar="K", type=int, help="sample among the K likeliest; 0 keeps all")
    generate.add_argument("--repetition-penalty", metavar="R", type=float, help="1 is none")
    generate.add_argument("--ignore-generation-config", action="store_true", help="take only its stop tokens")
    generate.add_argument("--seed", metavar="N", type=int, default=0, help="for sampling")

    plot = commands.add_parser("plot", help="draw the metrics of runs side by side")
    plot.set_defaults(run=_plot)
    plot.add_argument("folders", metavar="RUN_DIR", nargs="+")
    plot.add_argument("--out", metavar="FILE", required=True, help="a .png, .svg or .pdf")
    plot.add_argument("--metric", metavar="NAME", action="append", default=[], help="any in metrics.jsonl; repeatable")
    plot.add_argument("--x", choices=["step", "tokens", "time"], default="step", help="the axis (default: step)")
    return parser


def _add_device_flags(command: argparse.ArgumentParser) -> None:
    device = command.add_argument_group(
        "another device", "These replace the target's figures. Any other needs the first two, and --devices the speeds."
    )
    device.add_argument("--memory", metavar="GIB", type=float, help="all of one device's memory")
    device.add_argument("--peak", metavar="TFLOPS", type=float, help="its peak for dense bfloat16 products")
    device.add_argument("--link", metavar="GB/S", type=float, help="what it can send to the others of its group")
    device.add_argument("--link-group", metavar="N", type=int, help="how many such a group has (default: 8)")
    device.add_argument("--network", metavar="GB/S", type=float, help="what it can send beyond its group")
    device.add_argument("--architecture", metavar="NAME", help="whose kernels it has, such as ampere (default: other)")


def _add_process_flags(command: argparse.ArgumentParser) -> None:
    hosts = command.add_argument_group("several processes", "Give --distributed, or all of the other three.")
    hosts.add_argument("--distributed", action="store_true", help="find the others on a TPU pod, or under Slurm")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", metavar="N", type=int, help="how many there are")
    hosts.add_argument("--process-id", metavar="I", type=int, help="which this one is, from 0")


def _joining(arguments: argparse.Namespace) -> "Join | None":
    """None for a process on its own."""
    from jaxmuon.training.cluster.launch import join_by_hand, join_cluster

    explicit = arguments.coordinator, arguments.processes, arguments.process_id
    if explicit != (None, None, None):
        return lambda config: join_by_hand(config, *explicit)
    return join_cluster if arguments.distributed else None


def _local_path(subject: str, name: str) -> Path:
    from jaxmuon.data.files.finding import refuse_url

    refuse_url(subject, name)
    return Path(name)


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    """Here a `ValueError` is the user's mistake. Anywhere else, or in a model's code, it keeps its traceback."""
    try:
        yield
    except ValueError as error:
        _fail(error)


@contextlib.contextmanager
def _tidying_on_signals() -> Iterator[None]:
    """Has them unwind the stack as Ctrl-C does, so that temporary files are removed."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _fail(error: Exception) -> NoReturn:
    if (family := sys.modules.get("jaxmuon.models.family")) and family.is_from_model_code(error):
        raise error
    sys.exit(f"jaxmuon: {error}")


def _train(arguments: argparse.Namespace) -> None:
    from jaxmuon.training.cluster.launch import load_together
    from jaxmuon.training.config.files import load_config, outline_config
    from jaxmuon.training.trainer import open_run

    with contextlib.ExitStack() as stack:
        with _checking():
            load = functools.partial(load_config, arguments.config, arguments.overrides)
            outline = functools.partial(outline_config, arguments.config, arguments.overrides)
            run = stack.enter_context(open_run(*load_together(load, outline, _joining(arguments))))
        if stop := run.train(profile=arguments.profile):
            sys.exit(128 + stop)


def _check(arguments: argparse.Namespace) -> None:
    from jaxmuon.commands.check import machine_config, self_test, start_check
    from jaxmuon.training.cluster.launch import load_together
    from jaxmuon.training.config.files import load_config, outline_config

    name, overrides = arguments.config, arguments.overrides
    if name and "=" in name and not os.path.isfile(name):  # It is the first override.
        name, overrides = None, [name, *overrides]
    if name:
        load = functools.partial(load_config, name, overrides)
        outline = functools.partial(outline_config, name, overrides)
    else:
        load = outline = functools.partial(machine_config, overrides)
    with _checking():
        trainers = start_check(*load_together(load, outline, _joining(arguments)), at_own_shapes=bool(name))
    if not self_test(*trainers, at_own_shapes=bool(name)):
        sys.exit(1)


def _plan(arguments: argparse.Namespace) -> None:
    from jaxmuon.commands.plan import plan_run
    from jaxmuon.training.config.files import load_config
    from jaxmuon.training.planning.report import describe_plan
    from jaxmuon.training.planning.targets import Figures

    figures = Figures(*(getattr(arguments, name) for name in Figures._fields))
    with _checking():
        config, compile = load_config(arguments.config, arguments.overrides), arguments.compile or bool(arguments.hlo)
        options = {"devices": arguments.devices, "hlo": arguments.hlo, "weights": arguments.weights}
        plan = plan_run(config, arguments.target, figures=figures, compile=compile, **options)
    show(json.dumps(plan) if arguments.json else describe_plan(plan))


def _prepare(arguments: argparse.Namespace) -> None:
    from jaxmuon.data.files.finding import DEFAULT_TEXT_KEY, find_files
    from jaxmuon.data.text.prepare import describe_nulls, prepare
    from jaxmuon.data.tokenizers.tokenizer import describe_ending, load_tokenizer

    with _checking(), _tidying_on_signals():
        prefix = _local_path("--out", arguments.out.removesuffix(".bin").removesuffix(".idx"))
        if os.path.basename(arguments.out) in ("", ".", ".."):
            raise ValueError(f"--out is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}.")
        found, tokenizer = find_files(arguments.files, arguments.text_key), load_tokenizer(arguments.tokenizer)
        text_key = DEFAULT_TEXT_KEY if arguments.text_key is None else arguments.text_key
        documents, tokens, nulls = prepare(found.files, tokenizer, prefix, text_key)
    show(f"Files      {found.describe()}")
    show(f"Documents  {documents:,}{describe_nulls(nulls)}")
    show(f"Tokens     {tokens:,}, {describe_ending(tokenizer)}, in {prefix}.bin and .idx")


def _export(arguments: argparse.Namespace) -> None:
    import jax

    from jaxmuon.training import export

    jax.config.update("jax_platforms", "cpu")  # The run itself may be using the accelerators.
    with _checking(), _tidying_on_signals():
        export(arguments.folder, arguments.out, dtype=arguments.dtype, step=arguments.step)


def _eval(arguments: argparse.Namespace) -> None:
    from jaxmuon.commands.evaluate import describe_score, open_scoring
    from jaxmuon.training.cluster.mesh import is_main_process

    with contextlib.ExitStack() as stack:
        with _checking():
            stack.enter_context(_tidying_on_signals())
            options = arguments.overrides, arguments.step, _joining(arguments), arguments.past_max_positions
            score = stack.enter_context(open_scoring(arguments.model, *options))
        result = score()
    if is_main_process():
        show(json.dumps(result) if arguments.json else describe_score(result))


def _generate(arguments: argparse.Namespace) -> None:
    """Python handles no signal while its main thread compiles or waits for a device, so another does the work."""
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(_write_continuation, arguments).result()
        except KeyboardInterrupt:
            print("\njaxmuon: interrupted.", file=sys.stderr, flush=True)
            os._exit(130)


def _write_continuation(arguments: argparse.Namespace) -> None:
    from jaxmuon.commands.generate import Request, stream_text
    from jaxmuon.training.cluster.devices import raise_gpu_fraction

    raise_gpu_fraction()
    with _checking():
        request = Request(*(getattr(arguments, name) for name in Request._fields))
        pieces = stream_text(arguments.model, arguments.step, request)
    for piece in pieces:
        if not show(piece, end=""):
            return
    show("")


def _plot(arguments: argparse.Namespace) -> None:
    from jaxmuon.training.monitoring.plotting import plot_runs

    with _checking():
        folders = [_local_path("RUN_DIR", name) for name in arguments.folders]
        plot_runs(folders, _local_path("--out", arguments.out), arguments.metric, arguments.x)
    show(f"Wrote {arguments.out}.")
