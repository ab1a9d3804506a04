"""Costs, balanced layouts, and the reports that show them."""

import itertools
from xml.etree import ElementTree

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from flax import nnx
from toy_models import make_mesh, mean_square

import pipeline


@hypothesis.settings(max_examples=100)
@hypothesis.given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 4))
def test_no_layout_beats_the_balanced_one(costs, chunks):
    def score(cuts):
        totals = [part.sum() for part in np.split(np.array(costs), cuts)]
        return max(totals), sum(total**2 for total in totals)

    layout = pipeline.balanced_layout(costs, chunks)
    assert (len(layout), sum(layout)) == (chunks, len(costs))
    every_layout = itertools.combinations_with_replacement(range(len(costs) + 1), chunks - 1)
    assert score(np.cumsum(layout)[:-1]) == min(map(score, every_layout))


def test_layer_costs_count_products_and_loops_but_not_a_lookup_table():
    def make_layers():
        rngs = nnx.Rngs(0)
        embed, linear = nnx.Embed(50_000, 512, rngs=rngs), nnx.Linear(512, 512, rngs=rngs)

        def three_times(linear, x):
            return jax.lax.scan(lambda x, _: (linear(x), None), x, length=3)[0]

        conv, head = nnx.Conv(512, 512, 5, rngs=rngs), pipeline.Shared(embed, nnx.Embed.attend)
        return [embed, linear, pipeline.Shared(linear, three_times), conv, head]

    lookup, *costs = pipeline.layer_costs(nnx.eval_shape(make_layers), jax.ShapeDtypeStruct((2, 16), np.int32))
    product = 2 * 32 * 512 * 512
    assert costs == pytest.approx([product, 3 * product, 5 * product, product * 50_000 / 512], rel=0.01)
    assert lookup < 0.01 * product


def uneven_pipeline(**options):
    rngs = nnx.Rngs(0)
    first, *others = (nnx.Linear(4, 4, rngs=rngs) for _ in range(4))
    layers = [first, *others, first]
    return pipeline.Pipeline(layers, mean_square, make_mesh(stage=2), microbatches=3, costs=[1, 1, 1, 1, 4], **options)


def test_the_summary_tells_what_each_stage_holds():
    pipe = uneven_pipeline(layout="balanced")
    assert pipe.layout == [4, 1]
    assert pipe.idle_fraction == pytest.approx(1 / 4)
    assert pipe.idle_fraction < uneven_pipeline().idle_fraction
    held = sum(stack.addressable_shards[0].data.nbytes for stack in pipe.params().values())
    assert held == 4 * (60 + 20)
    assert pipe.summary().splitlines() == [
        "stage  weights   cost  layers",
        "    0       60  50.0%  layers/0 to layers/3",
        "    1        0  50.0%  layers/4",
        "Kinds of layer, each with its own stacks and code: 2",
        "Tied weights, on every stage: 20",
        f"Parameter bytes on a device, with padding: {held}",
        "Idle: 25.0% at 3 microbatches",
    ]


def test_the_picture_is_as_blank_as_the_stages_are_idle():
    pipe = uneven_pipeline(chunks_per_stage=2)
    _, *boxes = ElementTree.fromstring(pipe.schedule_svg()).iterfind("{*}rect")
    assert len(boxes) == 2 * 4 * 3
    starts, widths = (np.array([float(box.get(name)) for box in boxes]) for name in ("x", "width"))
    assert 1 - widths.sum() / (2 * (max(starts + widths) - min(starts))) == pytest.approx(pipe.idle_fraction, abs=0.002)
