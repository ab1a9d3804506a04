"""An edge case that the recorded models, with their small loads, do not reach."""

import jax.numpy as jnp
import numpy as np

from jaxmuon.models.layers.experts.moe import update_expert_bias


def test_the_expert_bias_compares_loads_exactly():
    for load in np.array([[4, 5, 6], [5, 5, 6], [2**25 - 1, 2**25, 2**25 + 1]]):
        np.testing.assert_array_equal(update_expert_bias(jnp.zeros(3), jnp.array(load), 1), np.sign(load.mean() - load))
