"""The options that XLA gets, in place of flags that each user would have to know and set."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

Options = dict[str, Any]

# JAX takes 90% of a GPU, but XLA plans for 76%. A step that it counts above that gets no overlap, and is recomputed in
# ways that nobody asked for. It also counts a tenth too much, so its limit is set to all of the memory: 125% of 80%.
_MEMORY_LIMIT_PERCENT = 125
_COLLECTIVES_IN_FLIGHT = 8

ABSENT_GPU_OPTIONS: Options = {
    "xla_gpu_enable_triton_gemm": False,  # Nothing can be autotuned, so it would get placeholder tiles.
    "xla_gpu_enable_cub_radix_sort": False,  # It asks a device for its scratch size.
    "xla_gpu_experimental_disable_binary_libraries": True,  # Or XLA asks cuDNN for a plan, which needs a device too.
}
"""For a mesh of GPUs that are not there."""


def exchange_options(mesh: Mesh | AbstractMesh) -> Options:
    """For every program that may hold a `ragged_all_to_all`. They leave that to NCCL.

    XLA's own kernel for it reads its peers' memory, and may end the process on PCIe cards or across processes.
    """
    if _platform(mesh) != "gpu" or mesh.size == 1:
        return {}
    options: Options = {
        "xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel": False,
        "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,  # It is that kernel too.
    }
    if jax.__version_info__ >= (0, 11):
        options["xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"] = True
    return options


def step_options(mesh: Mesh | AbstractMesh, *, has_fsdp: bool, has_exchange: bool, is_small: bool) -> Options:
    if _platform(mesh) == "cpu":
        return _cpu_options(is_small)
    if _platform(mesh) != "gpu":
        return {}
    options = exchange_options(mesh)
    if has_fsdp or has_exchange:  # XLA overlaps collectives unasked only in some steps, and none with `mesh.expert`.
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
        options["xla_gpu_memory_limit_slop_factor"] = _MEMORY_LIMIT_PERCENT
    if has_exchange:  # With one in flight, the scheduler spends the work that could hide it on tiny collectives.
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = _COLLECTIVES_IN_FLIGHT
    if mesh.shape["stage"] == 1:  # That pass would fill the zeros of all unrolled layers' loops at the start.
        options["xla_disable_hlo_passes"] = "copy_fusion"
    else:  # That one would move a layer's all-reduce out of its loop, into every tick of every stage.
        options["xla_disable_hlo_passes"] = "while-loop-all-reduce-code-motion"
    return options


def _cpu_options(is_small: bool) -> Options:
    """Most shorten compiling, on which a small run spends a third of its time."""
    if jax.config.values["jax_disable_most_optimizations"]:
        return {}
    # LLVM's higher levels spend their time unrolling loops, and the step runs no faster for it.
    options: Options = {"xla_backend_optimization_level": 1}
    if is_small and jax.__version_info__ < (0, 11):
        # The older emitters, gone from later versions, compile a third faster and run up to a tenth slower.
        options["xla_cpu_use_fusion_emitters"] = False
    elif jax.__version_info__ < (0, 11):  # That version's YNNPACK also takes sums, and is slower at those than XLA.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_DOT"
    return options


def _platform(mesh: Mesh | AbstractMesh) -> str | None:
    return mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else None
