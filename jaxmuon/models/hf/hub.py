"""A model's name to a folder: the user's own, or a snapshot of one commit in the hub's cache."""

import errno
import os
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import tqdm

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Snapshot(NamedTuple):
    """Where a model's files are. A local folder has no `commit`."""

    folder: Path
    commit: str | None


class _BytesBar(tqdm):
    """Shows only once there are bytes to download. The hub's own bars also count the files that are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"leave": False})  # Or it would leave an empty line.

    def display(self, *arguments: Any, **options: Any) -> Any:
        return self.unit == "B" and bool(self.total) and super().display(*arguments, **options)


def fetch(name: str, revision: str | None, patterns: list[str]) -> Snapshot:
    """Downloads the files that match `patterns`, unless `name` is a folder."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}, but {name} is a folder, which has none. Set it to null.")
        return Snapshot(path, None)
    if os.path.islink(path):
        raise ValueError(f"{name} is a link that leads to no folder. Name the model's folder itself.")
    folder = _download(name, revision, patterns)
    return Snapshot(folder, folder.name)  # The cache names each snapshot after its commit.


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_BytesBar)
        )
    except GatedRepoError:
        raise ValueError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and log in with `hf auth login`."
        ) from None
    except RepositoryNotFoundError:  # The hub gives a stranger the same answer for a private model as for none.
        raise ValueError(
            f"{name} is not a folder, and the hub shows no such model. If it is private, log in with `hf auth login`."
        ) from None
    except RevisionNotFoundError:
        raise ValueError(f"{name} has no revision {revision!r} on the hub. Name a branch, a tag or a commit.") from None
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            raise OSError(error.errno, error.strerror, huggingface_hub.constants.HF_HUB_CACHE) from None
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is not a folder, and the hub did not give it: {reason}") from None
