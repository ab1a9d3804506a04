import jax
import numpy as np
import optax
import pytest
from flax import nnx
from toy_models import TARGETS, TOKENS, cross_entropy, language_model, make_mesh

import jaxmuon
import pipeline

RULES = jaxmuon.by_path({"*/up/kernel": jaxmuon.Muon(split=jaxmuon.Split(1, 3))})
RATIOS = jaxmuon.by_path({"layers/3/*": 0.5, "layers/4/down/*": 0.0, "layers/0/*": 2.0})


def train(params, grad_fn, **options):
    tx = optax.chain(jaxmuon.clip_by_global_norm(0.1), jaxmuon.muon(0.05, adam_eps=1e-3, **options))

    @jax.jit
    def three_steps(params):
        def step(_, carry):
            updates, state = tx.update(grad_fn(carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 3, step, (params, tx.init(params)))[0]

    return three_steps(params)


@pytest.mark.slow
def test_muon_on_the_stacks_equals_muon_on_the_plain_model_and_padding_stays_zero():
    embed, *blocks = language_model()[:6]
    layers = [embed, *blocks, pipeline.Shared(embed, nnx.Embed.attend)]
    graphdef, start = nnx.split(nnx.Sequential(*layers))
    plain_grad = jax.grad(lambda params: cross_entropy(nnx.merge(graphdef, params)(TOKENS), TARGETS))
    expected = train(start, plain_grad, rules=RULES, lr_ratio=RATIOS)

    pipe = pipeline.Pipeline(layers, cross_entropy, make_mesh(stage=3, data=2), microbatches=2)
    trained = train(
        pipe.params(),
        lambda params: pipe.value_and_grad(params, TOKENS, TARGETS)[1],
        rules=pipe.stack_options(jaxmuon.resolve(RULES, pipe.abstract_params())),
        lr_ratio=pipe.stack_options(jaxmuon.resolve(RATIOS, pipe.abstract_params())),
        shardings=pipe.shardings,
    )
    for got, wanted, old in zip(
        *map(jax.tree.leaves, jax.device_get((pipe.unstack(trained), expected, start))), strict=True
    ):
        assert np.linalg.norm(got - wanted) <= 1e-3 * np.linalg.norm(wanted - old)
    assert sum(stack.size for stack in trained.values()) > sum(leaf.size for leaf in jax.tree.leaves(start))
    np.testing.assert_equal(*jax.device_get((trained, pipe.stack(pipe.unstack(trained)))))
