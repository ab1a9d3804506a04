"""Prepares a large corpus in parts, each from a run of files. All cores work on them, and a kill loses few."""

import functools
import hashlib
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxmuon.data.files.kinds import RECORD_SUFFIX, FileKind
from jaxmuon.data.files.progress import hide_progress, showing_progress
from jaxmuon.data.files.stamps import stamp_of
from jaxmuon.data.text.pair_record import pair_stamps, read_record
from jaxmuon.data.text.pair_writer import check_may_write, join_pairs
from jaxmuon.data.text.prepare import Counts, check_is_text, prepare
from jaxmuon.data.tokenizers.tokenizer import Tokenizer, identify, load_tokenizer
from jaxmuon.io.buckets import upload
from jaxmuon.io.paths import as_path, is_in_bucket, local_cache, real_name
from jaxmuon.io.writing import write_atomic

PART_BYTES = 2**26  # A part has files until it has so many. Less would not repay starting a process.


class _Part(NamedTuple):
    """`files` are by their names, since a worker must open any bucket itself."""

    prefix: Path
    files: dict[str, FileKind]
    size: int

    @property
    def note(self) -> Path:
        """It is written last, and counts the null texts."""
        return self.prefix.with_suffix(".nulls")


def prepare_in_parts(files: Mapping[Path, FileKind], tokenizer: Tokenizer, prefix: Path, text_key: str) -> Counts:
    """Gives the pair that `prepare` would. `prefix` may be in a bucket."""
    check_is_text(files)
    check_may_write(prefix)
    if not is_in_bucket(prefix):
        return _prepare_locally(files, tokenizer, prefix, text_key)
    probe = prefix.with_name(f".{prefix.name}.probe")
    with write_atomic(probe):  # Or hours of work could end in a refusal.
        pass
    probe.unlink()
    local = local_cache(prefix) / "pair"
    counts = _prepare_locally(files, tokenizer, local, text_key)
    _upload_pair(local, prefix)
    shutil.rmtree(local.parent)
    return counts


def _prepare_locally(files: Mapping[Path, FileKind], tokenizer: Tokenizer, prefix: Path, text_key: str) -> Counts:
    folder = prefix.with_name(f".parts-of-{prefix.name}")
    parts = list(_parts(files, folder, repr((text_key, sorted(tokenizer.files.items())))))
    if len(parts) == 1:
        return prepare(files, tokenizer, prefix, text_key)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another process is writing {prefix}.bin. Wait, or choose another prefix.") from None
    with lock:
        _write_parts([part for part in parts if not part.note.exists()], tokenizer.name, text_key)
        with_text = [part.prefix for part in parts if part.prefix.with_suffix(".bin").exists()]
        documents, tokens = join_pairs(prefix, with_text, tokenizer.size, identify(tokenizer))
        nulls = sum(int(part.note.read_bytes()) for part in parts)
        shutil.rmtree(folder)
    return Counts(documents, tokens, nulls)


def _parts(files: Mapping[Path, FileKind], folder: Path, settings: str) -> Iterator[_Part]:
    """Each is named for all that its tokens depend on, so that one whose file has changed is made anew."""
    of_settings = hashlib.sha256(settings.encode())
    digest = of_settings.copy()
    own: dict[str, FileKind] = {}
    size = 0
    for number, (path, kind) in enumerate(files.items(), 1):
        stamp = stamp_of(path)
        digest.update(repr((real_name(path), kind, stamp)).encode())
        own[str(path)] = kind
        size += stamp[0]
        if size >= PART_BYTES or number == len(files):
            yield _Part(folder / digest.hexdigest()[:32], own, size)
            digest = of_settings.copy()
            own = {}
            size = 0


def _write_parts(parts: Sequence[_Part], tokenizer: str, text_key: str) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = max(min(cores, len(parts)), 1)
    bystanders = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (cores // workers,))
    with pool, showing_progress("Tokenising", sum(part.size for part in parts)) as advance_to:
        try:
            done = 0
            for job in as_completed(pool.submit(_write_part, part, tokenizer, text_key) for part in parts):
                done += job.result()
                advance_to(done)
        except BrokenProcessPool:
            raise OSError("A worker was killed, perhaps for lack of memory. The same command goes on.") from None
        finally:
            # The pool would wait for them to finish their parts.
            for worker in set(multiprocessing.active_children()) - bystanders:
                worker.kill()


def _start_worker(threads: int) -> None:
    def exit_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    os.environ["RAYON_NUM_THREADS"] = str(threads)  # The tokenizer's.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    hide_progress()
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _write_part(part: _Part, tokenizer: str, text_key: str) -> int:
    """Returns the bytes that it has read."""
    files: dict[Path, FileKind] = {as_path(name): kind for name, kind in part.files.items()}
    nulls = prepare(files, _load_once(tokenizer), part.prefix, text_key, is_part=True).nulls
    with write_atomic(part.note) as note:
        note.write(str(nulls).encode())
    return part.size


_load_once = functools.cache(load_tokenizer)


def _upload_pair(local: Path, prefix: Path) -> None:
    """In an order that leaves nothing beside tokens which it does not describe."""
    index = prefix.with_name(f"{prefix.name}.idx")
    record: Any = read_record(local.with_suffix(RECORD_SUFFIX))
    index.with_suffix(".bin").unlink(missing_ok=True)
    for suffix in (".idx", RECORD_SUFFIX, ".bin"):
        upload(local.with_suffix(suffix), index.with_suffix(suffix))
    record._replace(stamps=pair_stamps(index)).write(index.with_suffix(RECORD_SUFFIX))
