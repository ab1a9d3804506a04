"""Joins a run's processes, and gives each its share of its host's GPUs."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from jaxmuon.training.cluster.devices import visible_gpus
from jaxmuon.training.cluster.mesh import devices_for
from jaxmuon.training.cluster.sync import main_process_first
from jaxmuon.training.config.settings import LayoutSettings

Join = Callable[[LayoutSettings], int | None]
"""Connects the processes, by the mesh that is asked for. Returns their number, if that is known before JAX starts."""

Loaded = TypeVar("Loaded")

_SECONDS_OF_SILENCE = 60  # Before a process counts as dead. Its heartbeat has a thread of its own, outside Python.


class _Task(NamedTuple):
    """This process's place in a job of Slurm or Open MPI."""

    processes: int
    on_host: int
    local_id: int


def load_together(
    load: Callable[[], Loaded], outline: Callable[[], LayoutSettings], join: Join | None
) -> tuple[Loaded, int | None]:
    """The config, and the number of processes if that is known. Without `join` there is one.

    Loading may ask the hub, which limits requests. So they join by the config's outline, and the main one loads first.
    """
    if join is None:
        return load(), 1
    asked = outline()
    processes = join(asked)
    devices_for(asked, processes)
    with main_process_first():
        config = load()
    return config, processes


def join_cluster(asked: LayoutSettings) -> int | None:
    """Connects to the processes that a cluster started. Returns their number, if its environment gives that."""
    task = _cluster_task()
    gpus = _gpus_of_task(task, _devices_each(asked, task.processes)) if task else None
    try:
        _initialize(gpus)
    except ValueError as error:
        raise ValueError(
            "--distributed found no TPU pod, and no job of srun or mpirun. Give --coordinator, --processes and "
            f"--process-id instead. JAX says: {error}"
        ) from None
    return task.processes if task else None


def join_by_hand(asked: LayoutSettings, coordinator: str | None, processes: int | None, process_id: int | None) -> int:
    """Connects to the processes that were given the same `coordinator`, and returns their number."""
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("--coordinator, --processes and --process-id go together. Give all three, or --distributed.")
    if not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise ValueError(f"--coordinator is {coordinator!r}, but must be HOST:PORT, such as node0:1234.")
    if not 0 <= process_id < processes:
        raise ValueError(
            f"--process-id is {process_id}, but must be from 0 to one less than --processes = {processes}."
        )
    is_one_host = coordinator.startswith(("127.", "localhost:"))
    _initialize(
        _gpus_by_hand(process_id, processes, _devices_each(asked, processes), is_one_host),
        coordinator_address=coordinator,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        # JAX listens on every interface by default, which a run on one machine has no need of.
        coordinator_bind_address=coordinator if is_one_host else None,
    )
    return processes


def _initialize(gpus: range | None, **options: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow a SIGTERM that comes before step 1.
    jax.distributed.initialize(
        local_device_ids=list(gpus) if gpus else None, heartbeat_timeout_seconds=_SECONDS_OF_SILENCE, **options
    )


def _gpus_to_share() -> int:
    """None of them, if the user has chosen for this process, or the run is on the CPU."""
    is_chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS") or jax.config.values["jax_platforms"] == "cpu"
    return 0 if is_chosen else visible_gpus()


def _devices_each(asked: LayoutSettings, processes: int) -> int | None:
    """The devices that the mesh needs of each process, if it says."""
    mesh = asked.mesh
    if mesh.stage == "auto" or mesh.data == "auto":
        return None
    each, spare = divmod(mesh.stage * mesh.data * mesh.context * mesh.tensor, processes)
    return None if spare else each


def _cluster_task() -> _Task | None:
    """Open MPI goes first, as it does in JAX: under Slurm, the tasks that Slurm knows are then MPI's daemons."""
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        return _Task(*(int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("SIZE", "LOCAL_SIZE", "LOCAL_RANK")))
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE")
    if not layout or not {"SLURM_NTASKS", "SLURM_LOCALID"} <= env.keys():
        return None
    # "2(x3),1" means two tasks on each of three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return _Task(int(env["SLURM_NTASKS"]), by_node[int(env.get("SLURM_NODEID", 0))], int(env["SLURM_LOCALID"]))


def _gpus_of_task(task: _Task, wanted: int | None) -> range:
    """Left to itself JAX takes the one GPU `local_id`, however many the task sees."""
    gpus = _gpus_to_share()
    sees_only_its_own = gpus < task.on_host or os.environ.get("SLURM_GPUS_PER_TASK") == str(gpus)
    if task.on_host == 1 or sees_only_its_own:
        return range(gpus)
    return _block(task.local_id, min(gpus // task.on_host, wanted or gpus))


def _gpus_by_hand(process_id: int, processes: int, wanted: int | None, is_one_host: bool) -> range | None:
    """None leaves a process all that it sees. Those on one host are taken to have consecutive ids."""
    gpus = _gpus_to_share()
    if wanted and wanted < gpus:
        return _block(process_id % (gpus // wanted), wanted)
    if not is_one_host or not gpus or "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    if gpus < processes:
        raise ValueError(
            f"--processes is {processes}, all on this host, but it has {gpus} GPU{'s' * (gpus > 1)}, and processes "
            "cannot share one. Start fewer, or set JAX_PLATFORMS=cpu."
        )
    return _block(process_id, gpus // processes)


def _block(number: int, size: int) -> range:
    return range(number * size, (number + 1) * size)
