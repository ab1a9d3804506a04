"""Launching, with mock devices and mock environments."""

import contextlib
import dataclasses
import itertools
import logging
import os
import threading
import types

import jax
import numpy as np
import pytest

from jaxmuon.cli import main
from jaxmuon.commands.check import machine_config, start_check
from jaxmuon.training.cluster import devices, launch, mesh
from jaxmuon.training.cluster import sync as agreement
from jaxmuon.training.config.files import load_config, outline_layout


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple[int, int, int]
    slice_index: int
    device_kind: str
    core_on_chip: int = 0
    platform: str = "tpu"


def tpus(slices, grid, kind="TPU v5 lite"):
    places = itertools.product(range(slices), *map(range, reversed(grid)))
    return [Chip(n, (x, y, z), number, kind) for n, (number, z, y, x) in enumerate(places)]


@pytest.mark.parametrize(
    ("chips", "shape", "slice_by_stage_and_replica"),
    [
        (tpus(2, (2, 2, 1)), (2, 2, 1, 2), [[0, 0], [1, 1]]),
        (tpus(2, (2, 2, 1)), (1, 4, 1, 2), [[0, 0, 1, 1]]),
        (tpus(4, (2, 2, 2), "TPU v4"), (2, 2, 4, 2), [[0, 1], [2, 3]]),
        (tpus(3, (4, 4, 1), "TPU v6 lite"), (2, 3, 1, 8), [[0, 1, 2], [0, 1, 2]]),
    ],
)
def test_stages_and_then_replicas_cross_tpu_slices(chips, shape, slice_by_stage_and_replica):
    grid = mesh.arrange_devices(shape, chips)
    assert (grid.shape, set(grid.flat)) == (shape, set(chips))
    got = [[{chip.slice_index for chip in replica.flat} for replica in stage] for stage in grid]
    assert got == [[{number} for number in stage] for stage in slice_by_stage_and_replica]


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [([0] * 8, 8), ([0] * 4 + [1] * 4, 4), ([0] * 6 + [1] * 2, 2), ([0, 1] * 4, 1)],
    ids=["one", "even", "uneven", "interleaved"],
)
def test_no_group_of_linked_gpus_spans_two_hosts(hosts, expected, no_type_checks):
    gpus = [Chip(n, (0, 0, 0), host, "H100", platform="gpu") for n, host in enumerate(hosts)]
    assert mesh.linked_neighbours(types.SimpleNamespace(devices=np.reshape(gpus, (2, 4)))) == expected


@pytest.mark.parametrize(
    ("chips", "shape", "message"),
    [
        (tpus(1, (2, 4, 1)), (3, 1, 1, 1), "takes 3 of the 8 TPU devices"),
        (tpus(2, (2, 2, 1)), (1, 1, 1, 8), "2 TPU slices of 4 devices.*a layer is split among 8"),
    ],
)
def test_a_mesh_that_tpus_cannot_form_is_refused(chips, shape, message):
    with pytest.raises(ValueError, match=message):
        mesh.arrange_devices(shape, chips)


@pytest.fixture
def machine(monkeypatch):
    """Sets up a host with so many GPUs and such an environment. It returns the calls of `initialize`."""
    calls, settings = [], {"jax_platforms": None, "jax_num_cpu_devices": -1}
    for name in os.environ:
        if name.startswith(("SLURM_", "OMPI_", "CUDA_", "JAX_LOCAL_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))

    def set_up(gpus, environment=""):
        monkeypatch.setattr(devices, "glob", types.SimpleNamespace(glob=lambda pattern: [pattern] * gpus))
        monkeypatch.setattr(devices, "_NVIDIA_DRIVER_FILES", [os.devnull] * gpus)
        for name, value in (word.split("=") for word in environment.split()):
            monkeypatch.setenv(name, value)
        return calls

    return set_up


def with_replicas(replicas):
    return load_config("glm5-tiny", ["mesh.stage=1", f"mesh.data={replicas}", "batch.microbatches=1"]).layout


def slurm(tasks, layout, local_id):
    return f"SLURM_NTASKS={tasks} SLURM_STEP_TASKS_PER_NODE={layout} SLURM_NODEID=1 SLURM_LOCALID={local_id}"


@pytest.mark.parametrize(
    ("environment", "replicas", "expected"),
    [
        (slurm(2, "1(x2)", 0), 16, [0, 1, 2, 3, 4, 5, 6, 7]),
        (f"{slurm(2, '1(x2)', 0)} CUDA_VISIBLE_DEVICES=4,5", "auto", [0, 1]),
        (slurm(16, "8(x2)", 5), 16, [5]),
        (f"{slurm(16, '8(x2)', 5)} SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=5", 16, [0]),
        (f"{slurm(4, '2(x2)', 1)} SLURM_GPUS_PER_TASK=4 CUDA_VISIBLE_DEVICES=0,1,2,3", 16, [0, 1, 2, 3]),
        (slurm(3, "1,2", 1), "auto", [4, 5, 6, 7]),
        (slurm(4, "2(x2)", 1), 4, [1]),
        (f"{slurm(2, '1(x2)', 0)} JAX_LOCAL_DEVICE_IDS=3", 2, None),
        ("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3", 16, [6, 7]),
        ("", 16, None),
    ],
)
def test_a_task_takes_its_share_of_a_nodes_gpus(machine, environment, replicas, expected):
    calls = machine(8, environment)
    launch.join_cluster(with_replicas(replicas))
    assert [call["local_device_ids"] for call in calls] == [expected]


@pytest.mark.parametrize(
    ("host", "environment", "replicas", "expected"),
    [
        ("127.0.0.1", "", "auto", [[0, 1], [2, 3]]),
        ("127.0.0.1", "CUDA_VISIBLE_DEVICES=2,3", 4, [None, None]),
        ("127.0.0.1", "CUDA_VISIBLE_DEVICES=2,3", 2, [[0], [1]]),
        ("node0", "", 4, [[0, 1], [2, 3]]),
        ("node0", "", 8, [None, None]),
        ("node0", "", "auto", [None, None]),
    ],
)
def test_processes_started_by_hand_share_a_hosts_gpus(machine, host, environment, replicas, expected):
    calls = machine(4, environment)
    for process_id in range(2):
        launch.join_by_hand(with_replicas(replicas), f"{host}:1234", 2, process_id)
    assert [call["local_device_ids"] for call in calls] == expected


def test_two_processes_cannot_share_one_gpu(machine):
    machine(1)
    with pytest.raises(ValueError, match="it has 1 GPU, and processes cannot share one"):
        launch.join_by_hand(with_replicas(2), "127.0.0.1:1234", 2, 0)


def test_outside_a_cluster_the_other_flags_are_named(machine, monkeypatch):
    def undefined(**_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", undefined)
    with pytest.raises(ValueError, match=r"found no TPU pod.*Give --coordinator"):
        launch.join_cluster(with_replicas(2))


def test_cpu_nodes_each_simulate_their_share(machine):
    machine(0, slurm(4, "1(x4)", 0))
    config = with_replicas(8)
    mesh.devices_for(config, launch.join_cluster(config))
    assert jax.config.values["jax_num_cpu_devices"] == 2


@pytest.fixture
def failing_plugin(monkeypatch):
    cpus = jax.devices("cpu")

    def fall_back():
        logging.getLogger("jax.plugins").error("Plugin failed", exc_info=RuntimeError("The driver is\ntoo old."))
        return cpus

    monkeypatch.setattr(jax, "devices", fall_back)
    monkeypatch.setattr(devices, "_has_cuda_plugin", lambda: True)


@pytest.mark.parametrize("command", ["train glm5-tiny", "check"])
def test_a_gpu_that_failed_to_start_is_not_simulated(failing_plugin, machine, command, tmp_path, monkeypatch):
    machine(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxmuon.training.step.train_step.TrainStep.__init__", lambda *_: pytest.fail("It went on."))
    with pytest.raises(SystemExit, match=r"failed to start it, and has logged why.*JAX_PLATFORMS=cpu"):
        main(command.split())


@pytest.mark.parametrize(
    ("gpus", "environment", "platforms"), [(0, "", None), (1, "", "cpu"), (1, "CUDA_VISIBLE_DEVICES=", None)]
)
def test_the_cpu_serves_if_asked_for_or_alone(failing_plugin, machine, gpus, environment, platforms):
    machine(gpus, environment)
    jax.config.update("jax_platforms", platforms)
    assert devices.start_devices(1)[0].platform == "cpu"


def test_a_backend_that_raises_gets_one_line(monkeypatch):
    def busy():
        raise RuntimeError("Unable to initialize backend 'tpu':\nDevice or resource busy")

    monkeypatch.setattr(jax, "devices", busy)
    with pytest.raises(ValueError, match=r"'tpu': Device or resource busy\. .*JAX_PLATFORMS=cpu"):
        devices.start_devices(1)


def test_check_takes_the_devices_that_are_left():
    _, small = start_check(machine_config(["mesh.data=auto", "mesh.tensor=2"]), 1, at_own_shapes=False)
    assert (small.layout.data, small.mesh.size) == (4, 8)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ("seed=0", "seed=1", "seed is 0 in process 0, but 1 in process 2"),
        ("optimizer.lr_ratio={a*: 0, '*': 1}", "optimizer.lr_ratio={'*': 1, a*: 0}", "optimizer.lr_ratio is"),
        ("data.path=book.txt", "data.path=copy.txt", None),
    ],
)
def test_settings_are_compared_with_every_process(monkeypatch, ours, theirs, message):
    sent = []
    monkeypatch.setattr(agreement, "from_all_processes", lambda value: sent.append(value) or [value])
    agreement.check_same_settings(load_config("glm5-tiny", [theirs]).model_dump(mode="json"))
    monkeypatch.setattr(agreement, "from_all_processes", lambda value: [value, value, sent.pop(0)])
    with pytest.raises(agreement.SharedError, match=message) if message else contextlib.nullcontext():
        agreement.check_same_settings(load_config("glm5-tiny", [ours]).model_dump(mode="json"))


def test_the_others_do_not_repeat_what_failed_in_the_main_process(monkeypatch, tmp_path):
    answers = iter([[".starting-1", None], ["Line 9 is not JSON.", None]])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(agreement, "from_all_processes", lambda value: next(answers))
    with pytest.raises(ValueError, match="In process 0: Line 9"), agreement.main_process_first(tmp_path):
        pytest.fail("It entered the block.")


def test_the_others_wait_for_the_main_process(monkeypatch, tmp_path):
    (marker := tmp_path / ".starting-1").touch()
    answers = iter([[marker.name, None], [None, None], [{}, {}], [None, None]])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(agreement, "from_all_processes", lambda value: next(answers))
    threading.Timer(0.1, marker.unlink).start()
    with agreement.main_process_first(tmp_path):
        assert not marker.exists()


@pytest.mark.parametrize(("layout", "count"), [("mesh.stage=auto", 2), ("mesh={stage: 1, data: 2, tensor: 3}", 6)])
def test_devices_start_before_the_hub_is_asked(layout, count, monkeypatch):
    monkeypatch.setattr("jaxmuon.training.config.files.pretrained_config", None)
    monkeypatch.setattr(mesh, "start_devices", lambda simulated: [None] * simulated)
    assert len(mesh.devices_for(outline_layout("glm5-tiny", ["model.pretrained=lab/model", layout]))) == count
