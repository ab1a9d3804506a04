"""A plan as text."""

from typing import Any

from jaxmuon.training.config.settings import MeshConfig
from jaxmuon.training.planning.layouts import HEADROOM
from jaxmuon.training.planning.limits import Limit
from jaxmuon.training.planning.memory import describe_bytes

_MEANINGS = {
    "weights": "weights",
    "optimizer_state": "optimizer state",
    "compute_weights": "weights as a step gathers and casts them",
    "gradients": "float32 gradients",
    "activations": "saved activations",
    "total": "in all, before a layer's working memory",
}
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60}


def describe_plan(plan: dict[str, Any]) -> str:
    stages = [f"Stage {n:<5} {' | '.join(map(_span, chunks))}" for n, chunks in enumerate(plan["layers_per_stage"])]
    sections = [_overview(plan), stages, _memory(plan), _compiled(plan), plan["notes"], _verdict(plan), _layouts(plan)]
    return "\n\n".join("\n".join(lines) for lines in [plan.get("weights"), *sections] if lines)


def _overview(plan: dict[str, Any]) -> list[str]:
    steps = plan["steps"]
    flops = plan["flops_per_step"]
    each = f"of {plan['tokens_per_step']:,} tokens and {flops:.2e} FLOPs"
    work = f"{steps:,} steps {each}: {steps * flops:.2e}" if steps else f"steps {each}, as many as the epochs take"
    lines = [
        f"Parameters  {plan['parameters']:,}, of which a token uses {plan['active_parameters']:,}",
        f"Devices     {plan['devices']}: {' '.join(MeshConfig(**plan['mesh']).as_overrides())}",
        f"Idle        {plan['idle_fraction']:.1%} at {plan['microbatches']} microbatches, with free communication",
        f"Work        {work}",
    ]
    sent = [f"{describe_bytes(size)} on mesh.{axis}" for axis, size in plan["traffic_bytes"].items() if size]
    if sent:
        lines.append(f"Traffic     {', '.join(sent)}, from each device in a step")
    lines.append(f"Checkpoint  {describe_bytes(plan['checkpoint_bytes'])}")
    if "target" in plan:
        step = _duration(plan["step_seconds"])
        run = f"{_duration(plan['run_seconds'])}, or " if steps else ""
        lines.append(f"Time        {run}{step} a step, if the MFU is {plan['assumed_mfu']:.0%}")
        lines.append(f"Kernels     {', '.join(plan['kernels']) or 'none'}, on {plan['target']}")
    return lines


def _memory(plan: dict[str, Any]) -> list[str]:
    rows = [_row(size, _MEANINGS[name]) for name, size in plan["bytes_per_device"].items()]
    if "target" in plan:
        rows.append(_row(plan["estimated_peak_bytes"], "estimated peak"))
    return ["On each device", *rows]


def _compiled(plan: dict[str, Any]) -> list[str]:
    compiled = plan.get("compiled")
    if not compiled:
        return []
    return [
        f"As compiled for {plan.get('target', compiled['platform'])}",
        _row(compiled["arguments"], "weights, optimizer state and a batch"),
        _row(compiled["temporaries"], "temporaries"),
        _row(compiled["total"], "in all"),
    ]


def _verdict(plan: dict[str, Any]) -> list[str]:
    if "target" not in plan:
        return ["Add --target NAME, such as h100 or v5p, to learn whether it fits."]
    if plan.get("searched_devices", plan["devices"]) != plan["devices"]:
        return [f"On {plan['searched_devices']} x {plan['target']}, it does not fit."]
    is_compiled = "compiled" in plan
    limit = Limit(plan["limit_bytes"], plan["largest_limit_bytes"])
    peak = plan["compiled"]["total"] if is_compiled else plan["estimated_peak_bytes"]
    subject = f"On {plan['devices']} x {plan['target']}, this layout"
    figures = f"a device needs {describe_bytes(peak)}, and JAX may use {describe_bytes(limit.bytes)}"
    if not plan["fits"]:
        search = "" if "layouts" in plan else "--devices N searches for layouts that fit N devices."
        return [line for line in (f"{subject} does not fit: {figures}.", limit.advice(peak), search) if line]
    if is_compiled or peak <= HEADROOM * limit.bytes:
        return [f"{subject} fits: {figures}."]
    return [f"{subject} fits narrowly: {figures}. The estimate may be low."]


def _layouts(plan: dict[str, Any]) -> list[str]:
    if "layouts" not in plan:
        return []
    where = f"{plan['searched_devices']} x {plan['target']}"
    if not plan["layouts"]:
        return [f"No layout was found that fits {where} with a tenth to spare. Try more, or a shorter data.seq_len."]
    lines = [f"The best layouts for {where}, with the estimated peak and a modelled step"]
    for layout in plan["layouts"]:
        overrides = " ".join(layout["overrides"]) or "(the config as it is)"
        lines.append(_row(layout["estimated_peak_bytes"], f"{_duration(layout['modelled_step_seconds'])}  {overrides}"))
    return lines


def _row(size: int, meaning: str) -> str:
    return f"{describe_bytes(size):>11}  {meaning}"


def _span(paths: list[str]) -> str:
    if not paths:
        return "none"
    return paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"


def _duration(seconds: float) -> str:
    for unit, size in _UNITS.items():
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
