import functools

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P
from toy_models import make_mesh, mean_square

import pipeline
from pipeline.stacks.jaxprs import equations

KEY = jax.random.key(3)


def make_layers(key, width=4, count=3):
    rngs = nnx.Rngs(key)
    tied, *others = (nnx.Linear(width, width, use_bias=False, rngs=rngs) for _ in range(count + 1))
    others[0].offset = nnx.Variable(jax.random.normal(rngs(), (width,)))
    return [tied, *others, nnx.Dropout(0.5, rngs=rngs), jax.nn.relu, tied]


def abstract_pipeline(mesh, make=make_layers, **options):
    return pipeline.Pipeline(pipeline.abstract_layers(make, KEY), mean_square, mesh, microbatches=1, **options)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"stage": 3}, {"chunks_per_stage": 2}),
        ({"stage": 2, "x": 2, "y": 2, "axis_type": AxisType.Explicit}, {"specs": {"*/kernel": P(None, ("y", "x"))}}),
    ],
)
def test_every_layout_gets_the_plain_models_values(axes, options):
    pipe = abstract_pipeline(make_mesh(**axes), **options)
    concrete = pipeline.Pipeline(make_layers(KEY), mean_square, make_mesh(**axes), microbatches=1, **options)
    params = pipe.init(make_layers, KEY)
    expected = concrete.params(), concrete.state()
    chex.assert_trees_all_close((params, pipe.init_state(make_layers, KEY)), expected, atol=1e-6)
    assert all(stack.sharding == pipe.shardings[name] for name, stack in params.items())


def test_no_device_ever_holds_the_whole_model():
    make = functools.partial(make_layers, width=1024, count=22)
    pipe = abstract_pipeline(make_mesh(stage=8), make)
    memory = jax.jit(functools.partial(pipe.init, make)).lower(KEY).compile().memory_analysis()
    matrices = np.array([memory.output_size_in_bytes, memory.temp_size_in_bytes]) / (4 * 1024**2)
    assert round(matrices[0]) == 4 + 1 + 1  # The fullest stage's slots, the layer that has state, and the tied one.
    assert matrices[1] < 23 / 2


def test_layers_that_differ_from_the_pipelines_are_refused():
    pipe = abstract_pipeline(make_mesh(stage=2))
    with pytest.raises(ValueError, match=r"layers/0/kernel is float32\[6, 6\], not float32\[4, 4\]"):
        pipe.init(functools.partial(make_layers, width=6), KEY)
    with pytest.raises(ValueError, match=r"layers/6/kernel is float32\[4, 4\], not absent"):
        pipe.init(lambda key: [*make_layers(key)[:-1], make_layers(key)[0]], KEY)


def test_a_mapping_keeps_its_order_and_one_that_lost_it_is_refused():
    def make(key):
        return dict(zip("zma", make_layers(key), strict=False))

    assert list(pipeline.abstract_layers(make, KEY)) == ["z", "m", "a"]
    pipe = pipeline.Pipeline(nnx.eval_shape(make, KEY), mean_square, make_mesh(stage=2), microbatches=1)
    with pytest.raises(ValueError, match="sorts a dict's keys"):
        pipe.init(make, KEY)


def test_sharding_annotations_do_not_get_in_the_way():
    def make(key):
        return [
            nnx.Linear(4, 4, kernel_init=nnx.with_partitioning(nnx.initializers.ones, (None, "x")), rngs=nnx.Rngs(key))
        ]

    with jax.set_mesh(mesh := make_mesh(stage=1, x=2)):
        assert abstract_pipeline(mesh, make, batch_axes="x").init(make, KEY)["stack0/kernel"].sum() == 16


NORMAL = jax.nn.initializers.normal(0.5)


def never_called(key):
    raise AssertionError("make_layers was traced.")


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"stage": 3, "data": 2}, {"shard_weights": True}),
        ({"stage": 2, "x": 2, "axis_type": AxisType.Explicit}, {"specs": {"*/kernel": P(None, "x")}}),
    ],
)
def test_initializers_give_what_they_give_when_called_directly(axes, options, outer):
    make = functools.partial(make_layers, count=11)  # So that paths do not sort as strings do.
    pipe = abstract_pipeline(make_mesh(**axes), make, **options)
    initializers = dict.fromkeys(pipe.places, NORMAL)
    params, state = (
        outer(functools.partial(init, never_called, initializers=initializers))(KEY)
        for init in (pipe.init, pipe.init_state)
    )
    shapes, structure = jax.tree.flatten(pipe.abstract_params())
    state_key, *keys = jax.random.split(KEY, len(shapes) + 1)
    plain = structure.unflatten(NORMAL(key, leaf.shape, leaf.dtype) for key, leaf in zip(keys, shapes, strict=True))
    chex.assert_trees_all_close(jax.device_get(params), jax.device_get(pipe.stack(plain)), rtol=1e-6)  # And padding.
    (offset,) = jax.tree.leaves(pipe.unstack(state))
    np.testing.assert_allclose(offset, NORMAL(jax.random.split(state_key)[1], (4,)), rtol=1e-6)
    assert all(stack.sharding.is_equivalent_to(pipe.shardings[name], stack.ndim) for name, stack in params.items())


def test_variables_without_an_initializer_come_from_the_layers():
    pipe = abstract_pipeline(make_mesh(stage=2))
    ones = {"layers/0/kernel": jax.nn.initializers.ones}
    params = jax.jit(functools.partial(pipe.init, make_layers, initializers=ones))(KEY)
    from_layers = pipe.init(make_layers, jax.random.fold_in(KEY, 2**31 - 1))
    chex.assert_trees_all_close(params, from_layers | {"tied/layers/0/kernel": np.ones((4, 4))})


def test_the_layers_and_the_initializers_draw_different_numbers():
    def make(key):
        rngs = nnx.Rngs(key)
        return [nnx.Linear(4, width, kernel_init=NORMAL, use_bias=False, rngs=rngs) for width in (1, 2, 3)]

    pipe = abstract_pipeline(make_mesh(stage=1), make)
    params = pipe.init(make, KEY, initializers={"layers/0/kernel": NORMAL})
    assert len(np.unique(np.concatenate([x.ravel() for x in params.values()]))) == 24


def test_the_program_of_initializers_does_not_grow_with_depth():
    def length(count):
        pipe = abstract_pipeline(AbstractMesh((2,), ("stage",)), functools.partial(make_layers, count=count))
        init = functools.partial(pipe.init, never_called, initializers=dict.fromkeys(pipe.places, NORMAL))
        return len(list(equations(jax.make_jaxpr(init)(KEY).jaxpr)))

    assert length(6) == length(24)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_initializers_draw_only_a_devices_own_shards(axis_type):
    pipe = abstract_pipeline(make_mesh(axis_type, stage=8), functools.partial(make_layers, width=256, count=60))
    init = functools.partial(pipe.init, never_called, initializers=dict.fromkeys(pipe.places, NORMAL))
    assert "[64,256,256]" not in jax.jit(init).lower(KEY).compile().as_text()


@pytest.mark.parametrize(
    ("initializers", "message"),
    [
        ({"layers/9/kernel": NORMAL}, "'layers/9/kernel', which is not a variable"),
        ({"layers/2/kernel": NORMAL}, "layers/2/kernel and layers/3/kernel share a stack"),
        ({"layers/2/kernel": NORMAL, "layers/3/kernel": jax.nn.initializers.ones}, "must be equal"),
        ({"layers/0/kernel": lambda key, shape, dtype: np.ones(4)}, r"gives \(4,\), not \(4, 4\)"),
    ],
)
def test_bad_initializers_are_named(initializers, message):
    with pytest.raises(ValueError, match=message):
        abstract_pipeline(make_mesh(stage=2)).init(make_layers, KEY, initializers=initializers)
