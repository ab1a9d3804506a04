"""`jaxmuon plot`: the metrics of runs side by side."""

from argparse import Namespace
from pathlib import Path

from jaxmuon.commands.errors import checking
from jaxmuon.io.console import show
from jaxmuon.io.paths import require_local
from jaxmuon.training.monitoring.plotting import plot_runs


def run(arguments: Namespace) -> None:
    with checking():
        for name in arguments.folders:
            require_local("RUN_DIR", name)
        require_local("--out", arguments.out)
        plot_runs(list(map(Path, arguments.folders)), Path(arguments.out), arguments.metric, arguments.x)
    show(f"Wrote {arguments.out}.")
