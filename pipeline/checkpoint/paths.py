"""The paths at which Orbax can keep a checkpoint."""

import re
from pathlib import Path

__all__ = ["check_path", "storage_path"]

# Orbax takes brackets for a glob and `gs:/` for a bucket. TensorStore takes a backslash for a slash, keeps `.__lock`
# for itself, and needs UTF-8. With some of these, a save succeeds and its arrays are lost.
_MISREAD_IN_PATHS = re.compile(r"\[[^/]+?\]|gs:/|\\|\.__lock/|[\ud800-\udfff]")


def storage_path(path: Path) -> Path:
    """The path as Orbax must be given it. It would cancel `link/..`, which the system does not."""
    return path.resolve() if ".." in path.parts else path.absolute()


def check_path(folder: Path) -> None:
    if str(folder).startswith("gs://"):
        return
    found = _MISREAD_IN_PATHS.search(f"{storage_path(folder)}/")
    if found:
        raise ValueError(
            f"Orbax cannot keep checkpoints in {storage_path(folder)}, as it misreads the {found[0]!a} in that path. "
            "Rename the folder, or name it by a link with a plain path."
        )
