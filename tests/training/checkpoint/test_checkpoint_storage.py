"""Saving and reading states of random numbers: a weight at a time, on slow storage, and in a mounted bucket."""

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import tensorstore as ts
from steps import step_of

from jaxmuon.cli import main
from jaxmuon.training import export, train
from jaxmuon.training.checkpoint import save, storage
from jaxmuon.training.checkpoint.checksums import checksums, host_checksum
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.config.files import load_config
from jaxmuon.training.state import to_parts
from pipeline.checkpoint import paths, stored_stack
from pipeline.checkpoint.parts import UNSTACKED

MODEL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 16, "num_attention_heads": 2}
MODEL |= {"intermediate_size": 2048, "num_hidden_layers": 5}  # On two stages, one slot is padding.
WEIGHT_BYTES = 4 * 16 * 2048


def config_for(*overrides):
    return load_config({"extends": "glm5-tiny", "model": MODEL, "output_dir": "a"}, overrides)


@functools.cache
def step_for(*overrides):
    return step_of(config_for(*overrides), jax.process_count())


def random_arrays(train_step):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.asarray(9 * random.random(x.shape), x.dtype), train_step.abstract_state)


def save_steps(run, *steps, layout=("mesh.stage=2",)):
    train_step = step_for(*layout)
    state = jax.tree.map(
        lambda x, like: jax.make_array_from_callback(x.shape, like.sharding, x.__getitem__),
        random_arrays(train_step),
        train_step.abstract_state,
    )
    settings = config_for(*layout).model_dump(mode="json")
    with contextlib.closing(
        save.CheckpointWriter(run / "checkpoints", train_step.state_spec, settings, keep=1)
    ) as writer:
        for step in steps:
            writer.save(step, state, [])


def assert_restores(checkpoint, *layout, saved_as=("mesh.stage=2",)):
    before, now = step_for(*saved_as), step_for(*layout)
    stored, restored = to_parts(random_arrays(before)), to_parts(CheckpointReader(checkpoint).restore(now.state_spec))
    for path in now.moments_since:
        old, new = before.pipe.places[path], now.pipe.places[path]
        for part in (part for part in stored.keys() - {UNSTACKED} if old.stack in stored[part]):
            for shard in restored[part][new.stack].addressable_shards:
                if new.stage == (shard.index[0].start or 0):
                    expected = stored[part][old.stack][old.stage, old.slot][shard.index[2:]]
                    np.testing.assert_array_equal(np.asarray(shard.data)[0, new.slot], expected)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_stack, "CHUNK_BYTES", WEIGHT_BYTES // 2)
        save_steps(folder := tmp_path_factory.mktemp("run"), 1)
    return folder


def open_stack(checkpoint, suffix="up_proj/kernel"):
    (name,) = {place.stack for path, place in step_for("mesh.stage=2").pipe.places.items() if path.endswith(suffix)}
    files = {"driver": "ocdbt", "base": f"file://{checkpoint}/state/", "path": f"params.{name}"}
    return ts.open({"driver": "zarr3", "kvstore": files}).result()


def test_no_chunk_holds_parts_of_two_weights(run):
    assert open_stack(run / "checkpoints" / "1").chunk_layout.read_chunk.shape == (1, 1, 16, 1024)
    assert open_stack(run / "checkpoints" / "1", "q_proj/kernel").chunk_layout.read_chunk.shape == (1, 1, 16, 16)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_export_holds_one_shard_and_one_weight(run, tmp_path, monkeypatch, dtype):
    module, shard_bytes, peaks = sys.modules[export.__module__], 2 * WEIGHT_BYTES, []
    write_model = module.write_model

    def traced(*arguments):
        tracemalloc.start()  # It sees NumPy's arrays.
        try:
            write_model(*arguments)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("jaxmuon.training.checkpoint.checksums._HOST_BLOCK", 512)
    monkeypatch.setattr(module, "SHARD_BYTES", shard_bytes)
    export(run, tmp_path / "first", dtype=dtype)  # It fills caches, which would count too.
    monkeypatch.setattr(module, "write_model", traced)
    export(run, tmp_path / "second", dtype=dtype)
    assert shard_bytes < peaks[0] < shard_bytes + 1.7 * WEIGHT_BYTES


def test_another_layout_reads_each_shard_of_each_weight_once(run, monkeypatch):
    sizes, read = [], stored_stack.StoredStack.read

    def counted(*arguments):
        sizes.append((array := read(*arguments)).nbytes)
        return array

    monkeypatch.setattr(stored_stack.StoredStack, "read", counted)
    monkeypatch.setattr(stored_stack, "_BLOCK_BYTES", 1)  # A weight is then read in several blocks.
    assert_restores(run / "checkpoints" / "1", "mesh.stage=3", "mesh.data=2", "batch.size=12", "batch.microbatches=3")
    assert max(sizes) == WEIGHT_BYTES
    assert sum(sizes) <= sum(x.nbytes for x in jax.tree.leaves(random_arrays(step_for("mesh.stage=2"))))


def test_the_variants_state_moves_to_another_layout(tmp_path):
    variants = "optimizer.name=normuon", "optimizer.mu_dtype=bfloat16"
    save_steps(tmp_path, 1, layout=(before := ("mesh.stage=2", *variants)))
    assert_restores(tmp_path / "checkpoints" / "1", "mesh.stage=1", "mesh.tensor=2", *variants, saved_as=before)


@pytest.mark.parametrize("slot", [(0, 1), (1, 2), (0, 2)])  # One of the last two is padding.
def test_damage_to_any_slot_is_noticed(run, tmp_path, slot):
    checkpoint = shutil.copytree(run / "checkpoints" / "1", tmp_path / "1")
    open_stack(checkpoint)[(*slot, 3, 1500)] = 10
    with pytest.raises(OSError, match="up_proj/kernel in params does not match its checksum"):
        dict(CheckpointReader(checkpoint).weights())
    with pytest.raises(OSError, match="up_proj/kernel in params does not match its checksum"):
        CheckpointReader(checkpoint).restore(
            step_for("mesh.stage=3", "mesh.data=2", "batch.size=12", "batch.microbatches=3").state_spec
        )


@pytest.mark.parametrize(
    ("shape", "chunk", "slot", "index"),
    [
        ((), (), (), ()),
        ((2, 3), (1, 3), (1, 2), ()),
        ((2, 3, 12, 10), (1, 3, 4, 5), (1, 2), (slice(3, 9), slice(None))),
        ((12, 10), (3, 2), (), (slice(6, 12), slice(5, 10))),
    ],
)
def test_any_shard_is_read_from_any_chunks(tmp_path, monkeypatch, shape, chunk, slot, index):
    monkeypatch.setattr(stored_stack, "_BLOCK_BYTES", 100)
    files = {"driver": "ocdbt", "base": f"file://{tmp_path}/state/", "path": "params.a/b"}
    spec = {"driver": "zarr3", "kvstore": files}
    array = ts.open(spec, create=True, shape=shape, dtype="float32", chunk_layout=ts.ChunkLayout(chunk_shape=chunk))
    array.result()[...] = values = np.random.default_rng(0).random(shape, np.float32)
    found = stored_stack.StoredStack(tmp_path, "params", "a/b", len(slot)).read(slot, index)
    np.testing.assert_array_equal(found, values[(*slot, *index, ...)], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_weights_checksums_add_up_to_their_stacks(dtype):
    stack = np.random.default_rng(0).integers(0, 3, (3, 5, 7001)).astype(dtype)
    assert sum(host_checksum(weight, position) for position, weight in enumerate(stack)) % 2**32 == checksums(stack)


def test_a_save_may_take_hours(tmp_path, monkeypatch):
    start, clock = time.time(), time.time
    monkeypatch.setattr(time, "time", lambda: start + 3600 * (clock() - start))  # An hour passes each second.
    write = ts.open

    async def slowly(*arguments, **options):
        time.sleep(0.02)
        return await write(*arguments, **options)

    monkeypatch.setattr(ts, "open", slowly)
    save_steps(tmp_path, 1)
    assert time.time() - start > 1200
    assert saved_steps(tmp_path / "checkpoints").keys() == {1}


def mount_as_flat_bucket(patch):
    """As gcsfuse by default, which refuses to rename a folder."""

    def refusing(rename, source, *rest, **options):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return rename(source, *rest, **options)

    for name in ("rename", "replace"):
        patch.setattr(os, name, functools.partial(refusing, getattr(os, name)))


def test_a_mounted_bucket_needs_no_rename_and_shows_only_whole_checkpoints(tmp_path, monkeypatch):
    mount_as_flat_bucket(monkeypatch)
    folder = tmp_path / "checkpoints"
    save_steps(tmp_path, 1)
    shutil.copytree(folder / "1", folder / "2", ignore=shutil.ignore_patterns("commit_success.txt"))
    storage.marker(folder, 2).touch()  # As if killed.
    assert saved_steps(folder).keys() == {1}
    save_steps(tmp_path, 2)
    assert [path.name for path in folder.iterdir()] == ["2"]
    assert_restores(folder / "2", "mesh.stage=2")


def test_a_folder_that_no_run_marked_is_never_removed(run, tmp_path, monkeypatch):
    mount_as_flat_bucket(monkeypatch)
    shutil.copytree(run / "checkpoints" / "1", tmp_path / "1", ignore=shutil.ignore_patterns("commit_success.txt"))
    storage.remove_unfinished(tmp_path)
    assert saved_steps(tmp_path).keys() == {1}


def test_a_save_in_place_does_not_count_until_it_is_committed(tmp_path, monkeypatch):
    mount_as_flat_bucket(monkeypatch)
    seen, open_store = [], ts.open

    def looking(*arguments, **options):
        seen.append(((tmp_path / "checkpoints" / "1").exists(), saved_steps(tmp_path / "checkpoints")))
        return open_store(*arguments, **options)

    monkeypatch.setattr(ts, "open", looking)
    save_steps(tmp_path, 1)
    assert (True, {}) in seen


def test_a_half_dropped_checkpoint_is_not_taken_for_whole(run, tmp_path):
    for step in "12":
        shutil.copytree(run / "checkpoints" / "1", tmp_path / step)
    with mock.patch("shutil.rmtree", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        storage.drop_all_but_latest(tmp_path, 1)
    assert saved_steps(tmp_path).keys() == {2}


def test_a_link_to_another_runs_checkpoint_is_dropped_alone(run, tmp_path):
    (tmp_path / "1").symlink_to(run / "checkpoints" / "1")
    (tmp_path / "2").mkdir()
    storage.drop_all_but_latest(tmp_path, 1)
    assert os.listdir(tmp_path) == ["2"]
    assert (run / "checkpoints" / "1" / "commit_success.txt").exists()


def test_a_checkpoint_stays_while_it_is_exported(run, tmp_path, monkeypatch):
    folder, weights = tmp_path / "run" / "checkpoints", CheckpointReader.weights
    shutil.copytree(run / "checkpoints", folder)

    def while_the_run_goes_on(saved, **_):
        shutil.copytree(folder / "1", folder / "2")
        storage.drop_all_but_latest(folder, 1)
        yield from weights(saved)

    monkeypatch.setattr(CheckpointReader, "weights", while_the_run_goes_on)
    export(folder.parent, tmp_path / "out")
    assert saved_steps(folder).keys() == {1, 2}
    monkeypatch.setattr(storage.fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "No locks")))
    shutil.rmtree(folder / "2")
    with pytest.raises(OSError, match="The run dropped checkpoint 1 while it was read"):
        export(folder.parent, tmp_path / "other")


def test_an_export_that_is_stopped_leaves_no_files(run, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_stack.StoredStack, "read", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["export", str(run), str(tmp_path)])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["a\\b", "lr[1]", "logs:", "a.__lock"])
def test_a_folder_that_orbax_misreads_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="Orbax cannot keep checkpoints in"):
        train({"extends": "glm5-tiny", "output_dir": str(tmp_path / name)})
    assert list(tmp_path.iterdir()) == []


def test_a_save_that_loses_its_arrays_fails_and_drops_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_MISREAD_IN_PATHS", re.compile("^$"))  # As for a name that we do not know of.
    folder = shutil.copytree(run, tmp_path / "lr[1]")
    with pytest.raises(OSError, match=r"Saving step 2 .* failed"):
        save_steps(folder, 2)
    assert saved_steps(folder / "checkpoints").keys() == {1}


def test_other_odd_folders_work(tmp_path):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    save_steps(folder := tmp_path / "link" / ".." / "é 50%20 #1?*|[", 1)
    assert_restores(folder / "checkpoints" / "1", "mesh.stage=2")


def one_of_two_processes(number, port, run):
    """The second reads, and the first deletes, for longer than Orbax's own barriers wait."""
    from orbax.checkpoint._src.multihost import multihost as v0
    from orbax.checkpoint.experimental.v1._src.synchronization import multihost as v1

    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        number,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )
    patch, run, layout = pytest.MonkeyPatch(), Path(run), ("mesh.stage=2", "mesh.data=2")

    def delay(owner, name):
        function = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: time.sleep(4) or function(*arguments))

    mount_as_flat_bucket(patch)
    for module in (v0, v1):
        patch.setattr(module, "_DEFAULT_BARRIER_TIMEOUT", 3)
    if number == 0:
        delay(shutil, "rmtree")
    save_steps(run, 1, 2, layout=layout)
    assert os.listdir(run / "checkpoints") == ["2"]
    for other in (("mesh.stage=4",), ("mesh.stage=1", "mesh.data=2", "mesh.tensor=2", "mesh.fsdp=true")):
        assert_restores(run / "checkpoints" / "2", *other, saved_as=layout)
    if number == 1:
        delay(CheckpointReader, "_read")
    assert_restores(run / "checkpoints" / "2", *layout, saved_as=layout)


@pytest.mark.slow
def test_two_processes_wait_for_each_other_and_change_layout(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = [[sys.executable, __file__, json.dumps([number, port, str(tmp_path)])] for number in range(2)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(Path(__file__).parents[1])}
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    one_of_two_processes(*json.loads(sys.argv[1]))
