"""However the iteration is evaluated, it is the same polynomial of the singular values."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmuon
from jaxmuon import NewtonSchulz, orthogonalize
from jaxmuon.optim.newton_schulz.methods import PLATFORMS, choose
from jaxmuon.optim.newton_schulz.settings import step_coefficients

SIMPLE = [(3.4445, -4.7750, 2.0315)] * 5
PRESET_STEPS = [(name, 5) for name in ("simple", "quintic", "polar_express", "deepseekv4")]
PRESET_STEPS += [("polar_express", 8), ("deepseekv4", 10)]


def through_singular_values(x, rows=SIMPLE):
    u, s, vt = np.linalg.svd(x.astype(np.float64), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s[..., None, :] @ vt


def jitted(**settings):
    return jax.jit(functools.partial(orthogonalize, newton_schulz=NewtonSchulz(**settings)))


@functools.cache
def hard_inputs(rows, cols):
    """Rank 1, rank 8, and spectra that decay geometrically and as a power, and rank 1 with heavy tails."""
    rng, index = np.random.default_rng(0), np.arange(rows)
    spectra = np.array([index < 1, index < 8, 0.5**index, 0.9**index, (index + 1.0) ** -2])
    u, v = (np.linalg.qr(rng.normal(size=(len(spectra), side, rows)))[0] for side in (rows, cols))
    lefts = [index < 1, rng.normal(size=rows) ** 3, rng.normal(size=rows) * np.where(index, 1, 30)]
    outer = [np.outer(left, right) for left in lefts for right in (rng.normal(size=cols), rng.normal(size=cols) ** 3)]
    return np.float32([*(u * spectra[:, None] @ v.mT), *outer])


@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (12, 12), (1, 5)])
def test_each_matrix_of_a_stack_gets_the_exact_polynomial_at_any_scale(method, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    got = jitted(method=method, dtype=jnp.float32)(np.stack([x, 1e20 * x, 1e-6 * x, 0 * x]))
    np.testing.assert_allclose(got, [through_singular_values(x)] * 3 + [0 * x], atol=5e-5)


def test_the_norm_holds_over_the_range_of_float32():
    eps, x = 1e-30, np.random.default_rng(0).normal(size=(8, 40)).astype(np.float32)
    scales = np.float32(10 ** np.arange(np.log10(eps), 37.6, 0.5))
    got = jitted(eps=eps, dtype=jnp.float32)(scales[:, None, None] * x)
    np.testing.assert_allclose(got, [through_singular_values(x)] * len(scales), atol=5e-5)


@pytest.mark.parametrize(("shape", "blocks"), [((2, 515, 515), 2), ((1400, 1027), 4)])
def test_block_symmetric_products_give_the_exact_polynomial_on_sides_that_do_not_divide(shape, blocks):
    assert choose(NewtonSchulz(), PLATFORMS["cpu"], shape[-2:]).blocks == blocks
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(jitted(dtype=jnp.float32)(x), through_singular_values(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "steps"), PRESET_STEPS)
@pytest.mark.parametrize(("shape", "blocks"), [((128, 128), 1), ((128, 384), 1), ((130, 512), 4)])
def test_no_choice_of_auto_lifts_the_largest_singular_value_by_5_percent(preset, steps, shape, blocks):
    """The smallest side that gets half precision is the hardest. Blocks this small stand in for large ones."""
    settings = NewtonSchulz(coefficients=preset, steps=steps)
    x = hard_inputs(*shape)
    exact = np.linalg.norm(through_singular_values(x, step_coefficients(settings)), 2, axis=(1, 2))
    for iteration in {dataclasses.replace(choose(settings, own, shape), blocks=blocks) for own in PLATFORMS.values()}:
        got = np.linalg.norm(jax.jit(iteration)(x), 2, axis=(1, 2))
        assert np.all(got < 1.05 * exact), (iteration, got / exact)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "default"])
@pytest.mark.parametrize(("preset", "steps"), PRESET_STEPS)
def test_equal_entries_all_round_the_same_way_and_still_end_in_the_band(platform, preset, steps):
    settings = NewtonSchulz(coefficients=preset, steps=steps)
    x = np.float32([np.outer(np.ones(128), np.arange(256) < width) for width in range(128, 256, 3)])
    got = jax.jit(choose(settings, PLATFORMS[platform], (128, 256)))(x)
    band = np.linspace(0, 1, 10_001)
    for a, b, c in step_coefficients(settings):
        band = a * band + b * band**3 + c * band**5
    assert np.linalg.norm(got, 2, axis=(1, 2)).max() < 1.05 * np.abs(band).max()


@pytest.mark.parametrize(
    ("settings", "shape", "dtype", "gram"),
    [
        ({}, (1024, 4096), "bfloat16", True),
        ({}, (1024, 1024), "bfloat16", False),
        ({}, (64, 4096), "float32", True),
        ({"dtype": jnp.bfloat16}, (64, 4096), "bfloat16", False),
        ({"coefficients": "polar_express", "dtype": "bfloat16"}, (1024, 4096), "bfloat16", False),
        ({"coefficients": SIMPLE, "dtype": jnp.float16}, (1024, 4096), "float16", False),
        ({"coefficients": "polar_express"}, (1024, 4096), "float32", True),
    ],
)
def test_half_precision_meets_the_gram_iteration_only_where_that_is_tested(settings, shape, dtype, gram):
    iteration = choose(NewtonSchulz(**settings), PLATFORMS["default"], shape)
    assert (iteration.dtype, len(iteration.segments) < 5) == (dtype, gram)


@pytest.mark.parametrize(("platform", "operands"), [("cpu", "f32"), ("cuda", "f16"), ("tpu", "bf16")])
def test_the_sharded_optimizer_lowers_for_each_platform_in_its_own_dtype(platform, operands):
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("data",), devices=jax.devices("cpu")), jax.P(None, "data"))
    shapes = {"stack": (9, 2048, 6144), "square": (256, 256), "bias": (1, 256)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for name, shape in shapes.items()}
    tx = jaxmuon.muon(0.1)
    step = jax.jit(lambda params: tx.update(params, tx.init(params), params))
    text = jax.export.export(step, platforms=[platform])(params).mlir_module()
    products = re.findall(r"dot_general.*\(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\) -> tensor<[\dx]+(\w+)>", text)
    assert {(left, right) for left, right, _ in products} == {(operands, operands)}
    # Only a segment's last product is rounded at once, since nothing is added to it.
    assert [result for *_, result in products].count("f32") > 0.8 * len(products)
