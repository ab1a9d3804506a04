"""The symmetric product's kernels, in Pallas's interpreters, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import gpu_interpreter, needs_gpu_interpreter, tpu_interpreter

import jaxmuon
from jaxmuon.optim.newton_schulz import kernels
from jaxmuon.optim.newton_schulz.methods import PLATFORMS, choose
from jaxmuon.optim.newton_schulz.symmetric import Product

on_each_platform = pytest.mark.parametrize(
    ("platform", "interpreter"),
    [pytest.param("cuda", gpu_interpreter, marks=needs_gpu_interpreter), ("tpu", tpu_interpreter)],
    ids=["cuda", "tpu"],
)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(kernels, "TPU_TILE", 128)


@on_each_platform
@pytest.mark.parametrize("form", ["gram", "square and add", "three operands"])
def test_a_product_with_ragged_edges(platform, interpreter, form):
    rng, dtype = np.random.default_rng(0), PLATFORMS[platform].dtype
    x, other = rng.normal(size=(2, 2, 300, 200)).astype(dtype)
    symmetric = (np.float64(other) @ np.float64(other).mT / 20).astype(dtype)

    def product(x, symmetric):
        return {
            "gram": Product(x),
            "square and add": Product(symmetric, symmetric, 0.3, -2.0, symmetric, diagonal=50.0),
            "three operands": Product(x, -x.mT, 0.3, -2.0, symmetric),
        }[form]

    with interpreter():
        got = np.float64(jax.jit(lambda *operands: PLATFORMS[platform].kernel(product(*operands)))(x, symmetric))
    left, right, alpha, beta, addend, diagonal = jax.tree.map(np.float64, product(x, symmetric))
    exact = alpha * left @ (left.mT if right is None else right) + (0 if addend is None else beta * addend)
    exact += diagonal * np.eye(300)
    np.testing.assert_allclose(got, exact, rtol=jnp.finfo(dtype).eps, atol=1e-3)


@pytest.mark.slow
@on_each_platform
@pytest.mark.parametrize("shape", [(512, 512), (1200, 520)], ids=["standard", "gram"])
def test_the_whole_iteration(platform, interpreter, shape):
    iteration = choose(jaxmuon.NewtonSchulz(kernel=True), PLATFORMS[platform], shape)
    assert iteration.kernel
    x = np.float32(np.random.default_rng(0).normal(size=shape))
    with interpreter():
        got = np.asarray(jax.jit(iteration)(x))
    exact = jax.jit(dataclasses.replace(iteration, kernel=None, dtype=jnp.float32))(x)
    assert np.linalg.norm(got - exact) < 6 * jnp.finfo(iteration.dtype).eps * np.linalg.norm(exact)


@pytest.mark.parametrize(("platform", "call"), [("cuda", "mosaic_gpu"), ("tpu", "tpu_custom_call")])
def test_the_kernel_is_opt_in(platform, call):
    def lowered(**settings):
        run = jax.jit(lambda x: jaxmuon.orthogonalize(x, jaxmuon.NewtonSchulz(steps=1, **settings)))
        return run.trace(jax.ShapeDtypeStruct((512, 512), "float32")).lower(lowering_platforms=(platform,)).as_text()

    assert call not in lowered()
    assert call in lowered(kernel=True)
    assert call not in lowered(kernel=True, dtype="float32")
