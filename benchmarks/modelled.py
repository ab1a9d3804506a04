"""Compiles training steps for H100s that need not exist, counts their work, and models their time by `roofline.py`.

It needs the `cuda` extra and no GPU. Llama configs on one device are set beside a plain JAX loop.
"""

import argparse
import collections
import re
from unittest import mock

import jax
import numpy as np
import plain_llama
from measuring import print_header, print_row
from roofline import Launch, launches, totals

from jaxmuon.training.config.files import load_config
from jaxmuon.training.planning.memory import compiled_bytes
from jaxmuon.training.planning.plan import planned_trainer
from jaxmuon.training.planning.targets import ABSENT_GPU_OPTIONS, TARGETS
from jaxmuon.training.step import Trainer
from pipeline.schedule import IDLE

RECIPES = "llama-1b", "glm5-slice", "glm5-744b"


def scheduled(trainer: Trainer, found: list[Launch]) -> list[Launch]:
    """Several stages' launches as they follow one another: in each tick, those of the stage that takes longest.

    The program has one loop for each kind of layer and direction, which the schedule's table runs so many times.
    """
    plan, loops, others = trainer.pipe._plan, collections.defaultdict(list), []
    for launch in found:
        for depth, loop in enumerate(launch.loops, 1):
            if layers := re.search(r"(forward|backward) like (\S*)/while$", loop.scope):
                loops[layers.groups()].append(launch._replace(loops=launch.loops[depth:]))
                break
        else:
            others.append(launch)
    first_of_kind = {kind: layer.name for layer, kind in reversed([*zip(plan.layers, plan.storage.kinds, strict=True)])}
    names = [first_of_kind[kind] for kind in plan.storage.kinds[:-1]] + [plan.layers[-1].name]
    milliseconds = {loop: totals(body).milliseconds for loop, body in loops.items()}

    def loops_of(work: np.ndarray) -> list[tuple[str, str]]:
        return [
            (direction, name)
            for direction, (chunk, _) in zip(("forward", "backward"), work, strict=True)
            for name, own_chunk in zip(names, plan.chunks, strict=True)
            if own_chunk == chunk != IDLE
        ]

    runs = collections.Counter()
    for tick in plan.schedule.work(backward=True):
        runs.update(max(map(loops_of, tick), key=lambda stage: sum(milliseconds[loop] for loop in stage)))
    return others + [launch._replace(repeats=runs[loop]) for loop, body in loops.items() for launch in body]


def report(name: str, trainer: Trainer, step: jax.stages.Compiled) -> None:
    found, config = launches(step.as_text() or ""), trainer.config
    if trainer.mesh.shape["stage"] > 1:
        found = scheduled(trainer, found)
    gigabytes, count, teraflops, milliseconds = totals(found)
    speed = config.batch.size * config.data.seq_len / trainer.mesh.size / (milliseconds / 1e3)
    mfu = speed * trainer.model.flops_per_token / TARGETS["h100"].peak_flops
    memory = f"{compiled_bytes(step)['total'] / 2**30:.1f}"
    print_row(name, memory, *(f"{x:,.0f}" for x in (gigabytes, count, teraflops, milliseconds, speed)), f"{mfu:.0%}")
    if iteration := [launch for launch in found if "orthogonalize_leaves" in launch.op.scope]:
        *counts, milliseconds = totals(iteration)
        print_row("of which Newton-Schulz", "", *(f"{x:,.0f}" for x in counts), f"{milliseconds:,.1f}", "", "")


def compile_plain(trainer: Trainer) -> jax.stages.Compiled:
    sharding = jax.NamedSharding(trainer.mesh, jax.P())
    state = jax.eval_shape(lambda: plain_llama.init(trainer.config))
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), state)
    return (
        plain_llama.make_step(trainer.config, "cudnn").lower(state, trainer.abstract_batch).compile(ABSENT_GPU_OPTIONS)
    )


def model_recipe(name: str, overrides: list[str]) -> None:
    config = load_config(name, overrides)
    trainer = planned_trainer(config, "h100", compile=True)
    report(name, trainer, trainer.compile_step(ABSENT_GPU_OPTIONS).program)
    if config.model.model_type == "llama" and trainer.mesh.size == 1:
        report("the same in plain JAX", trainer, compile_plain(trainer))
        # The iteration also splits the update of the momentum from that of the weights, which its scope leaves out.
        with mock.patch("jaxmuon.optim.orthogonalize.iterate", lambda matrices, *_: matrices):
            jax.clear_caches()
            report(f"{name} without Newton-Schulz", trainer, trainer.compile_step(ABSENT_GPU_OPTIONS).program)
        jax.clear_caches()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", metavar="CONFIG", nargs="?", help=f"by default {', '.join(RECIPES)}")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    arguments = parser.parse_args()
    columns = "GiB", "GB moved", "Launches", "TFLOP", "Modelled ms", "Tokens/s", "MFU"
    print_header(f"A step on each H100, compiled by jax {jax.__version__}", "", *columns)
    for recipe in [arguments.config] if arguments.config else RECIPES:
        model_recipe(recipe, arguments.overrides)
