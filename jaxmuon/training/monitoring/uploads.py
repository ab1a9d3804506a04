"""A bucket's files cannot be appended to, so a run there writes its metrics locally, and uploads them now and then."""

import contextlib
import time
from collections.abc import Mapping

from jaxmuon.io.buckets import download, files_in, upload
from jaxmuon.training.run_folder import LAYERS_NAME, METRICS_NAME, RunFolder

_SECONDS_BETWEEN = 60
_MOST_SHARE_OF_TIME = 0.01


class UploadTracker:
    """Making one fetches the files that the run goes on with, so it must come before the trackers that open them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next_at = time.monotonic() + _SECONDS_BETWEEN
        for name in (METRICS_NAME, LAYERS_NAME):
            (folder.local / name).unlink(missing_ok=True)
            if (folder.path / name).exists():
                download(folder.path / name, folder.local / name)
        self._uploaded = self._stamps()

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        if time.monotonic() >= self._next_at:
            with contextlib.suppress(OSError):  # Only before a checkpoint must it succeed.
                self.flush()

    def flush(self) -> None:
        began = time.monotonic()
        self._next_at = began + _SECONDS_BETWEEN
        self._folder.check_is_held()
        stamps = self._stamps()
        for name, _ in sorted(stamps.items() - self._uploaded.items()):
            upload(self._folder.local / name, self._folder.path / name)
        self._uploaded = stamps
        self._next_at = max(self._next_at, began + (time.monotonic() - began) / _MOST_SHARE_OF_TIME)

    def close(self) -> None:
        self.flush()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        local = self._folder.local
        paths = [*local.glob("*.jsonl"), *files_in(self._folder.tensorboard).values()]
        return {x.relative_to(local).as_posix(): (x.stat().st_size, x.stat().st_mtime_ns) for x in paths}
