"""`jaxmuon compare`: the settings in which runs differ, beside their final losses."""

import json
from argparse import Namespace

from jaxmuon.commands.errors import checking
from jaxmuon.io.console import show
from jaxmuon.io.paths import as_path
from jaxmuon.training.monitoring.comparing import compare_runs, describe_comparison


def run(arguments: Namespace) -> None:
    with checking():
        comparison = compare_runs([as_path(name) for name in arguments.folders])
    show(json.dumps(comparison) if arguments.json else describe_comparison(comparison))
