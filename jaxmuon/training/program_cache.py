"""Where a run keeps its compiled programs."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

_BROKEN_ENTRY = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(\w+)'")


def caching_programs(folder: Path) -> contextlib.AbstractContextManager[None]:
    # On the CPU only process 0 ever finds its programs in a cache, and on jax 0.12 one that it loads can deadlock
    # with the one that the others compile.
    is_cpu_cluster = jax.process_count() > 1 and jax.default_backend() == "cpu"
    return _caching_nothing() if is_cpu_cluster else _caching_in(folder)


@contextlib.contextmanager
def _caching_nothing() -> Iterator[None]:
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """Unless the user has a cache of their own. Whatever else the process compiles later stays out of this one."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    compilation_cache.set_cache_dir(str(folder.absolute()))
    compilation_cache.reset_cache()  # JAX may have compiled already, and so have settled on having none.
    try:
        with _dropping_broken_entries(folder):
            yield
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _dropping_broken_entries(folder: Path) -> Iterator[None]:
    """A full disk or a kill leaves half of one. JAX would warn of it at every start, and never replace it."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        if broken := _BROKEN_ENTRY.match(str(message)):
            for path in folder.glob(f"{broken[1]}-*"):
                path.unlink(missing_ok=True)
        else:
            show(message, *details, **options)

    warnings.showwarning = drop_or_show
    try:
        yield
    finally:
        warnings.showwarning = show
