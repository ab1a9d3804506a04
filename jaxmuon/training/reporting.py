"""Chooses where a run's metrics go."""

import functools
from collections.abc import Sequence

from jaxmuon.training.monitoring.console import ConsoleTracker
from jaxmuon.training.monitoring.divergence import LogitWatch
from jaxmuon.training.monitoring.metrics_file import JsonLinesTracker, LayersTracker
from jaxmuon.training.monitoring.routing_watch import RoutingWatch
from jaxmuon.training.monitoring.services import SERVICES, TrackedRun
from jaxmuon.training.monitoring.tensorboard import TensorBoardTracker
from jaxmuon.training.monitoring.trackers import BackgroundTracker, Tracker
from jaxmuon.training.monitoring.uploads import UploadTracker
from jaxmuon.training.run_folder import LAYERS_NAME, METRICS_NAME, RunFolder
from jaxmuon.training.step.train_step import TrainStep


def open_trackers(
    names: Sequence[str], folder: RunFolder, train_step: TrainStep, run: TrackedRun
) -> tuple[list[Tracker], float]:
    """Those that a run always has and those that it `names`, and the seconds that its steps so far have taken."""
    spec = train_step.spec
    uploads = [UploadTracker(folder)] if folder.local != folder.path else []
    metrics_file = JsonLinesTracker(folder.local / METRICS_NAME, run.done, spec.batch.tokens)
    trackers: list[Tracker] = [metrics_file, LayersTracker(folder.local / LAYERS_NAME, run.done)]
    for name in dict.fromkeys(names):
        opening = functools.partial(TensorBoardTracker, folder.tensorboard, run.done)
        trackers.append(
            BackgroundTracker(name, functools.partial(SERVICES[name], run) if name in SERVICES else opening)
        )
    trackers += [
        *uploads,
        ConsoleTracker(run.done, spec.schedule.total_steps or 0),
        RoutingWatch(train_step.model.routers, spec.loss, spec.optimizer.warmup_steps),
    ]
    if not spec.optimizer.qk_clip:
        trackers.append(LogitWatch(is_pretrained=bool(spec.model.pretrained)))
    return trackers, metrics_file.elapsed_seconds
