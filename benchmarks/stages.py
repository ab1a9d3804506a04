"""Compares the pipeline with `jax.grad` through a scanned GPipe loop: python benchmarks/stages.py"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from measuring import interleave, print_header, print_row, quartiles_ms, temporary_mb

import pipeline

WIDTH, TOKENS, LAYERS = 128, 512, 8


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return block(self.up.kernel[...], self.down.kernel[...], x)


def block(up: jax.Array, down: jax.Array, x: jax.Array) -> jax.Array:
    return x + jnp.tanh(x @ up) @ down


def loss_fn(y: jax.Array, _: None) -> jax.Array:
    return jnp.mean(y**2)


def scanned_gpipe(mesh: Mesh) -> Callable[..., Any]:
    """Every stage runs its layers at every tick, and autodiff makes the backward pass, recomputing each layer."""
    stages = mesh.size

    def loss(params: dict[str, jax.Array], batch: jax.Array) -> jax.Array:
        batch = batch.reshape(-1, TOKENS, WIDTH)
        stage, weights = jax.lax.axis_index("stage"), (params["stack0/up/kernel"][0], params["stack0/down/kernel"][0])

        def tick(x: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            x = jnp.where(stage == 0, batch.at[index].get(mode="clip"), x)
            y, _ = jax.lax.scan(jax.checkpoint(lambda x, layer: (block(*layer, x), None)), x, weights)
            is_output = (stage == stages - 1) & (index >= stages - 1)
            passed = jax.lax.ppermute(y, "stage", [(i, (i + 1) % stages) for i in range(stages)])
            return passed, jnp.where(is_output, loss_fn(y, None), 0)

        start = jax.lax.pcast(jnp.zeros_like(batch[0]), "stage", to="varying")
        _, losses = jax.lax.scan(tick, start, jnp.arange(len(batch) + stages - 1))
        return jax.lax.psum(losses.sum(), "stage") / len(batch)

    return jax.value_and_grad(jax.shard_map(loss, mesh=mesh, in_specs=(P("stage"), P()), out_specs=P()))


def make_pipeline(mesh: Mesh, layers: int, **options: Any) -> pipeline.Pipeline:
    rngs = nnx.Rngs(0)
    return pipeline.Pipeline([Block(rngs) for _ in range(layers)], loss_fn, mesh, **options)


def report_steps(mesh: Mesh, microbatches: int) -> None:
    batch = jax.random.normal(jax.random.key(0), (microbatches * TOKENS, WIDTH))
    params = make_pipeline(mesh, LAYERS, microbatches=1).params()
    steps = {"jax.grad of a GPipe loop": jax.jit(scanned_gpipe(mesh)).lower(params, batch).compile()}
    for name, policy in {"1F1B": None, "1F1B, saving products": jax.checkpoint_policies.dots_saveable}.items():
        pipe = make_pipeline(mesh, LAYERS, microbatches=microbatches, policy=policy)
        step = jax.jit(lambda params, batch, pipe=pipe: pipe.value_and_grad(params, batch, None))
        steps[name] = step.lower(params, batch).compile()
    expected, *others = (step(params, batch)[1]["stack0/up/kernel"] for step in steps.values())
    for grad in others:
        np.testing.assert_array_less(jnp.linalg.norm(grad - expected), 1e-2 * jnp.linalg.norm(expected))
    runners = {name: lambda step=step: jax.block_until_ready(step(params, batch)) for name, step in steps.items()}
    times = interleave(runners, rounds=5, seconds=3)
    peer = np.median(next(iter(times.values())))
    for name, step in steps.items():
        speed_up = f"{peer / np.median(times[name]):.2f}"
        print_row(microbatches, name, quartiles_ms(times[name]), speed_up, temporary_mb(step))


def compile_seconds(mesh: Mesh, layers: int) -> float:
    pipe = make_pipeline(mesh, layers, microbatches=16)
    params, batch = jax.block_until_ready((pipe.params(), jnp.zeros((16 * TOKENS, WIDTH))))
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(pipe.value_and_grad).lower(params, batch, None).compile()
    return time.perf_counter() - start


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices()[:4]
    mesh = jax.make_mesh((len(devices),), ("stage",), (AxisType.Auto,), devices=devices)
    title = f"{LAYERS} layers on {mesh.size} stages ({devices[0].device_kind}), jax {jax.__version__}"
    print_header(title, "Microbatches", "Method", "Step, ms (quartiles)", "Speed-up", "Temporary MB")
    for microbatches in (16, 64):
        report_steps(mesh, microbatches)
    print_header("Like layers", "Layers", "Trace and compile, s (median of 5)")
    runs = np.array([[compile_seconds(mesh, layers) for layers in (8, 64)] for _ in range(5)])
    for layers, seconds in zip((8, 64), np.median(runs, 0), strict=True):
        print_row(layers, f"{seconds:.2f}")


if __name__ == "__main__":
    main()
