"""What one operation of a compiled program costs on an H100.

A launch takes the longest of its bytes at 3 TB/s, its cuBLAS FLOPs at 800 TFLOP/s, and 2 µs. The FLOPs of cuDNN and of
our own kernels are added to that at 500 TFLOP/s. FP8 doubles both rates. Every operand counts as read once, so caches,
the passes of a sort and contended atomics are all left out.
"""

import collections
import json
import math
import re
from typing import NamedTuple

from hlo import Instruction

MEMORY_RATE, LAUNCH_SECONDS = 3e12, 2e-6
HALF_RATE, TF32_RATE, FLOAT32_RATE, KERNEL_RATE = 800e12, 400e12, 50e12, 500e12
NVLINK_RATE, NETWORK_RATE, GPUS_A_HOST = 450e9, 50e9, 8
HOST_WAIT_SECONDS = 20e-6  # Assumed: a copy to the host, its wake-up, and a launch into an empty queue.
EVEN_LOAD = 1 / 1.25  # The share of a round of the expert exchange that even routing fills.

COLLECTIVE = re.compile("(ragged-all-to-all|all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)")
HOST_WAIT = "wait for the host"


class Launch(NamedTuple):
    """One operation, and how often it runs.

    Attributes:
        seconds: What it adds to the step. For a collective, that is the part that no work hides.
        hidden_seconds: The rest of a collective's time.
        network_bytes: What a collective sends to other hosts.
        is_overlapped: Whether a product or a kernel runs between a collective's start and its end.
        loops: Those around it, from the outermost.
    """

    op: Instruction
    kind: str
    bytes: float
    flops: float
    seconds: float
    hidden_seconds: float = 0
    network_bytes: float = 0
    is_overlapped: bool = False
    loops: tuple[Instruction, ...] = ()
    times: float = 1


def host_waits(op: Instruction, count: int) -> Launch:
    return Launch(op, HOST_WAIT, 0, 0, HOST_WAIT_SECONDS, times=count)


def transfer(op: Instruction) -> Launch:
    """Each GPU has its own link to other hosts. Rings pass everything over those, and an all-to-all what must leave."""
    kind = op.opcode.removesuffix("-start")
    sent = sum(x.bytes for x in op.operands)
    if kind == "ragged-all-to-all":  # The larger of its two buffers also holds the padding of tiles.
        sent = min(x.bytes for x in op.operands[:2]) * EVEN_LOAD
    devices = len(op.group)
    hosts = len({device // GPUS_A_HOST for device in op.group})
    if kind == "collective-permute":
        leaves_host = True  # The slowest pair sets the time.
    elif kind.endswith("all-to-all") and hosts > 1:
        leaves_host = True
        sent *= 1 - 1 / hosts
    else:
        leaves_host = hosts > 1
        sent *= {"all-gather": devices, "all-reduce": 2}.get(kind, 1) * (1 - 1 / devices)
    seconds = max(sent / (NETWORK_RATE if leaves_host else NVLINK_RATE), LAUNCH_SECONDS)
    return Launch(op, kind, 0, 0, seconds, network_bytes=sent * leaves_host)


def compute(op: Instruction) -> Launch:
    inner = op.callees[0] if op.opcode == "fusion" else [op]
    if gemm := next((x for x in inner if "__cublas" in x.attributes), None):
        left, result = gemm.operands[0].results[0], gemm.results[0]  # Any further result is scratch space.
        axes = json.loads(gemm.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
        flops = 2 * result.size * math.prod(left.dims[int(axis)] for axis in axes)
        rate = HALF_RATE if left.dtype != "f32" else FLOAT32_RATE if "HIGHEST" in gemm.attributes else TF32_RATE
        rate *= _speedup(gemm)
        moved = sum(x.bytes for x in gemm.operands) + result.bytes
        return Launch(op, "cuBLAS", moved, flops, max(flops / rate, moved / MEMORY_RATE, LAUNCH_SECONDS))
    moved = _fusion_bytes(inner) if op.opcode == "fusion" else _operand_bytes(op)
    flops = _kernel_flops(op) if op.opcode == "custom-call" else 0
    seconds = max(moved / MEMORY_RATE, LAUNCH_SECONDS) + flops / (KERNEL_RATE * _speedup(op))
    return Launch(op, "kernel" if flops else op.opcode, moved, flops, seconds)


def _speedup(product: Instruction) -> int:
    return 2 if any(x.results and x.results[0].dtype.startswith("f8") for x in product.operands) else 1


def _operand_bytes(op: Instruction) -> float:
    """A grouped matmul is given all layers' experts, as `[layers, experts, n_in, n_out]`, and touches one layer's."""
    shapes = [shape for x in (*op.operands, op) for shape in x.results]
    if op.opcode == "custom-call" and "grouped matmul" in op.scope:
        return sum(shape.bytes / shape.dims[0] if len(shape.dims) == 4 else shape.bytes for shape in shapes)
    return sum(shape.bytes for shape in shapes)


def _kernel_flops(op: Instruction) -> float:
    target = op.attribute('custom_call_target="(.*?)"')
    operands = [x.results[0] for x in op.operands if x.results[0].dtype in ("bf16", "f16")]
    if target.startswith("__cudnn$fmha"):
        queries, _, values, *_ = operands
        _, length, _, value_dim = values.dims
        mixed_size = queries.size // queries.dims[-1] * value_dim
        like_scores, like_mixing = (3, 2) if "Backward" in target else (1, 1)
        return (like_scores * queries.size + like_mixing * mixed_size) * length  # Over the causal half of the square.
    if "mosaic" not in target:
        return 0
    if "symmetric product" in op.scope:
        _, side, _ = operands[0].dims
        return operands[0].size * (side + 128)  # The lower triangle, in tiles of 128.
    if sweep := re.search(r"(\d) x causal tiles", op.scope):
        _, length, _ = operands[0].dims
        all_heads = max(x.size for x in operands[:2])  # One side may have a single head.
        return int(sweep[1]) * all_heads * (length + 128)
    if "grouped matmul" in op.scope:  # Every tile counts as used.
        in_float8 = [x.results[0] for x in op.operands if x.results[0].dtype.startswith("f8")]
        tiles = in_float8[::2] or [x for x in operands if len(x.dims) < 4]  # In FP8, each comes before its weights.
        contracted = tiles[:1] if len(op.results[0].dims) == 4 else tiles  # The weights' gradient has two sides.
        used = EVEN_LOAD if "/round/" in op.scope else 1
        return 2 * sum(x.size for x in contracted) * op.results[0].dims[-1] * used
    raise ValueError(f"The FLOPs of the kernel in {op.scope} are not known.")


def _fusion_bytes(body: list[Instruction]) -> float:
    """A fusion reads only the part of an operand that it slices or gathers, and updates an array in place."""
    uses = collections.defaultdict(list)
    for user in body:
        for position, operand in enumerate(user.operands):
            uses[id(operand)].append((user, position))

    def share_read(array: Instruction) -> float:
        share = 0.0
        for user, position in uses[id(array)]:
            if user.opcode in ("bitcast", "convert", "bitcast-convert"):
                share += share_read(user)
            elif position == 0 and user.opcode in ("slice", "dynamic-slice", "gather"):
                share += user.bytes / array.bytes
            elif position == 0 and user.opcode == "scatter":
                share += user.operands[-1].bytes / array.bytes
            elif position != 0 or user.opcode != "dynamic-update-slice":
                return 1
        return min(share, 1) if uses[id(array)] else 1

    def written(op: Instruction) -> int:
        if op.opcode in ("tuple", "bitcast"):
            return sum(map(written, op.operands))
        if op.opcode == "dynamic-update-slice":
            return op.operands[1].bytes
        return op.operands[-1].bytes if op.opcode == "scatter" else op.bytes

    return sum(share_read(op) * op.bytes for op in body if op.opcode == "parameter") + written(body[-1])
