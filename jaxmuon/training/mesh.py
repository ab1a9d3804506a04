"""The devices of a run."""

import jax
from jax.sharding import AxisType, Mesh

from jaxmuon.training.config import Config

AXES = ("stage", "data", "expert", "tensor")
BATCH_AXES = ("data", "expert")
_AUTO_STAGES = 2


def build_mesh(config: Config) -> Mesh:
    """Lays the devices out on `AXES`. On a machine with only a CPU it makes them, so call it before JAX is used."""
    stages, replicas = config.mesh.stage, config.mesh.data
    if stages == "auto":
        stages = min(_AUTO_STAGES, config.blocks // config.pipeline.chunks_per_stage)
    if jax.config.values["jax_num_cpu_devices"] < stages * replicas:
        jax.config.update("jax_num_cpu_devices", stages * replicas)
    devices = jax.devices()
    if config.mesh.stage == "auto" and len(devices) < stages * replicas:
        stages = 1
    if len(devices) < stages * replicas:
        fitting = min(stages, len(devices))
        raise ValueError(
            f"mesh.stage = {stages} times mesh.data = {replicas} is more than the {len(devices)} "
            f"{devices[0].platform} devices here. Set mesh.stage to {fitting} and mesh.data to "
            f"{len(devices) // fitting}."
        )
    shape = (stages, replicas, 1, 1)
    return jax.make_mesh(shape, AXES, (AxisType.Auto,) * len(AXES), devices=devices[: stages * replicas])
