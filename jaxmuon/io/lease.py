"""Keeps a second writer out of a folder in a bucket, which has no locks.

Each writer makes a file of its own, and only then looks for others'. So of two, at least one sees the other. A live
writer rewrites its file every few seconds, and a file that stands still is a dead one's. No clocks are compared.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jaxmuon.io.writing import write_atomic

BEAT_SECONDS = 3.0
PATIENCE_SECONDS = 30.0


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / f".lease-{secrets.token_hex(8)}"
        self._ended = threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises `BlockingIOError` if another process holds one."""
        self._write(0)
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            self._outwait_others()
            yield
        finally:
            self._ended.set()
            heart.join(PATIENCE_SECONDS)
            with contextlib.suppress(Exception):  # It would only make the next writer wait.
                self._file.unlink(missing_ok=True)

    def check(self) -> None:
        """A process that has stood still, or lost its network, may have been taken for dead."""
        if not self._file.exists():
            raise OSError(f"Another process has taken {self._folder} over, so this one stops.")

    def _outwait_others(self) -> None:
        first_seen = self._others()
        deadline = time.monotonic() + PATIENCE_SECONDS
        others = first_seen
        while others and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            others = {path: beat for path, beat in self._others().items() if path in first_seen}
            if others.items() - first_seen.items():
                raise BlockingIOError
        for path in others:
            path.unlink(missing_ok=True)

    def _others(self) -> dict[Path, bytes]:
        beats = {}
        for path in self._folder.glob(".lease-*"):
            with contextlib.suppress(FileNotFoundError):
                if path.name != self._file.name:
                    beats[path] = path.read_bytes()
        return beats

    def _beat(self) -> None:
        for number in itertools.count(1):
            if self._ended.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(Exception):  # The network may come back.
                self.check()
                self._write(number)

    def _write(self, beat: int) -> None:
        with write_atomic(self._file) as file:
            file.write(str(beat).encode())
