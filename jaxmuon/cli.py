"""The `jaxmuon` command. Each subcommand imports what it needs, so that `--help` does not wait for Flax and Orbax."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse leaves over the overrides that follow a flag.
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    try:
        arguments.run(arguments)
    except (OSError, FloatingPointError) as error:
        sys.exit(f"jaxmuon: {error}")
    except KeyboardInterrupt:
        print("jaxmuon: interrupted.", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxmuon", description="Pretrain GLM-5 with Muon across pipeline stages.")
    commands = parser.add_subparsers(dest="command", required=True)
    config = argparse.ArgumentParser(add_help=False)
    config.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a recipe such as glm5-tiny")
    config.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as data.path=book.txt")

    train = commands.add_parser("train", parents=[config], help="start a run, or resume it from its latest checkpoint")
    train.set_defaults(run=_train)
    hosts = train.add_argument_group("several processes", "Give --distributed, or all of the other three.")
    hosts.add_argument("--distributed", action="store_true", help="find the others on a TPU pod, or under Slurm")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", metavar="N", type=int, help="how many there are")
    hosts.add_argument("--process-id", metavar="I", type=int, help="which this one is, from 0")

    plan = commands.add_parser("plan", parents=[config], help="say whether a run fits, and how much of it idles")
    plan.set_defaults(run=_plan)
    plan.add_argument("--compile", action="store_true", help="also compile the step, for simulated devices")
    plan.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    """Here a `ValueError` is the user's mistake. Anywhere else it is a bug, and keeps its traceback."""
    try:
        yield
    except ValueError as error:
        sys.exit(f"jaxmuon: {error}")


def _train(arguments: argparse.Namespace) -> None:
    from jaxmuon.training.config_files import load_config
    from jaxmuon.training.mesh import join_processes
    from jaxmuon.training.run import Run

    with _checking():
        config = load_config(arguments.config, arguments.overrides)
        explicit = arguments.coordinator, arguments.processes, arguments.process_id
        if arguments.distributed or explicit != (None, None, None):
            join_processes(*explicit)
        run = Run(config, arguments.processes or 1)
    run.train()


def _plan(arguments: argparse.Namespace) -> None:
    from jaxmuon.training.config_files import load_config
    from jaxmuon.training.planning import describe_plan, plan_run

    with _checking():
        plan = plan_run(load_config(arguments.config, arguments.overrides), compile=arguments.compile)
    print(json.dumps(plan) if arguments.json else describe_plan(plan))
