"""Makes sure that processes are about to do the same run. Otherwise they would train on in silence, or hang.

JAX has no public name for its coordination service, so processes exchange a few kilobytes in an all-gather. That tiny
program is all that compiles before a refusal.
"""

import contextlib
import importlib.metadata
import json
import math
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Shaped

from jaxmuon.io.hub import remembering_commits
from jaxmuon.models.family import is_from_model_code
from jaxmuon.training.cluster.mesh import is_main_process

_SECONDS_TO_APPEAR = 10  # gcsfuse remembers for 5 s that a name was missing.
_SECONDS_BETWEEN_LOOKS = 0.25
_PADDED_BYTES = 4096  # So that one program serves nearly every exchange.


class SharedError(ValueError):
    """Every process raises it at the same point, so they can all exit in good order."""


def check_same_settings(settings: Mapping[str, Any]) -> None:
    """Only `data.path` may differ, as each host may have a copy. The tokens themselves are compared later."""
    facts = {f"The version of {name}": importlib.metadata.version(name) for name in ("jaxmuon", "jax")}
    for name, value in settings.items():
        facts |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    del facts["data.path"]
    check_same(facts, "Start every process with the same config, overrides and packages.")
    check_same({"The number of devices": jax.local_device_count()}, "Give every process as many.")


def check_same(facts: Mapping[str, Any], advice: str) -> None:
    """Raises in every process if any has other `facts` than process 0. A dict's order counts, as it does for globs."""
    first, *others = from_all_processes({name: json.dumps(value) for name, value in facts.items()})
    for index, other in enumerate(others, 1):
        for name in first | other:
            ours = first.get(name, "unset")
            theirs = other.get(name, "unset")
            if ours != theirs:
                raise SharedError(f"{name} is {ours} in process 0, but {theirs} in process {index}. {advice}")


def largest_of_all(value: float) -> float:
    """Gives every process the largest `value` of any."""
    return max(from_all_processes(value))


@contextlib.contextmanager
def raise_on_all_hosts() -> Iterator[None]:
    """A `ValueError` or `OSError` in any process is raised in all."""
    if jax.process_count() == 1:
        yield
        return
    failure = None
    try:
        yield
    except (ValueError, OSError) as error:
        if is_from_model_code(error):  # Its author needs the traceback.
            raise
        failure = error
    messages = from_all_processes(failure and str(failure))
    for index, message in enumerate(messages):
        if message is not None:
            raise SharedError(message if len(set(messages)) == 1 else f"In process {index}: {message}") from failure


def check_same_folder(folder: Path) -> None:
    """Every process must see a file that the main one has just made there."""
    if jax.process_count() == 1:
        return
    with _marking(folder) as marker, raise_on_all_hosts():
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not _is_listed(marker):
            if time.monotonic() > deadline:
                raise ValueError(
                    f"{folder.absolute()} is not the folder that process 0 writes to. Put output_dir on a file system "
                    "that all hosts share, such as NFS, or in a bucket."
                )
            time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def main_process_first(folder: Path | None = None) -> Iterator[None]:
    """The others enter the block once the main process has left it without an error, and all fail together.

    They take the commits that it looked up on the hub. Given a `folder`, they wait by watching a file there: a lock
    may not reach across hosts, and a collective may time out on a long wait.
    """
    if jax.process_count() == 1:
        yield
        return
    if folder is None:
        from_all_processes(
            None
        )  # A run's first collective makes the connections, and allows little time for all to arrive.
    commits: dict[str, str] = {}
    with raise_on_all_hosts(), _marking(folder) if folder else contextlib.nullcontext() as marker:
        if is_main_process():
            with remembering_commits(commits):
                yield
        while marker and not is_main_process() and _is_listed(marker):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    with remembering_commits(from_all_processes(commits)[0]), raise_on_all_hosts():
        if not is_main_process():
            yield


@contextlib.contextmanager
def _marking(folder: Path) -> Iterator[Path]:
    """Gives all processes the name of a new file, which is there while the main one is in the block."""
    if not is_main_process():
        yield folder / from_all_processes(None)[0]
        return
    for stale in folder.glob(".starting-*"):
        stale.unlink()
    marker = folder / f".starting-{secrets.token_hex(8)}"
    marker.touch()
    try:
        yield folder / from_all_processes(marker.name)[0]
    finally:
        marker.unlink()


def _is_listed(path: Path) -> bool:
    """Network file systems may answer `stat` from a cache, where a listing asks the server."""
    try:
        return any(other.name == path.name for other in path.parent.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return False


def from_all_processes(value: Any) -> list[Any]:
    """Each process's `value`, by way of JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = _all_gather(np.array([len(text)], np.int32)).max()
    padded = text.ljust(_PADDED_BYTES * math.ceil(longest / _PADDED_BYTES))
    return [json.loads(row.tobytes()) for row in _all_gather(np.frombuffer(padded, np.uint8))]


def _all_gather(row: Shaped[np.ndarray, " size"]) -> Shaped[np.ndarray, "processes size"]:
    """Unlike `process_allgather`, it works when processes have unequal numbers of devices."""
    devices = jax.devices()
    by_device = NamedSharding(Mesh(devices, ("all",)), PartitionSpec("all"))
    rows = jax.make_array_from_callback((len(devices), len(row)), by_device, lambda _: row[None])
    gathered = jax.jit(_identity, out_shardings=by_device.update(spec=PartitionSpec()))(rows)
    _, one_of_each = np.unique([device.process_index for device in devices], return_index=True)
    return np.asarray(gathered)[one_of_each]


def _identity(rows: jax.Array) -> jax.Array:
    return rows
