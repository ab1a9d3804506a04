"""Chooses each op's kernels: only those that agree with the reference, and on an accelerator the fastest.

All processes must choose together. They get the same measurements, and so make the same choice.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from jaxmuon.models.ops import Kernels
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.kernels.checks import Outcome, Timing, check_call, time_call
from jaxmuon.training.kernels.op_calls import Call, rival_calls, step_calls
from jaxmuon.training.state import KernelChoice
from jaxmuon.training.step.train_step import TrainStep

Method = Literal["untimed", "timed", "by time"]
"""`untimed` takes the first kernel that passes, and compares no more. `timed` takes the same, but compares and times
all that could run. `by time` measures as much, and takes the fastest."""

_CLEARLY_SLOWER = 1.05  # Within this factor of the fastest, the order of preference stands, or noise would decide.


class _Candidate(NamedTuple):
    """One way to run an op: the names of the kernels that it leaves out, and the calls that a step then makes."""

    left_out: frozenset[str]
    calls: list[Call]


def with_chosen_kernels(
    train_step: TrainStep, stored: KernelChoice | None = None, *, may_time: bool = True
) -> tuple[TrainStep, KernelChoice]:
    """Chooses, and logs what it finds. A `stored` choice stands if it was made on this kind of device."""
    device_kind = train_step.mesh.devices.flat[0].device_kind
    kept = {}
    if stored and stored.device_kind == device_kind:
        kept = stored.ops
    method = "by time" if may_time and goes_by_time(train_step) else "untimed"
    chooser = Chooser(train_step, method, _warn_of_problem, kept)
    kernels = chooser.choose()
    for line in chooser.describe():
        log.info(f"Kernels  {line}")
    return train_step.with_kernels(kernels), KernelChoice(device_kind, chooser.chosen())


def goes_by_time(train_step: TrainStep) -> bool:
    """On a CPU the shapes decide, so that a run repeats to the bit and starts at once."""
    return train_step.mesh.devices.flat[0].platform != "cpu"


class Chooser:
    """Decides one op at a time, and measures no call twice.

    Args:
        trainer: Its kernels are those to choose from.
        method: What it measures, and what decides.
        report: Gets the outcome for each kernel and shape, as it comes.
        kept: As `KernelChoice.ops`. These ops are decided already, unless their kernels fail or fit no call.
    """

    def __init__(
        self,
        train_step: TrainStep,
        method: Method,
        report: Callable[[Outcome], None],
        kept: Mapping[str, Sequence[str]] = {},
    ) -> None:
        self._train_step = train_step
        self._method = method
        self._report = report
        self._kept = dict(kept)
        self._left_out: dict[str, frozenset[str]] = {}  # For each op that is decided.
        self._reasons: dict[str, str] = {}  # For each op that has had a kernel to choose.
        self._failed: set[tuple[str, str]] = set()
        self._checked: set[Call] = set()
        self._timings: dict[Call, Timing] = {}

    def choose(self) -> Kernels:
        """Each decision or failure may change the step's calls, so it ends only once all of those have passed."""
        while True:
            kernels = self._kernels()
            calls = [call for call in step_calls(self._train_step, kernels) if call.kernel]
            undecided = [call.op for call in calls if call.op not in self._left_out]
            if undecided:
                self._left_out[undecided[0]] = self._decide(undecided[0])
                continue
            for call in calls:
                self._check(call)
            failed_ops = {call.op for call in calls if self._has_failed(call)}
            if not failed_ops:
                return kernels
            for op in failed_ops:
                del self._left_out[op]
                self._kept.pop(op, None)
                self._reasons[op] = ""

    def chosen(self) -> dict[str, list[str]]:
        """As `KernelChoice.ops`."""
        calls = step_calls(self._train_step, self._kernels())
        return {op: _kernels_in([call for call in calls if call.op == op]) for op in self._reasons}

    def describe(self) -> list[str]:
        """A line for each op that had a kernel to choose."""
        return [f"{op}: {_describe(names)}{self._reasons[op]}" for op, names in self.chosen().items()]

    def _kernels(self) -> Kernels:
        left_out = {(op, name) for op, names in self._left_out.items() for name in names}
        return self._train_step.kernels.leaving_out(left_out | self._failed)

    def _decide(self, op: str) -> frozenset[str]:
        """The names of the kernels that the op does without."""
        kernels = self._kernels()
        preferred = self._candidate(op, kernels, frozenset())
        self._reasons[op] = ""
        kept = self._as_kept(op, kernels, preferred)
        if kept:
            self._reasons[op] = ", as in the checkpoint"
            return kept.left_out
        if self._method == "untimed":
            return preferred.left_out
        candidates = self._candidates(op, kernels, preferred)
        *_, references = candidates
        for candidate in candidates:
            for call, reference in zip(candidate.calls, references.calls, strict=True):
                self._check(call, reference)
        sound = [candidate for candidate in candidates if not any(map(self._has_failed, candidate.calls))]
        if len(sound) == 1 or self._method == "timed":
            return sound[0].left_out
        return self._fastest(op, sound).left_out

    def _as_kept(self, op: str, kernels: Kernels, preferred: _Candidate) -> _Candidate | None:
        if op not in self._kept:
            return None
        names = set(self._kept[op])
        if names == set(_kernels_in(preferred.calls)):  # The usual case, which needs no further trace.
            return preferred
        candidate = self._candidate(op, kernels, frozenset(_preference(preferred.calls)) - names)
        if names and not _kernels_in(candidate.calls):
            return None
        return candidate

    def _candidate(self, op: str, kernels: Kernels, left_out: frozenset[str]) -> _Candidate:
        fewer = kernels.leaving_out((op, name) for name in left_out)
        return _Candidate(left_out, rival_calls(self._train_step, op, kernels, fewer))

    def _candidates(self, op: str, kernels: Kernels, preferred: _Candidate) -> list[_Candidate]:
        """All that leaving out kernels leads to, in order of preference. The last is the reference alone."""
        found = {}
        waiting = [preferred]
        while waiting:
            candidate = waiting.pop()
            found[candidate.left_out] = candidate
            for name in _kernels_in(candidate.calls):
                if candidate.left_out | {name} not in found:
                    waiting.append(self._candidate(op, kernels, candidate.left_out | {name}))
        order = _preference([call for candidate in found.values() for call in candidate.calls])
        return sorted(found.values(), key=lambda x: [name not in _kernels_in(x.calls) for name in order])

    def _fastest(self, op: str, candidates: list[_Candidate]) -> _Candidate:
        seconds = [sum(call.repeats * self._time(call).seconds for call in x.calls) for x in candidates]
        place = next(place for place, own in enumerate(seconds) if own <= _CLEARLY_SLOWER * min(seconds))
        others = [
            f"{1e3 * own:.3g} ms for {_describe(_kernels_in(other.calls))}"
            for other, own in zip(candidates, seconds, strict=True)
            if other is not candidates[place]
        ]
        self._reasons[op] = f", at {1e3 * seconds[place]:.3g} ms against {' and '.join(others)}"
        return candidates[place]

    def _check(self, call: Call, reference: Call | None = None) -> None:
        """Given the `reference` that would do its work, it also times both."""
        if call.kernel is None or call in self._checked:
            return
        self._checked.add(call)
        outcome = check_call(self._train_step, self._kernels(), call)
        if reference and not outcome.problem:
            own = self._time(call)
            outcome = outcome._replace(problem=own.problem, seconds=(own.seconds, self._time(reference).seconds))
        if outcome.problem:
            self._failed.add((call.op, call.kernel))
        self._report(outcome)

    def _time(self, call: Call) -> Timing:
        if call not in self._timings:
            self._timings[call] = time_call(self._train_step, self._kernels(), call)
        return self._timings[call]

    def _has_failed(self, call: Call) -> bool:
        """A kernel that fails at one shape is trusted at none."""
        return (call.op, call.kernel) in self._failed


def _kernels_in(calls: list[Call]) -> list[str]:
    return list(dict.fromkeys(call.kernel for call in calls if call.kernel))


def _preference(calls: list[Call]) -> list[str]:
    return list(dict.fromkeys(name for call in calls for name in call.preference))


def _describe(names: list[str]) -> str:
    return " with ".join(names) or "the reference"


def _warn_of_problem(outcome: Outcome) -> None:
    if outcome.problem:
        log.warning(f"Kernels  {outcome.name} {outcome.problem}, so {outcome.op} does without it")
