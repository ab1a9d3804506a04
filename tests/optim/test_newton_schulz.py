import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmuon import NewtonSchulz, orthogonalize


def through_singular_values(x):
    """Five `simple` steps in float64, as the polynomial that they apply to each singular value."""
    u, s, vt = np.linalg.svd(x.astype(np.float64), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


def jitted(**settings):
    return jax.jit(functools.partial(orthogonalize, newton_schulz=NewtonSchulz(**settings)))


@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (12, 12), (1, 5)])
def test_each_matrix_of_a_stack_gets_the_exact_polynomial_at_any_scale(method, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    got = jitted(method=method, dtype=jnp.float32)(np.stack([x, 1e20 * x, 1e-6 * x, 0 * x]))
    np.testing.assert_allclose(got, [through_singular_values(x)] * 3 + [0 * x], atol=5e-5)


def test_auto_takes_the_method_with_fewer_flops():
    def flops(method, shape):
        return jitted(method=method, dtype=jnp.float32).lower(np.ones(shape, np.float32)).cost_analysis()["flops"]

    assert flops("auto", (64, 256)) == flops("gram", (64, 256)) < 0.7 * flops("standard", (64, 256))
    assert flops("auto", (64, 64)) == flops("standard", (64, 64)) < flops("gram", (64, 64))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_low_rank_input_does_not_blow_up(dtype):
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(size=(64, rank)) @ rng.normal(size=(rank, 256)) for rank in (1, 8)]).astype(np.float32)
    got = jitted(coefficients="polar_express", dtype=dtype)(x)
    assert np.linalg.svd(got, compute_uv=False).max() < 1.2  # The exact iteration's bound is 1.12.
