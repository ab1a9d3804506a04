"""Layers that read a weight inside its stack and add to its gradient there, against the sequential model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toy_models import WIDTH, assert_matches, make_mesh, mean_square, sequential

import pipeline

X = np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)


@jax.custom_vjp
def multiply_in_stack(x, stack, slot, sink):
    return x @ stack.reshape(-1, WIDTH, WIDTH)[slot], sink


def backward(saved, cotangents):
    (x, stack, slot), (d_y, total) = saved, cotangents
    if total is not None:
        total = total.reshape(-1, WIDTH, WIDTH).at[slot].add(x.T @ d_y).reshape(total.shape)
    return d_y @ stack.reshape(-1, WIDTH, WIDTH)[slot].T, None, None, total


multiply_in_stack.defvjp(lambda *arguments: (multiply_in_stack(*arguments), arguments[:3]), backward)


class Layer(nnx.Module):
    seen = set()  # noqa: RUF012

    def __init__(self, seed):
        self.matrix = nnx.Param(jax.random.normal(jax.random.key(seed), (WIDTH, WIDTH)) / 3)
        self.gain = nnx.Param(jnp.ones(WIDTH))

    def __call__(self, x):
        value = self.matrix.get_value()
        Layer.seen.add(isinstance(value, pipeline.InStack))
        if not isinstance(value, pipeline.InStack):
            return self.gain * jnp.tanh(x @ value)
        stack = value.stack if value.prepared is None else -value.prepared
        y, value.sink = multiply_in_stack(x, stack, value.slot, value.sink)
        return self.gain * jnp.tanh(y)


def model():
    """Three layers in a stack, with a slot of padding on two stages, and one that is tied."""
    tied = Layer(0)
    return [tied, Layer(1), Layer(2), Layer(3), tied]


def in_place(layers, mesh, **options):
    Layer.seen.clear()
    paths = [f"layers/{n}/matrix" for n in range(4)]
    return pipeline.Pipeline(layers, mean_square, mesh, microbatches=2, in_place=paths, **options)


@pytest.mark.parametrize(
    ("stages", "options"),
    [(1, {"shard_weights": True}), (2, {"policy": jax.checkpoint_policies.everything_saveable})],
    ids=["unrolled", "scheduled"],
)
def test_the_gradients_are_the_sequential_models(stages, options, as_on_an_accelerator):
    expected = sequential(model(), mean_square, X, None)
    pipe = in_place(model(), make_mesh(stage=stages, data=2), **options)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), X, None)
    assert Layer.seen == {True}
    assert_matches(pipe, loss, grads, expected)

    frozen = pipe.places["layers/1/matrix"].stack
    _, rest = pipe.value_and_grad(pipe.params(), X, None, frozen=[frozen])
    chex.assert_trees_all_close(rest, grads | {frozen: jnp.zeros_like(grads[frozen])}, atol=1e-7)


def test_a_stack_is_prepared_once_a_step():
    prepare = {f"layers/{n}/matrix": lambda stack: -jnp.arcsinh(jnp.sinh(stack)) for n in range(4)}
    pipe = in_place(model(), make_mesh(stage=2), prepare=prepare)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), X, None)
    assert_matches(pipe, loss, grads, sequential(model(), mean_square, X, None))
    program = str(jax.make_jaxpr(lambda params: pipe.value_and_grad(params, X, None))(pipe.params()))
    assert program.count("asinh") == 2  # The stack and the tied one.
    assert program.rindex("asinh") < program.index("scan[")


def test_no_stack_is_saved_or_counted_as_working_memory():
    pipe = in_place(model(), make_mesh(stage=2), policy=jax.checkpoint_policies.everything_saveable)
    rows = np.ones((2, WIDTH), np.float32)
    _, layer, *_ = pipe.profile(pipe.abstract_stacks()[0], rows, None).layers
    one_matrix = 4 * WIDTH * WIDTH
    assert layer.weights == 4 * WIDTH
    assert 0 < layer.residuals < one_matrix
    assert 0 < layer.working < 3 * one_matrix  # The stack's gradient would be two more.


def test_under_fsdp_a_layer_gets_its_gathered_array():
    pipe = in_place(model(), make_mesh(stage=2, data=2), shard_weights="layer")
    jax.eval_shape(pipe.value_and_grad, pipe.abstract_stacks()[0], X, None)
    assert Layer.seen == {False}


@pytest.mark.parametrize(
    ("paths", "message"), [(["layers/9/matrix"], "not the path of a variable"), (["layers/1/matrix"], "add 'layers/2")]
)
def test_a_wrong_path_is_named(paths, message):
    with pytest.raises(ValueError, match=message):
        pipeline.Pipeline(model(), mean_square, make_mesh(stage=2), microbatches=1, in_place=paths)
