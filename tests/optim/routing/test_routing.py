"""What `auto_rules` gives each leaf. The trees are those of well-known models, with their names and small sizes."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmuon
from jaxmuon import AdamW, Muon, auto_rules, by_path

CONV, INTO_HEADS, FROM_HEADS = Muon((-4, -3, -2)), Muon(-3, (-2, -1)), Muon((-3, -2))
HEADS_FIRST, OUT_IN, CONV_OUT_IN = Muon(-2, (-3, -1)), Muon(-1, -2), Muon((-3, -2, -1), -4)
BLOCK = "encoderblock_0/MultiHeadDotProductAttention_0"

# For each model, any rules that it is given, and each leaf's shape and rule.
MODELS = {
    "resnet": (
        by_path({"conv_init/*": AdamW()}),
        {
            "conv_init/kernel": ((7, 7, 3, 8), AdamW()),
            "BottleneckResNetBlock_0/Conv_0/kernel": ((1, 1, 8, 8), CONV),
            "BottleneckResNetBlock_0/Conv_1/kernel": ((3, 3, 8, 8), CONV),
            "BottleneckResNetBlock_0/conv_proj/kernel": ((1, 1, 8, 32), CONV),
            "BottleneckResNetBlock_0/BatchNorm_0/scale": ((8,), AdamW()),
            "Dense_0/kernel": ((32, 10), AdamW()),
        },
    ),
    "lm1b": (
        None,
        {
            "decoder/Embed_0/embedding": ((50, 8), AdamW()),
            "decoder/encoderdecoderblock_0/MlpBlock_0/Dense_0/kernel": ((8, 32), Muon()),
            "decoder/encoderdecoderblock_0/MultiHeadDotProductAttention_0/key/kernel": ((8, 2, 4), INTO_HEADS),
            "decoder/encoderdecoderblock_0/MultiHeadDotProductAttention_0/out/kernel": ((2, 4, 8), FROM_HEADS),
            "decoder/logitdense/kernel": ((8, 50), AdamW()),
        },
    ),
    "gemma": (
        None,
        {
            "embedder/embedding": ((50, 12), AdamW()),
            "layers/0/attn/q_einsum/kernel": ((4, 12, 8), HEADS_FIRST),
            "layers/0/attn/kv_einsum/kernel": ((2, 2, 12, 8), HEADS_FIRST),
            "layers/1/attn/qkv_einsum/w": ((3, 4, 12, 8), HEADS_FIRST),
            "layers/0/attn/attn_vec_einsum/kernel": ((4, 8, 12), FROM_HEADS),
            "layers/0/mlp/gate_proj/kernel": ((12, 48), Muon()),
            "layers/1/mlp/gating_einsum": ((2, 12, 48), Muon()),
        },
    ),
    "vit": (
        None,
        {
            "cls": ((1, 1, 8), AdamW()),
            "embedding/kernel": ((16, 16, 3, 8), AdamW()),
            "Transformer/posembed_input/pos_embedding": ((1, 5, 8), AdamW()),
            f"Transformer/{BLOCK}/query/kernel": ((8, 2, 4), INTO_HEADS),
            f"Transformer/{BLOCK}/query/bias": ((2, 4), AdamW()),
            "head/kernel": ((8, 10), AdamW()),
        },
    ),
    "equinox": (
        by_path({"layers/8/*": AdamW(), "*": auto_rules(layout="out_in")}),
        {
            "layers/0/weight": ((16, 3, 3, 3), CONV_OUT_IN),
            "layers/0/bias": ((16, 1, 1), AdamW()),
            "layers/2/weight": ((16, 1, 3, 3), AdamW()),
            "layers/3/weight": ((16, 8, 3), Muon((-2, -1), -3)),
            "layers/3/bias": ((16, 1), AdamW()),
            "layers/6/weight": ((32, 48), OUT_IN),
            "layers/8/weight": ((10, 32), AdamW()),
            "stacked/linear/weight": ((3, 8, 8), OUT_IN),
            "stacked/linear/bias": ((3, 8), AdamW()),
            "stacked/norm/weight": ((3, 8), AdamW()),
        },
    ),
    "convolutions and vectors": (
        None,
        {
            "conv1d/kernel": ((5, 8, 16), Muon((-3, -2))),
            "conv1d/bias": ((16,), AdamW()),
            "Conv_0/kernel": ((1, 7, 8, 16), CONV),
            "Conv_0/bias": ((16,), AdamW()),
            "mixer/kernel": ((7, 7, 1, 16), AdamW()),
            "converter/kernel": ((3, 8, 8), Muon()),
            "gamma": ((8, 1, 1), AdamW()),
            "query_vector": ((1, 8), AdamW()),
            "register_tokens": ((1, 4, 8), AdamW()),
            "value/kernel": ((8, 1), Muon()),
            "rank_one/lora_b": ((1, 8), Muon()),
            "experts/down/kernel": ((256, 8, 64), Muon()),
        },
    ),
    "attention": (
        None,
        {
            "attn/query/kernel": ((8, 2, 4), INTO_HEADS),
            "attn/key/kernel": ((8, 1, 4), INTO_HEADS),
            "attn/out/kernel": ((2, 4, 8), FROM_HEADS),
            "wide/q_proj/kernel": ((8, 6, 4), INTO_HEADS),
            "wide/o_proj/kernel": ((6, 4, 8), FROM_HEADS),
            "scanned/q_proj/kernel": ((3, 8, 4), Muon()),
            "scanned/lora_b/kernel": ((32, 2, 8), Muon()),
            "scanned/o_proj/kernel": ((3, 4, 8), Muon()),
        },
    ),
}


def abstract(shapes):
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


@pytest.mark.parametrize("model", MODELS)
def test_a_model_gets_these_rules(model):
    rules, leaves = MODELS[model]
    params = abstract({path: shape for path, (shape, _) in leaves.items()})
    assert jaxmuon.resolve(rules or auto_rules(), params) == {path: rule for path, (_, rule) in leaves.items()}


@pytest.mark.parametrize("model", MODELS)
def test_part_of_a_model_gets_the_same_rules_or_is_refused(model):
    auto, leaves = auto_rules(layout="out_in" if model == "equinox" else "in_out"), MODELS[model][1]
    params = abstract({path: shape for path, (shape, _) in leaves.items()})
    whole, refused = jaxmuon.resolve(auto, params), set()
    for paths in itertools.combinations_with_replacement(params, 2):
        try:
            part = jaxmuon.resolve(auto, {path: params[path] for path in paths})
        except ValueError:
            refused |= set(paths) if len(set(paths)) == 1 else set()
        else:
            # Only the blocks before it tell a ResNet's head from a hidden layer.
            assert all(part[path] == whole[path] for path in paths if path != "Dense_0/kernel")
    needs_neighbours = {"layers/3/weight", "stacked/linear/weight", "Conv_0/kernel", "scanned/o_proj/kernel"}
    assert refused == {path for path in params if path in needs_neighbours or path.startswith("wide/")}


def test_one_error_names_every_unclear_leaf_with_rules_that_work():
    shapes = {f"layers/{n}/mix[0]/kernel": (3, 3, 8, 8) for n in range(3)} | {"layers/3/mix[0]/kernel": (8, 8)}
    shapes |= {f"blocks/{n}/experts": (2, 4, 8, 8) for n in range(2)} | {"second/kernel": (64, 3, 8)}
    shapes |= {
        "conv_or_stack/weight": (16, 8, 3),
        "per_head/kernel": (64, 1, 8),
        "scanned_conv/kernel": (2, 3, 3, 8, 8),
    }
    with pytest.raises(ValueError, match="Cannot tell how to read") as error:
        jaxmuon.muon(0.1).init(abstract(shapes))
    summary, advice = str(error.value).split("\nrules=")
    assert [path for path in shapes if path not in summary] == ["layers/3/mix[0]/kernel"]
    assert "'blocks/*/experts'" in advice
    rules = jaxmuon.resolve(eval(advice, vars(jaxmuon).copy()), abstract(shapes))
    assert [rules[f"layers/{n}/mix[0]/kernel"] for n in range(4)] == [CONV, CONV, CONV, Muon()]
    assert (rules["blocks/1/experts"], rules["conv_or_stack/weight"]) == (Muon(), Muon((-2, -1), -3))


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("Dense_0/kernel", (10, 2, 64)),
        ("GraphConv_0/kernel", (4, 64, 64)),
        ("Conv1D_0/kernel", (12, 64, 192)),
        ("gates/weight", (8, 64, 4)),
        ("mlp/out/kernel", (4, 64, 256)),
    ],
)
def test_what_only_may_be_a_stack_is_refused_unless_its_bias_tells(path, shape):
    with pytest.raises(ValueError, match=f"Cannot tell how to read {path}"):
        jaxmuon.resolve(auto_rules(), abstract({path: shape}))
    with_bias = abstract({path: shape, f"{path.rpartition('/')[0]}/bias": (shape[0], shape[2])})
    assert jaxmuon.resolve(auto_rules(), with_bias)[path] == Muon()


def test_attention_that_is_scanned_second_without_names_is_refused_with_its_axes():
    shapes = {"attention/query/kernel": (32, 4, 4, 8), "attention/out/kernel": (4, 4, 8, 32)}
    with pytest.raises(ValueError, match=r"out/kernel': Muon\(in_axes=\(0, 2\)\)"):
        jaxmuon.resolve(auto_rules(), abstract(shapes))


@pytest.mark.parametrize(
    ("path", "names", "rule"),
    [
        ("wi/kernel", ("embed", "layers", "mlp"), Muon(-3, -1)),
        ("wi/kernel", (None, None, "layer"), Muon(-3, -2)),
        ("experts/wi", ("exp", "moe_layers", "embed", "mlp"), Muon()),
        ("norm/gain", ("embed", "layers"), AdamW()),
        ("conv/kernel", ("layers", None, None, None, None), CONV),
        ("q/kernel", ("embed", "layers", "q_heads", "kv"), Muon(-4, (-2, -1))),
        ("o/kernel", ("heads", "layers", "kv", "embed"), Muon((-4, -2), -1)),
        ("dense/kernel", ("embed", "hidden_layer"), Muon()),
    ],
)
def test_declared_axes(path, names, rule):
    leaf = jax.ShapeDtypeStruct((4,) * len(names), np.float32)
    for box in nn.Partitioned(leaf, names), nnx.Param(leaf, out_sharding=names, eager_sharding=False):
        assert jax.tree.leaves(jaxmuon.resolve(auto_rules(), {path: box})) == [rule]


@pytest.mark.parametrize("muon", [jaxmuon.muon, optax.inject_hyperparams(jaxmuon.muon)], ids=["plain", "injected"])
def test_declared_axes_hold_though_nnx_unboxes_for_the_update(muon):
    kernel = nnx.Param(jnp.zeros((2, 3, 2)), out_sharding=(None, "layers", None), eager_sharding=False)
    model = nnx.Dict(kernel=kernel)
    optimizer = nnx.Optimizer(model, muon(1.0, scale=1.0), wrt=nnx.Param)
    identities = np.stack([np.eye(2, dtype=np.float32)] * 3, 1)
    optimizer.update(model, jax.tree.map(lambda _: identities, nnx.state(model)))
    np.testing.assert_allclose(model.kernel[...], -1.1081 * identities, atol=1e-4)


@pytest.mark.parametrize("then", [Muon(), Muon(normuon=True), jaxmuon.Frozen()], ids=str)
def test_a_state_from_other_rules_says_which_keep_it(then):
    params = abstract({"cls": (1, 2, 4), "logitdense/kernel": (4, 8), "w": (4, 4)})
    state = jax.eval_shape(jaxmuon.muon(0.1, rules=by_path({"cls": then, "logit*": Muon()})).init, params)
    with pytest.raises(ValueError, match=r"cls is now AdamW\(\)") as error:
        jax.eval_shape(jaxmuon.muon(0.1).update, params, state, params)
    assert f"rules=by_path({{'cls': {then}, 'logitdense/kernel': Muon()}})" in str(error.value)


def test_normuon_for_every_matrix():
    rules = jaxmuon.resolve(auto_rules(normuon=True), abstract({"conv/kernel": (3, 3, 2, 2), "embed": (4, 2)}))
    assert rules == {"conv/kernel": Muon((-4, -3, -2), normuon=True), "embed": AdamW()}


@pytest.mark.usefixtures("no_type_checks")
def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="layout must be 'in_out' or 'out_in'"):
        auto_rules(layout="equinox")
