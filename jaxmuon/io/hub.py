"""A model's name to a folder: the user's own, or a snapshot of one commit in the cache of the Hugging Face hub.

huggingface_hub retries a 429 a few times when it lists or downloads files, but not when it looks up a branch. And if
a lookup or a listing fails, `snapshot_download` returns whatever is cached, without a word.
"""

import contextlib
import contextvars
import errno
import logging
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers, tqdm

from jaxmuon.io.buckets import local_copy
from jaxmuon.io.paths import as_path, is_in_bucket

PATIENCE_SECONDS = 600  # Two of the hub's windows of five minutes.
_FIRST_WAIT_SECONDS = 2
_LONGEST_WAIT_SECONDS = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_log = logging.getLogger(__name__)
_commits: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("commits")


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


def fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Snapshot:
    """Downloads the files that match `patterns`, unless `name` is a local folder."""
    path = as_path(name)
    if is_in_bucket(path):
        if not path.is_dir():
            raise ValueError(f"{name} is not a folder of that bucket.")
        path = local_copy(path, patterns)
    if os.path.isdir(path):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}, but {name} is a folder, which has none. Set it to null.")
        return Snapshot(path, None)
    if os.path.islink(path):
        raise ValueError(f"{name} is a link that leads to no folder. Name the model's folder itself.")
    folder = download(name, revision, patterns)
    return Snapshot(folder, folder.name)


def download(name: str, revision: str | None, patterns: Sequence[str], *, is_not: str = "a folder") -> Path:
    """The cache's folder with the files that match `patterns`. If a commit has them there, the hub is not asked.

    `is_not` says, for a message, what else the name could have been.

    Raises:
        ValueError: If the hub does not give them, with the cause.
        OSError: If the disk is full.
    """
    commits = _commits.get({})
    key = f"{name}@{revision or ''}"
    try:
        folder = _patiently(name, commits.get(key, revision), list(patterns))
    except (OSError, ValueError, errors.RevisionResolutionError) as error:
        raise _explained(error, name, revision, is_not) from None
    commits[key] = folder.name  # The cache names each snapshot after its commit.
    return folder


@contextlib.contextmanager
def remembering_commits(commits: dict[str, str]) -> Iterator[None]:
    """In the block, a branch or a tag is looked up only if `commits` lacks it, and is then added to them."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def _patiently(name: str, revision: str | None, patterns: list[str]) -> Path:
    deadline = time.monotonic() + PATIENCE_SECONDS
    backoff = _FIRST_WAIT_SECONDS
    while True:
        try:
            return _snapshot(name, revision, patterns)
        except OSError as error:
            refusal = _rate_limit_behind(error)
            if refusal is None:
                raise
            # Processes that were refused together should not all come back together.
            seconds = max(_seconds_asked(refusal.response.headers), backoff) + random.random()
            if time.monotonic() + seconds > deadline:
                raise
        _log.warning(f"The hub is limiting requests (HTTP 429). Asking for {name} again in {seconds:.0f} s.")
        time.sleep(seconds)
        backoff = min(2 * backoff, _LONGEST_WAIT_SECONDS)


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    could_fall_back = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").exists()
    if could_fall_back:  # This raises for a 429, and warns if the hub is out of reach and the cache answers.
        revision = huggingface_hub.resolve_revision(name, revision=revision).resolved
    folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_BytesBar)
    if could_fall_back and not _has_listing(name, revision):
        _complete(name, Path(folder), patterns)
    return Path(folder)


def _has_listing(name: str, commit: str | None) -> bool:
    """Against a cached list of the commit's files, `snapshot_download` has checked that none is missing."""
    try:
        huggingface_hub.get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _complete(name: str, folder: Path, patterns: list[str]) -> None:
    """For a snapshot that was returned unchecked. A dry run lists its files, and never falls back on the cache."""
    try:
        files = huggingface_hub.snapshot_download(
            name, revision=folder.name, allow_patterns=patterns, tqdm_class=_BytesBar, dry_run=True
        )
    except errors.DryRunError as error:
        if _rate_limit_behind(error):
            raise
        _log.warning(f"The hub did not list the files of {name}, so the cached copy in {folder} may lack some.")
        return
    for file in files:
        if not (folder / file.filename).exists():
            huggingface_hub.hf_hub_download(name, file.filename, revision=folder.name, tqdm_class=_BytesBar)


def _rate_limit_behind(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """huggingface_hub often raises that nothing is cached, with the hub's answer only as the cause."""
    while error is not None:
        if isinstance(error, errors.HfHubHTTPError) and getattr(error.response, "status_code", None) == 429:
            return error
        error = error.__cause__
    return None


def _seconds_asked(headers: Mapping[str, str]) -> int:
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


def _explained(error: Exception, name: str, revision: str | None, is_not: str) -> Exception:
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return OSError(error.errno, error.strerror, huggingface_hub.constants.HF_HUB_CACHE)
    if _rate_limit_behind(error):
        return ValueError(
            f"The hub is limiting requests (HTTP 429), and would not give {name} within {PATIENCE_SECONDS // 60} "
            "minutes. Try later, log in with `hf auth login` for a higher limit, or set HF_HUB_OFFLINE=1 to use what "
            "is cached."
        )
    if isinstance(error, errors.GatedRepoError):
        return ValueError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and log in with `hf auth login`."
        )
    if isinstance(error, errors.RepositoryNotFoundError):  # A stranger gets that answer for a private model too.
        return ValueError(
            f"{name} is not {is_not}, and the hub shows no such model. If it is private, log in with `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ValueError(f"{name} has no revision {revision!r} on the hub. Name a branch, a tag or a commit.")
    reason, _, _ = str(error).strip().partition("\n")
    return ValueError(f"{name} is not {is_not}, and the hub did not give it: {reason}")
