"""Edge cases of the two discrete choices that the recorded models, with their wide margins, do not reach."""

import jax.numpy as jnp
import numpy as np

from jaxmuon.models.indexer import select_keys
from jaxmuon.models.moe import update_expert_bias


def test_tied_scores_select_no_more_keys_than_asked():
    causal = np.tri(6, dtype=bool)
    (selected,) = select_keys(jnp.tile(jnp.array([-0.0, 0.0]), (1, 6, 3)), causal[None], 3)
    np.testing.assert_array_equal(selected, causal & (np.arange(6) < 3))


def test_the_expert_bias_compares_loads_exactly():
    for load in np.array([[4, 5, 6], [5, 5, 6], [2**25 - 1, 2**25, 2**25 + 1]]):
        np.testing.assert_array_equal(update_expert_bias(jnp.zeros(3), jnp.array(load), 1), np.sign(load.mean() - load))
