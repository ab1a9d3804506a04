import gc
import os
from pathlib import Path

import hypothesis
import jax
import jaxtyping
import numpy as np
import pytest

jaxtyping.Array = jax.Array | np.ndarray  # JAX takes both, and tests often give it NumPy's.
if os.environ.get("CHECK_SHAPES") != "0":  # They make tracing slower, and CI needs them only once.
    jaxtyping.install_import_hook(["jaxmuon", "pipeline"], "shape_checks.check")
gc.set_threshold(100_000)  # As the command does, since tracing makes millions of objects that live on.
# A collective that only some devices reach would otherwise hang the suite.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_collective_call_terminate_timeout_seconds=120"
if jax.__version_info__ < (0, 11):  # The older emitters compile faster. CI's other version of jax has only the newer.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Most tests need eight devices. Those of the optimizer and the models also run under JAX_PLATFORMS=cuda,cpu.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_disable_most_optimizations", True)  # Tests spend their time compiling, not running.
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=12)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session", autouse=True)
def shared_compilation_cache(tmp_path_factory):
    """Neither this process nor those that it starts use the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("caches"))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))


@pytest.fixture(autouse=True)
def child_processes_compile_fast(request, monkeypatch):
    """But for those that count the work of a step for an H100."""
    if not request.node.get_closest_marker("gpu_compiler"):
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """One stage is then unrolled whatever it recomputes, and bfloat16 is stored as itself."""
    for module in ("executor", "unrolled", "scheduled"):
        monkeypatch.setattr(f"pipeline.execution.{module}.is_on_cpu", lambda mesh: False)


@pytest.fixture
def no_type_checks():
    """Lets an argument of the wrong type reach our own error message, as it does for a user."""
    was_disabled = jaxtyping.config.jaxtyping_disable
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", was_disabled)


@pytest.fixture
def no_compiling():
    def refuse(event, duration, **_):
        assert "backend_compile" not in event

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(refuse)
    yield
    jax.monitoring.unregister_event_duration_listener(refuse)


@pytest.fixture(autouse=True)
def no_real_buckets(monkeypatch):
    """Their clients would look for credentials on the network. `emulators.py` has buckets for child processes."""
    monkeypatch.setattr("jaxmuon.io.paths._open_bucket", lambda *_: pytest.fail("This would reach a real bucket."))
