"""The host stays a step ahead, and reports speed as a share of the device's peak."""

import os
import threading
import types

import jax
import numpy as np
import pytest
from steps import abstract_model_of, step_of

from jaxmuon.data import BatchSizes
from jaxmuon.training import running
from jaxmuon.training.cluster import hardware
from jaxmuon.training.config.files import load_config
from jaxmuon.training.monitoring import speed
from jaxmuon.training.monitoring.trackers import CallbackTracker


def flops(*config):
    config = load_config(config[0], config[1:])
    return abstract_model_of(config).flops_per_token


@pytest.mark.parametrize("blocked", [0, 1.9], ids=["queued at once", "the host blocks"])
def test_a_step_is_started_before_the_last_one_is_read(blocked, monkeypatch, no_type_checks):
    """Each step takes the devices 2 s. The host's clock runs only while starting a step blocks it."""
    config, events, clock = load_config("glm5-tiny"), [], threading.local()
    cpu = hardware.TARGETS["h100"]._replace(device_kinds=(jax.devices()[0].device_kind,), peak_flops=1e10)
    monkeypatch.setitem(hardware.TARGETS, "cpu", cpu)
    for module in (running, speed):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(speed, "peak_memory", lambda devices: 5)
    train_step, clock.now = step_of(config), 0
    speedometer = speed.Speedometer(train_step.mesh, BatchSizes(16), 64, flops("glm5-tiny"), 7, elapsed_seconds=100)

    class NotSkipped(types.SimpleNamespace):
        def __array__(self, *_, **__):
            clock.now = self.ready
            return np.array(False)

    def program(state, tokens):
        events.append(f"start {state + 1}")
        clock.now += blocked
        return state + 1, {"skipped": NotSkipped(ready=2 * (state + 1))}

    steps = running.RunningSteps(program, CallbackTracker(events.append), speedometer, {})
    for step in (1, 2, 3):
        steps.start(step, step - 1, None)
    steps.finish()
    pace = {"tokens_per_second": 16 * 64 / 2, "mfu": pytest.approx(16 * 64 / 2 * flops("glm5-tiny") / 2e10)}
    first, second, third = (
        {"step": n, "tokens_seen": 7 + n * 16 * 64, "elapsed_seconds": 100 + 2 * n, "peak_memory_bytes": 5} | pace
        for n in (1, 2, 3)
    )
    assert events == ["start 1", "start 2", first, "start 3", second, third]


def test_peak_memory_is_the_fullest_devices_or_else_the_processs():
    devices = [types.SimpleNamespace(memory_stats=lambda x=x: {"peak_bytes_in_use": x}) for x in (3, 9, 4)]
    assert speed.peak_memory(devices) == 9
    held = np.ones(2**25, np.uint8)
    assert held.nbytes < speed.peak_memory(jax.devices()) < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def test_llamas_flops_are_six_a_weight_and_causal_attention():
    assert flops("llama-1b") == pytest.approx(6 * 1_235_814_400 + 6 * 16 * 4096 * 2048, rel=1e-4)


def test_glm5s_flops_count_the_keys_that_are_read():
    fewer, more = (flops("glm5-tiny", f"model.index_topk={count}") for count in (8, 32))
    keys = [np.minimum(np.arange(1, 65), count).mean() for count in (8, 32)]
    assert more - fewer == pytest.approx(5 * (keys[1] - keys[0]) * (6 * 4 * (24 + 16) + 4 * 4 * 16))
