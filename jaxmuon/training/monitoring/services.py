"""Weights & Biases and MLflow. Each takes its address and its account from its own environment variables."""

import importlib
import importlib.util
import math
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.io.writing import write_atomic

_PROJECT = "jaxmuon"
_MLFLOW_BATCH = 1000  # The most metrics that its server takes at once.
_MLFLOW_SECONDS = 10


class TrackedRun(NamedTuple):
    """The run's `folder` remembers what a service calls it, so that after steps are `done` it continues its curves.

    `settings` are by their dotted keys. `scratch` is a local folder.
    """

    folder: Path
    scratch: Path
    done: int
    settings: Mapping[str, Any]

    def earlier_id(self, service: str) -> str | None:
        path = self.folder / f"{service}-id"
        return path.read_text().strip() if self.done and path.exists() else None

    def remember_id(self, service: str, name: str) -> None:
        with write_atomic(self.folder / f"{service}-id") as file:
            file.write(f"{name}\n".encode())


def check_installed(trackers: Iterable[str]) -> None:
    for name in trackers:
        if name in SERVICES and not importlib.util.find_spec(name):
            raise ValueError(f"trackers has {name}, which is not installed. Run pip install 'jaxmuon[{name}]'.")


class WandbTracker:
    def __init__(self, run: TrackedRun) -> None:
        self._run = importlib.import_module("wandb").init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            id=run.earlier_id("wandb"),
            resume="allow",
            dir=run.scratch,
            settings={"console": "off"},
        )
        run.remember_id("wandb", self._run.id)
        self._run.config.update(dict(run.settings), allow_val_change=True)
        # Its own count cannot go back, so it would drop the steps that a resumed run takes again.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        self._run.log({**metrics, **details})

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._run.finish()


class MlflowTracker:
    def __init__(self, run: TrackedRun) -> None:
        self._mlflow: Any = importlib.import_module("mlflow")
        self._client = client = self._mlflow.MlflowClient()
        self._unsent = []
        self._next_send_at = 0.0
        self._id = run.earlier_id("mlflow")
        if self._id:
            client.update_run(self._id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        self._id = client.create_run(experiment_id, run_name=run.folder.name).info.run_id
        run.remember_id("mlflow", self._id)
        params = {_mlflow_name(key): str(value) for key, value in run.settings.items()}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*pair) for pair in params.items()])

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        now = round(1000 * time.time())
        self._unsent += [
            self._mlflow.entities.Metric(_mlflow_name(name), float(value), now, step)
            for name, value in metrics.items()
            if name != "step" and math.isfinite(value)
        ]
        if len(self._unsent) >= _MLFLOW_BATCH or time.monotonic() >= self._next_send_at:
            self.flush()

    def flush(self) -> None:
        unsent = self._unsent
        self._unsent = []
        self._next_send_at = time.monotonic() + _MLFLOW_SECONDS
        self._client.log_batch(self._id, metrics=unsent)

    def close(self) -> None:
        self.flush()
        self._client.set_terminated(self._id)


def _mlflow_name(name: str) -> str:
    """It takes few signs, and nothing that a path would cancel. Ours hold globs and the paths of sources."""
    parts = (part.strip(".") for part in re.sub(r"[^\w./ -]", "_", name).split("/"))
    return "/".join(filter(None, parts))[-250:].lstrip("/")


SERVICES = {"wandb": WandbTracker, "mlflow": MlflowTracker}
