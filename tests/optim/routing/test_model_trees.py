"""Routing reads a leaf's role from its module and its neighbours, in the trees of other libraries' models."""

from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxmuon
from jaxmuon import AdamW, Muon, auto_rules
from jaxmuon.optim import leaves_by_path

RECORDED = {
    name: [line.split() for line in lines]
    for text in (Path(__file__).parents[2] / "fixtures" / "trees.txt").read_text().split("# ")[1:]
    for name, *lines in [text.strip().splitlines()]
}
OUT_IN = Muon(-1, -2)


def abstract(shapes):
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


def rules_of(shapes, **settings):
    return jaxmuon.resolve(auto_rules(**settings), abstract(shapes))


def adamw_matrices(shapes):
    return {path for path, rule in rules_of(shapes).items() if rule == AdamW() and len(shapes[path]) > 1}


@pytest.mark.parametrize("is_boxed", [True, False], ids=["boxed", "unboxed"])
@pytest.mark.parametrize("model", RECORDED)
def test_a_recorded_model_needs_no_rule(model, is_boxed):
    params, expected = {}, {}
    for path, sizes, rule, *names in RECORDED[model]:
        leaf = jax.ShapeDtypeStruct(tuple(map(int, sizes.split("x"))), np.float32)
        axis_names = tuple(name or None for name in names[0].split(",")) if names and is_boxed else None
        params[path] = nn.Partitioned(leaf, axis_names) if axis_names else leaf
        sides = [] if rule == "adamw" else [tuple(map(int, side.split(","))) for side in rule.split(">")]
        expected[path] = Muon(*sides).for_shape(leaf.shape) if sides else AdamW()
    assert leaves_by_path(jaxmuon.resolve(auto_rules(), params)) == expected


ATTENTION = {"q_proj": (64, 64), "k_proj": (16, 64), "v_proj": (16, 64), "o_proj": (64, 64)}
TRANSFORMERS = {"model.embed_tokens.weight": (320, 64), "model.norm.weight": (64,), "lm_head.weight": (320, 64)}
TRANSFORMERS |= {f"model.layers.0.self_attn.{name}.weight": shape for name, shape in ATTENTION.items()}
SWIGLU = {"w1": (224, 64), "w2": (64, 224), "w3": (224, 64)}
ENDS = {"model.embed_tokens.weight", "lm_head.weight"}
# Each model's shapes, and its matrices that are not hidden ones.
PYTORCH = {
    "llama": (
        TRANSFORMERS
        | {f"model.layers.0.mlp.{name}_proj.weight": (224, 64) for name in ("gate", "up")}
        | {"model.layers.0.mlp.down_proj.weight": (64, 224)},
        ENDS,
    ),
    "meta's llama": (
        {"tok_embeddings.weight": (320, 64), "output.weight": (320, 64), "layers.0.ffn_norm.weight": (64,)}
        | {f"layers.0.attention.w{name[0]}.weight": shape for name, shape in ATTENTION.items()}
        | {f"layers.0.feed_forward.{name}.weight": shape for name, shape in SWIGLU.items()},
        {"tok_embeddings.weight", "output.weight"},
    ),
    "mixtral": (
        TRANSFORMERS
        | {"model.layers.0.block_sparse_moe.gate.weight": (8, 64)}
        | {f"model.layers.0.block_sparse_moe.experts.{n}.{x}.weight": SWIGLU[x] for n in range(8) for x in SWIGLU},
        {*ENDS, "model.layers.0.block_sparse_moe.gate.weight"},
    ),
    "mixtral with stacked experts": (
        TRANSFORMERS
        | {"model.layers.0.mlp.gate.weight": (8, 64)}
        | {
            "model.layers.0.mlp.experts.gate_up_proj": (8, 448, 64),
            "model.layers.0.mlp.experts.down_proj": (8, 64, 224),
        },
        {*ENDS, "model.layers.0.mlp.gate.weight"},
    ),
}


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("model", PYTORCH)
def test_pytorchs_matrices_are_read_as_out_in(model, separator):
    shapes, ends = PYTORCH[model]
    rules = rules_of({path.replace(".", separator): shape for path, shape in shapes.items()})
    for path, shape in shapes.items():
        assert rules[path.replace(".", separator)] == (AdamW() if path in ends or len(shape) == 1 else OUT_IN), path


def in_two_blocks(shapes):
    return {f"block_{n}/{path}": shape for n in range(2) for path, shape in shapes.items()}


# Each tree's hidden matrices, and its other leaves.
NEAR_MISSES = {
    "a context as long as the width": (
        in_two_blocks({"fc/weight": (256, 64)}),
        {"embeddings/word/weight": (500, 64), "embeddings/position/weight": (64, 64), "block_0/fc/bias": (256,)},
    ),
    "a table beside the patches": ({}, {"patch_embed/proj/kernel": (64, 64), "patch_embed/pos_embedding": (17, 64)}),
    "a layer as wide as the vocabulary": (
        {"Dense_0/kernel": (64, 256), "Dense_1/kernel": (256, 128)},
        {"Embed_0/embedding": (256, 64)},
    ),
    "a dense embedding": ({"fc/kernel": (64, 256)}, {"obs_embed/kernel": (256, 64)}),
    "lookalikes in blocks": (
        in_two_blocks({"time_emb_proj/kernel": (256, 64), "sa/Head_1/Dense_0/kernel": (64, 16)}),
        {"ClassificationHead_0/Dense_0/kernel": (64, 10)},
    ),
    "experts with biases": (
        {"experts/up/kernel": (8, 64, 256), "experts/down/kernel": (8, 256, 64)},
        {"gate/Dense_0/kernel": (64, 8), "experts/up/bias": (8, 256)},
    ),
    "bare experts": ({"moe/w1": (8, 64, 256)}, {"moe/gate": (64, 8), "moe/b1": (8, 256)}),
    "t5": ({"attn/q/weight": (64, 64)}, {"shared/weight": (500, 64), "attn/relative_attention_bias/weight": (32, 8)}),
    "nanogpt without biases": ({"h/0/mlp/c_fc/weight": (256, 64)}, {"wte/weight": (500, 64)}),
}


@pytest.mark.parametrize("tree", NEAR_MISSES)
def test_a_chance_likeness_of_names_or_widths_misleads_nothing(tree):
    hidden, others = NEAR_MISSES[tree]
    assert {path for path, rule in rules_of(hidden | others).items() if rule != AdamW()} == set(hidden)


def test_paddles_llama_is_read_as_in_out():
    shapes, ends = PYTORCH["llama"]
    rules = rules_of({path: shape if "embed" in path else shape[::-1] for path, shape in shapes.items()})
    assert {rule for path, rule in rules.items() if path not in ends and "norm" not in path} == {Muon()}


def test_equinox_layers_are_known_by_their_classes():
    def make(key):
        def block(key):
            return [eqx.nn.Linear(8, 12, use_bias=False, key=key), eqx.nn.RMSNorm(12, use_bias=False)]

        return [
            eqx.nn.Embedding(50, 8, key=key),
            eqx.nn.Conv1d(8, 16, 3, use_bias=False, key=key),
            eqx.nn.GRUCell(8, 4, use_bias=False, key=key),
            eqx.filter_vmap(block)(jax.random.split(key, 20)),
            eqx.nn.Linear(8, 50, use_bias=False, key=key),
        ]

    rules = leaves_by_path(jaxmuon.resolve(auto_rules(), jax.eval_shape(make, jax.random.key(0))))
    assert rules == {
        "0/weight": AdamW(),
        "1/weight": Muon((-2, -1), -3),
        "2/weight_ih": OUT_IN,
        "2/weight_hh": OUT_IN,
        "3/0/weight": OUT_IN,
        "3/1/weight": AdamW(),
        "4/weight": AdamW(),
    }


def test_a_layout_that_nothing_tells_is_refused_where_it_would_change_the_step():
    params = abstract({"mix/weight": (8, 4)})
    for options in {}, {"scaling": "rms", "rules": auto_rules(normuon=True)}:
        with pytest.raises(ValueError, match=r'auto_rules\(layout="out_in"\)'):
            jaxmuon.describe(params, **options)
    assert "8x4" in jaxmuon.describe(params, scaling="rms")
    assert "4x8" in jaxmuon.describe(params, rules=auto_rules(layout="out_in"))
    assert rules_of({"mix/weight": (4, 4)}) == {"mix/weight": Muon()}
    assert rules_of({"mix/weight": (8, 4), "fc/weight": (4, 6), "fc/bias": (4,)})["mix/weight"] == OUT_IN


def kernels(**shapes):
    return {f"{name.replace('__', '/')}/kernel": shape for name, shape in shapes.items()}


TABLE = {"tok/embedding": (64, 16)}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (
            kernels(embedder__Dense_0=(3, 16), embedder__Dense_1=(16, 32), embedder__Dense_2=(32, 16)),
            "embedder/Dense_0",
        ),
        (kernels(head__dense=(16, 16), head__out=(16, 2), pre_logits=(16, 16)), "head/out"),
        (kernels(patch_embed__proj=(4, 4, 3, 16)), "patch_embed/proj"),
        (kernels(Head_0__key=(16, 4), Head_0__query=(16, 4)), ""),
        (TABLE | kernels(final__Dense_0=(16, 64), mix=(16, 16)), "tok final/Dense_0"),
        (TABLE | kernels(b__Dense_0=(16, 64), b__Dense_1=(64, 16), Dense_0=(16, 64)), "tok Dense_0"),
        (TABLE | kernels(fc1=(16, 64), fc2=(64, 16), output=(16, 64)), "tok output"),
        (TABLE | kernels(attn__kv=(16, 64), b_0__in=(16, 64), b_1__in=(16, 64)), "tok"),
        ({"pos_embed": (64, 16)} | kernels(fused=(16, 64)), "pos_embed"),
        (kernels(gate=(16, 8), up=(16, 8), down=(8, 16), experts__up=(8, 16, 8)), ""),
        (kernels(gate=(16, 2), Expert_0__Dense_0=(16, 8), Expert_1__Dense_0=(16, 8)), "gate"),
        (
            kernels(blocks__gate=(3, 16, 4), blocks__experts=(3, 4, 16, 8)) | {"blocks/gain": (3, 16)},
            "blocks/gate blocks",
        ),
        (kernels(moe__gate=(16, 4)), "moe/gate"),
        (kernels(blocks__up=(3, 16, 32)) | {"blocks/alpha": (3, 16)}, "blocks"),
    ],
)
def test_only_these_layers_are_no_hidden_matrices(shapes, expected):
    assert {path.rpartition("/")[0] or path for path in adamw_matrices(shapes)} == set(expected.split())


def test_a_head_that_nothing_tells_from_a_hidden_layer_is_refused():
    with pytest.raises(ValueError, match=r"Dense_2/kernel.*the output layer for 64 tokens"):
        rules_of(TABLE | kernels(Dense_0=(16, 64), Dense_1=(64, 16), Dense_2=(16, 64)))


def test_exclude_alone_says_what_is_no_hidden_matrix():
    rules = rules_of(TABLE | kernels(output=(16, 64), lm_head=(16, 64), own__mix=(16, 16)), exclude=["OWN"])
    assert {path for path, rule in rules.items() if rule == Muon()} == {"output/kernel", "lm_head/kernel"}


@pytest.mark.parametrize("name", ["attn/wkv_b/kernel", "attn/wkv_b", "attn/q_proj/w"])
def test_a_projection_beside_a_plain_matrix_has_heads_and_is_no_stack(name):
    assert rules_of({name: (32, 16, 24), "attn/wkv_a/kernel": (64, 40)})[name] == Muon(-3, (-2, -1))
    with pytest.raises(ValueError, match="axis for heads"):
        rules_of({name: (32, 16, 24)})
