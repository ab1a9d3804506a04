"""Turns SIGTERM, Ctrl-C, a hang-up and an error in the user's callback into a request to stop between two steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@contextlib.contextmanager
def deferred_signals(has_failed: Callable[[], bool]) -> Iterator[Callable[[], int]]:
    """Yields a function for all processes to call together. It gives the signal that any of them has had, or 0.

    That something `has_failed` counts as SIGABRT.

    Processes agree through their devices, where that waits behind the step that is running. So as not to wait for it,
    a call starts one agreement and returns the result of the one before.
    """
    received = [0]
    agreement = np.int32(0)
    every_device = NamedSharding(Mesh(jax.devices(), ("all",)), PartitionSpec("all"))
    largest = jax.jit(jnp.max, out_shardings=every_device.update(spec=PartitionSpec()))

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A further Ctrl-C ends the process at once.

    def agreed() -> int:
        nonlocal agreement
        number = signal.SIGABRT if has_failed() else received[-1]
        if jax.process_count() == 1:
            return number
        own = np.full(jax.local_device_count(), number, np.int32)
        earlier = agreement
        agreement = largest(jax.make_array_from_process_local_data(every_device, own))
        return int(earlier)

    before = {number: signal.signal(number, note) for number in _signals_to_defer()}
    try:
        yield agreed
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _signals_to_defer() -> list[int]:
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to that one alone.
        return []
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # `nohup` ignores it.
    return [signal.SIGINT, signal.SIGTERM, *hang_up]
