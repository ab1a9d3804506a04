"""Which checkpoints in a folder are whole, how they become so, and how long that may take."""

import contextlib
import fcntl
from collections.abc import Collection, Iterator
from pathlib import Path

import jax
from orbax.checkpoint import multihost

from jaxmuon.io.paths import is_in_bucket, remove_tree
from jaxmuon.training.run_folder import METADATA_NAME
from pipeline.checkpoint.paths import check_path

TIMEOUT_SECONDS = 7 * 24 * 3600
"""In place of Orbax's 20 minutes. Slow storage is no reason to end a run, and JAX notices a process that dies."""
COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.
_MARKER_PREFIX = ".unfinished-"


def needs_staging(folder: Path) -> bool:
    """Orbax reads and writes Google's buckets, but not S3. There a checkpoint goes by way of a local folder."""
    return str(folder).startswith("s3://")


def check_can_hold(folder: Path) -> None:
    """Whether a run's checkpoints can be kept there."""
    if not is_in_bucket(folder):
        check_path(folder)
    elif needs_staging(folder) and jax.process_count() > 1:
        raise ValueError(
            f"output_dir is {folder}, but Orbax cannot save from several processes to S3. Set it to a gs:// URL, or "
            "to a folder that all hosts share, such as a mount of that bucket."
        )


def saved_steps(folder: Path) -> dict[int, Path]:
    """All but those that a run has marked as unfinished, and Orbax has not committed."""
    named = {int(path.name): path for path in folder.glob("[0-9]*") if path.name.isdecimal() and path.is_dir()}
    return {step: x for step, x in named.items() if not marker(folder, step).exists() or (x / COMMIT_FILE).exists()}


def marker(folder: Path, step: int) -> Path:
    """A file that is there while a checkpoint is written or dropped, since a bucket cannot rename folders."""
    return folder / f"{_MARKER_PREFIX}{step}"


def uncommit(folder: Path, step: int) -> None:
    marker(folder, step).touch()
    (folder / str(step) / COMMIT_FILE).unlink(missing_ok=True)


def remove_unfinished(folder: Path, step: int | None = None) -> None:
    """Removes what a run left that was killed while it saved or dropped a checkpoint, or only that of one `step`."""
    for path in folder.glob("*.orbax-checkpoint-tmp*") if step is None else ():  # As earlier releases wrote them.
        remove_tree(path)
    for marked in list(folder.glob(f"{_MARKER_PREFIX}{'[0-9]*' if step is None else step}")):
        path = folder / marked.name.removeprefix(_MARKER_PREFIX)
        if path.exists() and not (path / COMMIT_FILE).exists():
            remove_tree(path)
        marked.unlink()


def drop_all_but_latest(folder: Path, keep: int, spare: Collection[int] = ()) -> None:
    """One that is being read is left for the next time."""
    for step, path in sorted(saved_steps(folder).items())[:-keep]:
        if step not in spare:
            with _locking(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
                if not (is_free or path.is_symlink()):
                    continue
                _give_up(folder, step)
            remove_unfinished(folder, step)


def drop_after(folder: Path, last: int) -> None:
    """Those of a course that the run has gone back from."""
    for step in sorted(saved_steps(folder), reverse=True):
        if step > last:
            _give_up(folder, step)
            remove_unfinished(folder, step)


def _give_up(folder: Path, step: int) -> None:
    """It comes before any file is removed, so that what a kill leaves is not taken for whole."""
    path = folder / str(step)
    if path.is_symlink():  # What it leads to is another run's.
        path.unlink()
    else:
        uncommit(folder, step)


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
        if is_in_bucket(checkpoint):  # It has no locks. A reader notices afterwards that it was too slow.
            yield is_free
            return
        try:
            mode = "r+b" if kind & fcntl.LOCK_EX else "rb"  # As NFS demands.
            fcntl.flock(files.enter_context((checkpoint / METADATA_NAME).open(mode)), kind)
        except BlockingIOError:
            is_free = False
        except OSError:  # The file is gone, or this file system has no locks.
            pass
        yield is_free


def wait_for_all_processes(name: str) -> None:
    """Unlike a collective, it uses no device, so any thread may call it, and the wait may be long."""
    multihost.get_barrier_sync_fn()(key=f"jaxmuon:{name}", timeout_ms=1000 * TIMEOUT_SECONDS)
