"""Writes the stacks as they are held, with Orbax."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from jaxmuon.io.buckets import scratch_folder, upload_folder
from jaxmuon.io.paths import is_in_bucket, remove_tree
from jaxmuon.models.hf import Base
from jaxmuon.training.checkpoint import storage
from jaxmuon.training.checkpoint.checksums import checksums
from jaxmuon.training.checkpoint.failures import one_line, wait_for_orbax_threads, without_orbax_logs
from jaxmuon.training.checkpoint.health import GoodStep
from jaxmuon.training.checkpoint.manifest import FORMAT_VERSION, Lineage, Manifest
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.mesh import is_main_process
from jaxmuon.training.state import KernelChoice, StateSpec, TrainState, to_parts, update_count
from pipeline.checkpoint.paths import storage_path
from pipeline.checkpoint.stored_stack import chunks_by_weight


class CheckpointWriter:
    """Writes checkpoints in the background, and drops all but the latest `keep` once a new one is whole.

    Each gets the run's `settings`, as JSON.
    """

    def __init__(
        self,
        folder: Path,
        spec: StateSpec,
        settings: dict[str, Any],
        keep: int,
        lineage: Lineage | None = None,
        milestones: Sequence[int] = (),
        kernels: KernelChoice | None = None,
        rollbacks: Sequence[int] = (),
        base: Base | None = None,
    ) -> None:
        self._base = base._asdict() if base else None
        self._rollbacks = list(rollbacks)
        self._folder = folder
        self._spec = spec
        self._settings = settings
        self._keep = keep
        self._milestones = set(milestones)
        self._lineage = lineage._asdict() if lineage and lineage.checkpoint else None
        self._kernels = kernels._asdict() if kernels else None
        self._pending: Future[None] | None = None
        self._background = ThreadPoolExecutor(1)
        if is_main_process():
            if not is_in_bucket(folder):
                folder.mkdir(parents=True, exist_ok=True)
            storage.remove_unfinished(folder)
        storage.wait_for_all_processes("cleared")
        self._closing = contextlib.ExitStack()
        self._written = folder
        if storage.needs_staging(folder):
            self._written = Path(self._closing.enter_context(scratch_folder(folder)))
        self._checkpointer = ocp.training.Checkpointer(
            str(storage_path(self._written)),
            context=_context(spec),
            # We drop old checkpoints ourselves. Orbax allows five minutes for it, and deletes in any order.
            preservation_policy=ocp.training.preservation_policies.PreserveAll(),  # pyright: ignore[reportArgumentType]
            lightweight_initialize=True,
        )
        self._closing.enter_context(without_orbax_logs())

    def save(
        self,
        step: int,
        state: TrainState,
        data: list[dict[str, Any]],
        *,
        ruined: bool = False,
        loss: float | None = None,
        last_good: GoodStep | None = None,
        is_milestone: bool = False,
    ) -> None:
        """A `ruined` state pushes out no checkpoint, and no state pushes out the `last_good` one or a milestone."""
        self.wait()
        if is_milestone:
            self._milestones.add(step)
        parts = to_parts(state)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            config=self._settings,
            data=data,
            places={path: place._asdict() for path, place in self._spec.places.items()},
            updates=int(update_count(state.optimizer)),
            moments_since=self._spec.moments_since,
            checksums=checksums(parts),
            ruined=ruined,
            loss=None if ruined else loss,
            last_good=last_good._asdict() if last_good else None,
            origin=self._lineage,
            milestones=sorted(self._milestones),
            kernels=self._kernels,
            rollbacks=self._rollbacks,
            base=self._base,
        )
        with self._saving(step):
            if is_main_process():
                storage.marker(self._folder, step).touch()
            # Without `force`, Orbax may decide to skip a save.
            response = self._checkpointer.save_async(step, parts, force=True, custom_metadata=manifest.to_json())
        self._pending = self._background.submit(self._finish, step, response, manifest)

    def check(self) -> None:
        """Raises if a save has failed, without waiting for one."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._pending:
            pending = self._pending
            self._pending = None
            pending.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._background.shutdown(wait=False)
            with self._closing, contextlib.suppress(Exception):  # Orbax raises the error of a failed save once more.
                self._checkpointer.close()
            if is_main_process():
                with contextlib.suppress(OSError):  # A failed save's files may be what fills the disk.
                    storage.remove_unfinished(self._folder)

    def _finish(self, step: int, response: Any, manifest: Manifest) -> None:
        with self._saving(step):
            response.result()
            try:
                if is_main_process():
                    self._take_up(step, manifest)
            finally:
                storage.wait_for_all_processes(f"saved {step}")  # Or the others could exit while this one deletes.

    def _take_up(self, step: int, manifest: Manifest) -> None:
        try:
            CheckpointReader(self._written / str(step))
        except OSError:  # Orbax can finish a save that has lost its arrays.
            storage.uncommit(self._folder, step)
            raise OSError("What was written does not open.") from None
        if self._written != self._folder:
            upload_folder(self._written / str(step), self._folder / str(step), last=storage.COMMIT_FILE)
            remove_tree(self._written / str(step))
        storage.marker(self._folder, step).unlink()
        if not manifest.ruined:
            good = manifest.good_step
            spare = [*manifest.milestones, good.step] if good else manifest.milestones
            storage.drop_all_but_latest(self._folder, self._keep, spare)

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            wait_for_orbax_threads()
            raise OSError(
                f"Saving step {step} in {self._folder} failed. Earlier checkpoints are whole, and the same command "
                f"resumes from the latest. {one_line(error)}"
            ) from None


def _context(spec: StateSpec) -> ocp.Context:
    context: Any = ocp.Context()
    context.asynchronous.timeout_secs = storage.TIMEOUT_SECONDS
    context.array.saving.scoped_storage_options_creator = chunks_by_weight(spec.places)
    # Written in place, since a bucket cannot rename a folder, even if it is mounted.
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    # Only the process that makes the folder looks for it first, since a mount remembers that a name is missing.
    context.file.skip_sync_file_validations = True
    return context
