"""Who may import whom. The packages stay apart, and the trainer joins them through the names that they export."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "jaxmuon.optim", "jaxmuon.models", "jaxmuon.data", "pipeline"

LIBRARIES = ("jaxmuon.io", *PACKAGES)
STORED = tuple(f"jaxmuon.training.{name}" for name in ("state", "run_folder", "migrate"))


def data(*names):
    return ("jaxmuon.io", *(f"jaxmuon.data.{name}" for name in names))


def training(*names):
    return (*LIBRARIES, *STORED, *(f"jaxmuon.training.{name}" for name in names))


# Besides itself, and what is not ours.
MAY_IMPORT = {
    "jaxmuon.io": (),
    "jaxmuon.optim": (),
    "jaxmuon.optim.base": (),
    "jaxmuon.models": ("jaxmuon.io",),
    "pipeline": (),
    "pipeline.stacks": (),
    "pipeline.execution": ("pipeline.stacks",),
    "pipeline.analysis": ("pipeline.stacks", "pipeline.execution"),
    "jaxmuon.data.sampling": (),
    "jaxmuon.data.files": data(),
    "jaxmuon.data.tokenizers": data("files"),
    "jaxmuon.data.text": data("sampling", "files", "tokenizers"),
    "jaxmuon.data.chat": data("sampling", "files", "tokenizers", "text"),
    **dict.fromkeys(STORED, LIBRARIES),
    "jaxmuon.training": LIBRARIES,
    "jaxmuon.training.config": training(),
    "jaxmuon.training.cluster": training("config"),
    "jaxmuon.training.inputs": training("config", "cluster"),
    "jaxmuon.training.step": training("config", "cluster"),
    "jaxmuon.training.checkpoint": training("config", "cluster"),
    "jaxmuon.training.monitoring": training("config", "cluster"),
    "jaxmuon.training.kernels": training("config", "cluster", "step"),
    "jaxmuon.training.planning": training("config", "cluster", "step"),
    "jaxmuon.inference": training("config", "cluster", "stored_model"),
    "jaxmuon.harness": (*training("monitoring"), "jaxmuon.inference"),
}


def sources(package):
    path = ROOT.joinpath(*package.split("."))
    return sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def imports(package):
    """Each (module, name) that it imports, anywhere in a file."""
    for path in sources(package):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_part_imports_only_those_below_it(package):
    assert list(imports(package))
    allowed = tuple(f"{name}." for name in (package, *MAY_IMPORT[package]))
    ours = {f"{module}.{name}." for module, name in imports(package) if module.startswith(("jaxmuon.", "pipeline"))}
    assert sorted(name for name in ours if not name.startswith(allowed)) == []


def test_only_the_top_of_the_trainer_sees_a_whole_config():
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources("jaxmuon")]
    below = [x for x in modules if not x.startswith(("jaxmuon.training.config", "jaxmuon.commands"))]
    seeing = [module for module in below if any(name == "Config" for _, name in imports(module))]
    assert seeing == ["jaxmuon.training.resume", "jaxmuon.training.trainer"]


@pytest.mark.parametrize(
    ("package", "allowed"),
    [("jaxmuon.optim", {"jaxmuon", "optax"}), ("pipeline", {"pipeline", "flax", "orbax", "tensorstore"})],
)
def test_the_libraries_need_little(package, allowed):
    roots = {module.partition(".")[0] for module, _ in imports(package)}
    assert roots - sys.stdlib_module_names - {"jax", "jaxtyping", "numpy"} == allowed


def test_the_trainer_takes_only_exported_names():
    taken = {(module, name) for module, name in imports("jaxmuon.training") if module.startswith(PACKAGES)}
    assert taken
    assert [x for x in taken if x[1] not in getattr(importlib.import_module(x[0]), "__all__", ())] == []


def test_the_trainer_names_no_family_and_no_weight():
    names = re.compile(r"glm_moe_dsa|Glm\d|Llama|DecoderConfig|self_attn|_proj\b|/kernel|/router|/experts/|layers/")
    assert [path.name for path in sources("jaxmuon.training") if names.search(path.read_text("utf-8"))] == []


def test_the_libraries_load_assertions_and_checkpoints_only_when_asked():
    code = "import sys, jaxmuon, pipeline; assert not {'jaxmuon.testing', 'pipeline.checkpoint'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_jaxmuon_touches_no_device():
    # JAX refuses this setting once it has started a backend.
    subprocess.run(
        [sys.executable, "-c", "import jaxmuon, jax; jax.config.update('jax_num_cpu_devices', 3)"], check=True
    )
