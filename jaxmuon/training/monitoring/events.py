"""TensorBoard's event files. tensorboardX's own writer has a thread that a full disk kills, and the run then hangs."""

import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog  # pyright: ignore[reportAttributeAccessIssue]
from tensorboardX.proto.summary_pb2 import Summary  # pyright: ignore[reportAttributeAccessIssue]
from tensorboardX.record_writer import masked_crc32c


def events_file(folder: Path) -> Path:
    """A new one. TensorBoard reads them in the order of their names."""
    return folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"


def encode_start(step: int) -> bytes:
    """TensorBoard then forgets what earlier files say of this step and later ones."""
    restart = Event(step=step, session_log=SessionLog(status=SessionLog.START))
    return _encode(Event(file_version="brain.Event:2")) + _encode(restart)


def encode_scalars(step: int, scalars: Mapping[str, float]) -> bytes:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
    return _encode(Event(step=step, summary=Summary(value=values)))


def _encode(event: Event) -> bytes:
    """As a TFRecord: the length and then the content, each with its checksum."""
    event.wall_time = time.time()
    content = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, content))
