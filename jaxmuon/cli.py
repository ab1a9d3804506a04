"""The `jaxmuon` command. Only the chosen subcommand is imported, so that `--help` does not wait for Flax and Orbax."""

import argparse
import contextlib
import gc
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxmuon.commands.errors import fail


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
            importlib.import_module(f"jaxmuon.commands.{arguments.module}").run(arguments)
        except (OSError, FloatingPointError) as error:
            fail(error)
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
    train.set_defaults(module="train")
    train.add_argument("--profile", action="store_true", help="trace three steps, for TensorBoard or Perfetto")
    _add_process_flags(train)

    check = commands.add_parser("check", help="compare this machine's kernels and a small step with their references")
    check.set_defaults(module="check")
    check.add_argument("config", metavar="CONFIG", nargs="?", help="whose shapes and mesh to check, if any")
    check.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as mesh.data=8")
    _add_process_flags(check)

    plan = commands.add_parser("plan", parents=[config], help="say whether a run fits, and how much of it idles")
    plan.set_defaults(module="plan")
    plan.add_argument("--target", metavar="NAME", help="the kind of device to plan for, such as h100 or v5p")
    plan.add_argument("--devices", metavar="N", type=int, help="list the best layouts that fit so many of the target")
    plan.add_argument("--compile", action="store_true", help="also compile the step, for the target or else for CPU")
    plan.add_argument("--hlo", metavar="FILE", type=Path, help="compile the step, and write it as text")
    plan.add_argument("--weights", action="store_true", help="also list each weight's rule, ratio and decay")
    plan.add_argument("--json", action="store_true", help="print one JSON object")
    _add_device_flags(plan)

    prepare = commands.add_parser("prepare", help="tokenise text into a Megatron .bin and .idx pair")
    prepare.set_defaults(module="prepare")
    prepare.add_argument("files", metavar="FILE", nargs="+", help="text, JSON, CSV, Parquet or Arrow; a folder; a glob")
    prepare.add_argument("--tokenizer", metavar="NAME", required=True, help="bytes, a tokenizer.json or a hub name")
    prepare.add_argument("--out", metavar="PREFIX", required=True, help="writes PREFIX.bin and PREFIX.idx")
    prepare.add_argument("--text-key", metavar="KEY", help="the field or column with the text, if not `text`")
    prepare.add_argument("--processes", metavar="N", type=int, help="how many hosts share the files, a pair each")
    prepare.add_argument("--process-id", metavar="I", type=int, help="which of them this is, from 0")

    export = commands.add_parser("export", help="write a run's latest checkpoint as a Hugging Face folder")
    export.set_defaults(module="export")
    export.add_argument("folder", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT_DIR", help="a new or empty folder")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    export.add_argument("--step", metavar="N", type=int, help="an earlier checkpoint than the latest")
    export.add_argument("--ema", action="store_true", help="the average of the weights under optimizer.ema")
    export.add_argument("--adapter", action="store_true", help="a LoRA run's adapters alone, as a folder for PEFT")

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a run's folder, a Hugging Face folder or a hub name")
    model.add_argument("--step", metavar="N", type=int, help="an earlier checkpoint of a run than the latest")
    model.add_argument("--ema", action="store_true", help="a run's average of its weights under optimizer.ema")
    model.add_argument("--past-max-positions", action="store_true", help="allow more positions than the model has")

    evaluate = commands.add_parser("eval", parents=[model], help="score a model on all of data.path, or on benchmarks")
    evaluate.set_defaults(module="evaluate")
    evaluate.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as data.path=test.txt")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    tasks = evaluate.add_argument_group("benchmarks", "By lm-evaluation-harness, in place of data.path.")
    tasks.add_argument("--tasks", metavar="A,B", help="the harness's names for them, such as hellaswag,gsm8k")
    tasks.add_argument("--include-path", metavar="DIR", help="a folder with tasks of your own")
    tasks.add_argument("--limit", metavar="N", type=int, help="score only the first N documents of each")
    tasks.add_argument("--num-fewshot", metavar="N", type=int, help="examples before each, if not the task's number")
    tasks.add_argument("--chat", action="store_true", help="put each question in the model's chat template")
    _add_process_flags(evaluate)

    generate = commands.add_parser("generate", parents=[model], help="print what a model writes after a prompt")
    generate.set_defaults(module="generate")
    generate.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as dtype=bfloat16")
    prompts = generate.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", metavar="TEXT")
    prompts.add_argument("--prompts", metavar="FILE", help="a prompt on each line, or JSON Lines of prompts or chats")
    generate.add_argument("--json", action="store_true", help="print a JSON object on a line for each prompt")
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
    plot.set_defaults(module="plot")
    plot.add_argument("folders", metavar="RUN_DIR", nargs="+")
    plot.add_argument("--out", metavar="FILE", required=True, help="a .png, .svg or .pdf")
    plot.add_argument("--metric", metavar="NAME", action="append", default=[], help="any in metrics.jsonl; repeatable")
    plot.add_argument("--x", choices=["step", "tokens", "time"], default="step", help="the axis (default: step)")

    compare = commands.add_parser("compare", help="print the settings in which runs differ, and their final losses")
    compare.set_defaults(module="compare")
    compare.add_argument("folders", metavar="RUN_DIR", nargs="+")
    compare.add_argument("--json", action="store_true", help="print one JSON object")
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
