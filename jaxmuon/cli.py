"""The `jaxmuon` command."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxmuon", description="Pretrain GLM-5 with Muon across pipeline stages.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="start a run, or resume it from its latest checkpoint")
    train.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a recipe such as glm5-tiny")
    train.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as data.path=book.txt")
    arguments = parser.parse_args(argv)
    try:
        _train(arguments.config, arguments.overrides)
    except (OSError, FloatingPointError) as error:
        sys.exit(f"jaxmuon: {error}")
    except KeyboardInterrupt:
        print("jaxmuon: interrupted. The same command resumes from the latest checkpoint, if any.", file=sys.stderr)
        sys.exit(130)


def _train(name: str, overrides: Sequence[str]) -> None:
    # Flax and Orbax take seconds to import, which --help should not wait for.
    from jaxmuon.training.config_files import load_config
    from jaxmuon.training.run import Run

    try:
        run = Run(load_config(name, overrides))
    except ValueError as error:  # Once training starts, one of these is a bug and keeps its traceback.
        sys.exit(f"jaxmuon: {error}")
    run.train()
