"""Edge cases of the two discrete choices that the recorded models, with their wide margins, do not reach."""

import jax.numpy as jnp
import numpy as np

from jaxmuon.models.attention import select_keys
from jaxmuon.models.moe import update_expert_bias


def test_tied_scores_select_no_more_keys_than_asked():
    (selected,) = select_keys(jnp.zeros((1, 6, 6)), 3)
    assert selected.sum(-1).tolist() == [1, 2, 3, 3, 3, 3]
    assert not np.triu(selected, 1).any()


def test_the_expert_bias_compares_loads_exactly():
    for load in np.array([[4, 5, 6], [5, 5, 6], [2**25 - 1, 2**25, 2**25 + 1]]):
        np.testing.assert_array_equal(update_expert_bias(jnp.zeros(3), jnp.array(load), 1), np.sign(load.mean() - load))
