"""What routing says of the leaves that it cannot read."""

import collections
import dataclasses
import fnmatch
import glob
import re
from collections.abc import Collection, Mapping

from jaxmuon.optim.base.rules import Muon, Rule
from jaxmuon.optim.routing.weight import Shape

Reading = tuple[Rule, str]
"""A rule, and what the leaf is if that rule suits it."""

STACK: Reading = Muon(), "a stack of matrices"
OUT_IN = "[out, in]"
_MOST_NAMED = 12


@dataclasses.dataclass(frozen=True)
class Unclear:
    """A leaf that can be read in several ways, the likeliest first."""

    readings: tuple[Reading, ...]


def one_of(*readings: Reading) -> Unclear:
    return Unclear(readings)


def describe_unclear(unclear: Mapping[str, Unclear], shapes: Mapping[str, Shape]) -> str:
    """Names the unclear leaves, and writes out a `by_path` that covers them all."""
    lines = []
    for pattern, paths in _globs(unclear, shapes).items():
        (rule, meaning), *others = unclear[paths[0]].readings
        otherwise = "".join(f"; {other} if it is {what}" for other, what in others)
        lines.append(f"    {pattern!r}: {rule},  # if {shapes[paths[0]]} is {meaning}{otherwise}\n")
    names = ", ".join(list(unclear)[:_MOST_NAMED])
    if len(unclear) > _MOST_NAMED:
        names += f" and {len(unclear) - _MOST_NAMED} more"
    advice = "Give each its rule, which may also be AdamW()"
    if any(meaning == OUT_IN for leaf in unclear.values() for _, meaning in leaf.readings):
        advice = (
            'If all matrices are [out, in], as in PyTorch and Equinox, write rules=auto_rules(layout="out_in"), and if '
            'all are [in, out], layout="in_out". Otherwise give each its rule'
        )
    return f"Cannot tell how to read {names}. {advice}:\nrules=by_path({{\n{''.join(lines)}}})"


def _globs(unclear: Mapping[str, Unclear], all_paths: Collection[str]) -> dict[str, list[str]]:
    """Numbered layers share a glob, unless it would match a leaf that reads otherwise."""
    alike = collections.defaultdict(list)
    for path, readings in unclear.items():
        alike[re.sub(r"\d+", "*", glob.escape(path)), readings].append(path)
    globs = {}
    for (pattern, _), paths in alike.items():
        if len(paths) > 1 and sum(fnmatch.fnmatchcase(path, pattern) for path in all_paths) == len(paths):
            globs[pattern] = paths
        else:
            globs |= {glob.escape(path): [path] for path in paths}
    return globs
