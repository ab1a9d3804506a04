"""Statistics, against the same layers run in sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toy_models import make_mesh, mean_square

import pipeline


class Probe(nnx.Module):
    def __init__(self, seed):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(seed))

    def __call__(self, x):
        y = self.linear(x)
        for each in (x, y):
            self.sow(nnx.Intermediate, "peak", each.max(0) - 100)
        self.sow(nnx.Intermediate, "rank", {"of": (10 * y).astype(jnp.int32).max() - 1000})
        self.sow(nnx.Intermediate, "total", y.sum())
        return y


@pytest.mark.parametrize(
    ("stages", "options"),
    [(1, {}), (1, {"shard_weights": "layer"}), (2, {"chunks_per_stage": 2, "layout": [2, 0, 2, 1]})],
)
def test_maxima_of_negative_values(stages, options, as_on_an_accelerator):
    layers, x = [Probe(seed) for seed in range(5)], np.random.default_rng(0).normal(size=(12, 4)).astype("f")
    mesh = make_mesh(stage=stages, data=2)
    pipe = pipeline.Pipeline(layers, mean_square, mesh, microbatches=3, max_stats=["peak", "rank"], **options)
    (_, stats), _ = pipe.value_and_grad(pipe.params(), x, None)
    spoilt = np.where(np.arange(12)[:, None] == 7, np.nan, x)
    assert np.isnan(pipe.value_and_grad(pipe.params(), spoilt, None)[0][1]["layers/4/peak"]).all()
    for index, layer in enumerate(layers):
        y = np.asarray(layer.linear(x))
        np.testing.assert_allclose(stats[f"layers/{index}/peak"], np.maximum(x, y).max(0) - 100, rtol=1e-6)
        np.testing.assert_allclose(stats[f"layers/{index}/total"], y.sum(), atol=1e-4)
        assert stats[f"layers/{index}/rank"] == {"of": int(10 * y.max()) - 1000}
        x = y


def test_a_name_that_nothing_sows_is_refused():
    pipe = pipeline.Pipeline([Probe(0)], mean_square, make_mesh(stage=1), microbatches=1, max_stats="peek")
    with pytest.raises(ValueError, match=r"max_stats has 'peek', but .* \['peak', 'rank', 'total'\]"):
        jax.eval_shape(pipe.evaluate, pipe.abstract_stacks()[0], np.ones((2, 4), "f"), None)
