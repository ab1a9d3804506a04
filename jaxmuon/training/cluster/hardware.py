"""The kinds of accelerator that are known, with their memory, speed and links."""

from typing import Any, NamedTuple

from jaxmuon.models.ops import Architecture


class Links(NamedTuple):
    """The bytes a second that a device can send: `fast` within a group of `group_size`, and `network` beyond it."""

    fast: float
    group_size: int
    network: float


class Target(NamedTuple):
    """`device_kinds` are as JAX reports them. `peak_flops` is the maker's figure for dense bfloat16 products."""

    device_kinds: tuple[str, ...]
    architecture: Architecture
    memory_bytes: int
    peak_flops: float
    links: Links
    has_float8: bool = True


# NVLink in a host of 8, and a network card for each GPU. For a TPU, both ways round one axis of the largest slice.
_H100_LINKS = Links(450e9, 8, 50e9)
_A100_LINKS = Links(300e9, 8, 25e9)
TARGETS = {
    "h100": Target(("NVIDIA H100 80GB HBM3",), "hopper", 84_942_979_072, 989e12, _H100_LINKS),
    "h200": Target(("NVIDIA H200",), "hopper", 139 * 2**30, 989e12, _H100_LINKS),
    "a100-40": Target(
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), "ampere", 40 * 2**30, 312e12, _A100_LINKS, has_float8=False
    ),
    "a100-80": Target(
        ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), "ampere", 80 * 2**30, 312e12, _A100_LINKS, has_float8=False
    ),
    "b200": Target(("NVIDIA B200",), "blackwell", 178 * 2**30, 2250e12, Links(900e9, 8, 50e9)),
    # One GPU of an NVL72 rack, all of which NVLink joins.
    "gb200": Target(("NVIDIA GB200",), "blackwell", 184 * 2**30, 2500e12, Links(900e9, 72, 50e9)),
    # It has only PCIe 4.0. Hosts vary, and this one is taken to have 100 Gb/s of network for each GPU.
    "l40s": Target(("NVIDIA L40S",), "ampere", 44 * 2**30, 362e12, Links(32e9, 8, 12e9)),
    "v5e": Target(("TPU v5 lite", "TPU v5e"), "tpu", 16 * 2**30, 197e12, Links(90e9, 256, 3e9), has_float8=False),
    "v5p": Target(("TPU v5", "TPU v5p"), "tpu", 95 * 2**30, 459e12, Links(180e9, 8960, 6e9), has_float8=False),
    "v6e": Target(("TPU v6 lite", "TPU v6e"), "tpu", 32 * 2**30, 918e12, Links(180e9, 256, 12e9), has_float8=False),
    # JAX counts each of a chip's two halves as a device, so these are half the chip's figures.
    "tpu7x": Target(("TPU7x",), "tpu", 96 * 2**30, 1153.5e12, Links(90e9, 2 * 9216, 6e9)),
}


def target_of(device: Any) -> Target | None:
    return next((target for target in TARGETS.values() if device.device_kind in target.device_kinds), None)


def peak_flops(device: Any) -> float | None:
    target = target_of(device)
    return target and target.peak_flops


def has_float8(device: Any) -> bool:
    """Whether it multiplies in E4M3, as NVIDIA's do from Ada on. A CPU rounds alike, to try a config out."""
    target = target_of(device)
    if target:
        return target.has_float8
    version = getattr(device, "compute_capability", "")
    return device.platform == "cpu" or (version.replace(".", "").isdecimal() and float(version) >= 8.9)


def without_float8(kind: str) -> ValueError:
    return ValueError(f"dtype is float8, but {kind} has no products in FP8 (E4M3). Set it to bfloat16.")
