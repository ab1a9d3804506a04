"""Where compiled programs are kept: in one folder for all of a user's runs, so that a sweep compiles once.

An entry is machine code that the next run executes, so it is never read from a folder that others could write to. A
run's own folder may have come from anywhere, and so holds none.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxmuon.training.cluster.cache_repair import settle_undated_entries
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.cluster.sync import check_same, raise_on_all_hosts

MAX_BYTES = 4 * 2**30


def caching_programs() -> contextlib.AbstractContextManager[None]:
    """All processes must call it together. A cache that the user has given JAX, or turned off, is left so."""
    # On the CPU only process 0 ever finds its programs in a cache, and on jax 0.12 one that it loads can deadlock
    # with the one that the others compile.
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        return _configured(jax_enable_compilation_cache=False)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return contextlib.nullcontext()
    try:
        with raise_on_all_hosts():
            folder = _private_folder()
        _check_same_entries(folder)
    except (ValueError, OSError) as error:
        log.warning(f"Note     Compiled steps are not kept, unless JAX_COMPILATION_CACHE_DIR names a folder. {error}")
        return contextlib.nullcontext()
    return _caching_in(folder)


def _private_folder() -> Path:
    """Makes it, or raises if another user could put a file there, or another folder in its place."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not caches.is_absolute():
        raise ValueError(f"The folder for caches is {caches}, which is not a full path.")
    folder = caches / "jaxmuon" / "xla"
    for path in (caches, folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
    folder = folder.resolve()
    for path in (folder, *folder.parents):
        status = path.stat()
        # In a sticky folder such as /tmp, others may add names but not replace ours.
        is_sticky_parent = path != folder and status.st_mode & stat.S_ISVTX
        is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky_parent
        if is_open or status.st_uid not in (os.geteuid(), 0):
            raise ValueError(f"They are machine code, and others can write to {path}.")
    return folder


def _check_same_entries(folder: Path) -> None:
    """Only process 0 writes. If it alone found a program, the others would wait for its share of the autotuning."""
    names = sorted(path.name for path in folder.glob("*-cache"))
    digest = hashlib.sha256("/".join(names).encode()).hexdigest()[:8]
    check_same({f"The digest of {folder}": digest}, "Every host must see the same folder.")


def _caching_in(folder: Path) -> contextlib.AbstractContextManager[None]:
    """With a limit on its size, JAX also locks the folder, so that runs may share it."""
    own_limit = jax.config.values["jax_compilation_cache_max_size"]
    limit = MAX_BYTES if own_limit == -1 else own_limit
    settle_undated_entries(folder)
    return _configured(jax_compilation_cache_dir=str(folder), jax_compilation_cache_max_size=limit)


@contextlib.contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    """Whatever else the process compiles later is cached as it was before."""

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX settles on a cache, or on none, when it first compiles.

    before = {name: jax.config.values[name] for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)
