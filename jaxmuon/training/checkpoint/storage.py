"""Which checkpoints in a folder are whole, how they become so, and how long that may take."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from orbax.checkpoint import multihost

from jaxmuon.training.run_folder import METADATA_NAME

TIMEOUT_SECONDS = 7 * 24 * 3600
"""In place of Orbax's 20 minutes. Slow storage is no reason to end a run, and JAX notices a process that dies."""
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.
_MARKER_PREFIX = ".unfinished-"
_MOUNTS = Path("/proc/self/mountinfo")


def saved_steps(folder: Path) -> dict[int, Path]:
    """All but those that a run has marked as unfinished, and Orbax has not committed."""
    named = {int(path.name): path for path in folder.glob("[0-9]*") if path.name.isdecimal() and path.is_dir()}
    return {step: x for step, x in named.items() if not marker(folder, step).exists() or (x / _COMMIT_FILE).exists()}


def marker(folder: Path, step: int) -> Path:
    """A file that is there while a checkpoint is written or dropped, since a mounted bucket cannot rename folders."""
    return folder / f"{_MARKER_PREFIX}{step}"


def uncommit(folder: Path, step: int) -> None:
    marker(folder, step).touch()
    (folder / str(step) / _COMMIT_FILE).unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Removes what a run left that was killed while it saved or dropped a checkpoint, and nothing else."""
    for path in folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path)
    for marked in folder.glob(f"{_MARKER_PREFIX}[0-9]*"):
        path = folder / marked.name.removeprefix(_MARKER_PREFIX)
        if path.exists() and not (path / _COMMIT_FILE).exists():
            shutil.rmtree(path)
        marked.unlink()


def drop_all_but_latest(folder: Path, keep: int, spare: Collection[int] = ()) -> None:
    """One that is being read is left for the next time."""
    for step, path in sorted(saved_steps(folder).items())[:-keep]:
        if step in spare:
            continue
        if path.is_symlink():  # What it leads to is another run's.
            path.unlink()
            continue
        with _locking(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
            if not is_free:
                continue
            uncommit(folder, step)  # First, so that what a kill leaves is not taken for whole.
        shutil.rmtree(path)
        marker(folder, step).unlink()


@contextlib.contextmanager
def holding(checkpoint: Path) -> Iterator[None]:
    """Keeps a live run from dropping a checkpoint, unless it has begun to. Nothing is written."""
    with _locking(checkpoint, fcntl.LOCK_SH):
        yield


@contextlib.contextmanager
def _locking(checkpoint: Path, kind: int) -> Iterator[bool]:
    """Yields whether no other process stands in the way. The system frees the lock however this one ends."""
    with contextlib.ExitStack() as files:
        is_free = True
        try:
            mode = "r+b" if kind & fcntl.LOCK_EX else "rb"  # As NFS demands.
            fcntl.flock(files.enter_context((checkpoint / METADATA_NAME).open(mode)), kind)
        except BlockingIOError:
            is_free = False
        except OSError:  # The file is gone, or this file system has no locks.
            pass
        yield is_free


def is_fuse_mount(folder: Path) -> bool:
    """As a mounted bucket is. Renaming a folder there may be refused, or move one file at a time."""
    if not _MOUNTS.exists():
        return False
    device = folder.stat().st_dev
    for mount in _MOUNTS.read_text(errors="replace").splitlines():  # man 5 proc_pid_mountinfo
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return mount.partition(" - ")[2].startswith("fuse")
    return False


def wait_for_all_processes(name: str) -> None:
    """Unlike a collective, it uses no device, so any thread may call it, and the wait may be long."""
    multihost.get_barrier_sync_fn()(key=f"jaxmuon:{name}", timeout_ms=1000 * TIMEOUT_SECONDS)
