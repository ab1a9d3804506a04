import jax.numpy as jnp
import pytest
from flax import nnx

import jaxmuon


def test_a_shared_param_counts_once_with_its_shares_summed():
    weight = nnx.Param(jnp.zeros(2))
    model = nnx.Dict(first=weight, second=weight)
    grads = nnx.grad(lambda model: model.first @ jnp.array([3.0, 0]) + model.second @ jnp.array([1.0, 3]))(model)
    assert jaxmuon.global_norm(grads) == 5


def test_half_precision_is_summed_in_float32():
    assert jaxmuon.global_norm([jnp.ones((), jnp.bfloat16)] * 1024) == 32
    assert jaxmuon.global_norm(jnp.full(4, 200, jnp.float16)) == 400


@pytest.mark.parametrize(("limit", "expected"), [(1.0, [0.6, 0.8]), (10.0, [3, 4])])
def test_clipping(limit, expected):
    tx, grads = jaxmuon.clip_by_global_norm(limit), [jnp.float32(3), jnp.float32(4)]
    assert tx.update(grads, tx.init(grads))[0] == pytest.approx(expected)
