"""Compiles training steps for H100s that need not exist, counts their work, and models their time by `roofline.py`.

It needs the `cuda` extra and no GPU. Llama configs on one device are set beside a plain JAX loop. The figure of a
recipe is the worse of those that the two generations of jax give, so name the other one's Python with `--also`.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
import plain_llama
from measuring import print_header, print_row
from roofline import PARTS, milliseconds_by_part, network_gigabytes, print_profile, totals
from ticks import step_launches

from jaxmuon.commands.plan import planned_step
from jaxmuon.training.cluster.hardware import TARGETS
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.planning.memory import compiled_bytes
from jaxmuon.training.step.compiler import ABSENT_GPU_OPTIONS
from jaxmuon.training.step.train_step import TrainStep

RECIPES = "llama-1b", "glm5-slice", "glm5-744b"


class Figures(NamedTuple):
    """Of one compiled step, on one device, along the slowest stage of each tick.

    Attributes:
        parts: An average stage's milliseconds, by `PARTS`, and then its wait for the slowest.
        sent: The gigabytes that go to other hosts in the experts' exchange, and in other collectives.
        newton_schulz: Its share of `totals`.
    """

    name: str
    jax: str
    gibibytes: float
    totals: tuple[float, ...]
    speed: float
    mfu: float
    parts: list[float]
    sent: list[float]
    newton_schulz: tuple[float, ...]


def count(name: str, train_step: TrainStep, step: jax.stages.Compiled, profile_rows: int = 0) -> Figures:
    slowest, average = step_launches(step.as_text() or "", train_step.pipe)
    if profile_rows:
        print_profile(slowest, profile_rows)
    whole = totals(slowest)
    speed = train_step.spec.batch.tokens / train_step.mesh.size / (whole.milliseconds / 1e3)
    return Figures(
        name=name,
        jax=jax.__version__,
        gibibytes=compiled_bytes(step)["total"] / 2**30,
        totals=whole,
        speed=speed,
        mfu=speed * train_step.model.flops_per_token / TARGETS["h100"].peak_flops,
        parts=[*milliseconds_by_part(average).values(), whole.milliseconds - totals(average).milliseconds],
        sent=[network_gigabytes(slowest, part) for part in ("Experts' exchange", "Other collectives")],
        newton_schulz=totals(x for x in slowest if "orthogonalize_leaves" in x.op.scope),
    )


def print_tables(rows: list[Figures]) -> None:
    columns = "jax", "GiB", "GB moved", "Launches", "TFLOP", "Modelled ms", "Tokens/s", "MFU"
    print_header("A step on each H100, the slower jax first", "", *columns)
    for row in rows:
        print_row(row.name, row.jax, f"{row.gibibytes:.1f}", *_rounded(*row.totals, row.speed), f"{row.mfu:.0%}")
        *counts, milliseconds = row.newton_schulz
        if milliseconds:
            print_row("of which Newton-Schulz", "", "", *_rounded(*counts), f"{milliseconds:,.1f}", "", "")
    columns = "jax", *PARTS, "Waits for the slowest stage", "GB to other hosts: exchange", "other"
    print_header("Where it goes, in modelled ms", "", *columns)
    for row in rows:
        print_row(row.name, row.jax, *_rounded(*row.parts, *row.sent))


def _rounded(*numbers: float) -> list[str]:
    return [f"{number:,.0f}" for number in numbers]


def compile_plain(config: Config, train_step: TrainStep) -> jax.stages.Compiled:
    sharding = jax.NamedSharding(train_step.mesh, jax.P())
    state = jax.eval_shape(lambda: plain_llama.init(config))
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), state)
    return plain_llama.make_step(config, "cudnn").lower(state, train_step.abstract_batch).compile(ABSENT_GPU_OPTIONS)


def model_recipe(name: str, overrides: list[str], profile_rows: int) -> Iterator[Figures]:
    config = load_config(name, overrides)
    train_step = planned_step(step_spec(config), Layout.smallest(config.layout), "h100", compile=True)
    yield count(name, train_step, train_step.compile_step(ABSENT_GPU_OPTIONS).program, profile_rows)
    if config.model.model_type == "llama" and train_step.mesh.size == 1:
        yield count("the same in plain JAX", train_step, compile_plain(config, train_step))
        # The iteration also splits the update of the momentum from that of the weights, which its scope leaves out.
        with mock.patch("jaxmuon.optim.update.orthogonalize.iterate", lambda matrices, *_: matrices):
            jax.clear_caches()
            yield count(
                f"{name} without Newton-Schulz", train_step, train_step.compile_step(ABSENT_GPU_OPTIONS).program
            )
        jax.clear_caches()


def model_elsewhere(python: str, name: str, overrides: list[str]) -> list[Figures]:
    output = subprocess.check_output([python, __file__, name, *overrides, "--json"])
    return [Figures(**row) for row in json.loads(output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", metavar="CONFIG", nargs="?", help=f"by default {', '.join(RECIPES)}")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--also", metavar="PYTHON", help="count with this interpreter's jax too")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--profile", metavar="N", type=int, default=0, help="list the N most expensive launches")
    output.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    rows = []
    for recipe in [arguments.config] if arguments.config else RECIPES:
        by_version = [list(model_recipe(recipe, arguments.overrides, arguments.profile))]
        if arguments.also:
            by_version.append(model_elsewhere(arguments.also, recipe, arguments.overrides))
        for versions in zip(*by_version, strict=True):
            rows += sorted(versions, key=lambda row: row.speed)
    if arguments.json:
        print(json.dumps([row._asdict() for row in rows]))
    else:
        print_tables(rows)


if __name__ == "__main__":
    main()
