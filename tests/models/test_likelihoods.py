"""Likelihoods through prefix trees, against the plain model on each sequence alone."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxmuon.models import load_pretrained
from jaxmuon.models.generation import Continuation, likelihoods
from jaxmuon.models.generation.likelihoods import _alone, _trees


@pytest.fixture
def continuations():
    """Of few kinds of token, so that many share beginnings, or are the beginning of another."""
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(2, 40, 60), 300, 300]
    return [Continuation(tuple(rng.integers(3, size=n).tolist()), int(rng.integers(1, n))) for n in lengths]


@pytest.mark.parametrize("case", ["mistral", pytest.param("glm5_2", marks=pytest.mark.slow)])
def test_each_continuation_scores_as_it_would_alone(case, continuations, data_dir):
    model = load_pretrained(data_dir / "families" / case)
    for block in model.layers:
        block.self_attn.sliding_window = 9
    padded = np.array([np.pad(x.tokens, (0, 300 - len(x.tokens))) for x in continuations])
    log_probs = np.asarray(nnx.jit(lambda model: jax.nn.log_softmax(model(padded)))(model))
    continuations.append(Continuation((*continuations[0].tokens[:1], int(log_probs[0, 0].argmax())), 1))
    got = dict(likelihoods(model, continuations))
    assert got.pop(len(padded)).is_greedy
    for number, (log_prob, is_greedy) in got.items():
        tokens, scored = continuations[number]
        places = np.arange(len(tokens) - scored, len(tokens))
        own = log_probs[number, places - 1]
        assert log_prob == pytest.approx(own[np.arange(scored), padded[number, places]].sum(), rel=1e-4)
        assert is_greedy == (own.argmax(1) == padded[number, places]).all()
    assert len(got) == len(padded)
    assert _alone(model, continuations[0]).log_prob == pytest.approx(got[0].log_prob, rel=1e-4)


def test_a_shared_beginning_is_computed_once():
    examples = tuple(range(1000))
    (tree,) = _trees([Continuation((*examples, question, answer), 1) for question in range(9) for answer in range(4)])
    assert (len(tree.tokens), len(tree.scored)) == (1009, 36)
