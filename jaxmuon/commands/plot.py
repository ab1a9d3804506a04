"""`jaxmuon plot`: the metrics of runs side by side."""

from argparse import Namespace

from jaxmuon.commands.errors import checking
from jaxmuon.io.console import show
from jaxmuon.io.paths import as_path
from jaxmuon.training.monitoring.plotting import plot_runs


def run(arguments: Namespace) -> None:
    with checking():
        plot_runs(list(map(as_path, arguments.folders)), as_path(arguments.out), arguments.metric, arguments.x)
    show(f"Wrote {arguments.out}.")
