"""The names that users give for files and folders."""

import os
import re
from pathlib import Path


def require_local(subject: str, path: str) -> None:
    """As a path, `gs://bucket/run` means a local folder called `gs:`, which is lost with the machine."""
    url = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", path)
    if not url:
        return
    advice = "Mount the bucket on every host, as with gcsfuse, and give a path inside the mount."
    if url[1].lower() in ("file", "http", "https", "hf"):
        advice = "Give a path on this machine, or inside a mounted bucket."
    local = f" What was written to that name before is in ./{Path(path)}." if os.path.exists(path) else ""
    raise ValueError(f"{subject} is the URL {path}, but must be a path. {advice}{local}")
