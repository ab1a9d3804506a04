import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmuon
from jaxmuon import AdamW, Muon, NewtonSchulz, Split, by_path

PARAMS = {"embed": {"embedding": np.ones((4, 2))}, "layers": [{"w": np.ones((2, 12))}, {"w": np.ones((2, 12))}]}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (0.5, [0.5, 0.5, 0.5]),
        ({"embed": 0, "layers": 2}, [0, 2, 2]),
        (lambda params: jax.tree.map(len, params), [4, 2, 2]),
        (by_path({"layers/1/*": 0.5, "layers/*": 2}), [7, 2, 0.5]),
    ],
)
def test_forms_of_an_option(option, expected):
    assert jax.tree.leaves(jaxmuon.resolve(option, PARAMS, default=7)) == expected


def test_rules_that_no_glob_sets_are_automatic():
    rules = jaxmuon.resolve(by_path({"layers/0/w": AdamW()}), PARAMS)
    assert jax.tree.leaves(rules) == [AdamW(), AdamW(), Muon()]


def test_auto_rules_read_names_and_not_only_ranks():
    shapes = {
        "Embed_0/embedding": ((9, 8), AdamW()),
        "scanned/norm/scale": ((3, 8), AdamW()),
        "scanned/mlp/gate_proj/kernel": ((3, 8, 16), Muon()),
        "scanned/query/kernel": ((3, 8, 8), Muon()),
        "scanned/out/kernel": ((3, 8, 8), Muon()),
        "MultiHeadDotProductAttention_0/query/kernel": ((8, 2, 4), Muon(-3, (-2, -1))),
        "MultiHeadDotProductAttention_0/out/kernel": ((2, 4, 8), Muon((-3, -2), -1)),
        "mlp/router/kernel": ((8, 4), AdamW()),
        "head/kernel": ((8, 9), AdamW()),
    }
    params = {path: np.ones(shape) for path, (shape, _) in shapes.items()}
    assert jaxmuon.resolve(jaxmuon.auto_rules(), params) == {path: rule for path, (_, rule) in shapes.items()}


@pytest.mark.parametrize("form", ["globs", "plain tree", "boxed tree"])
def test_nnx_optimizer_matches_the_same_paths_at_init_and_update(form):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    boxed = jax.tree.map(lambda leaf: leaf.ndim == 1, nnx.state(model))
    ratios = {"globs": by_path({"kernel": 0}), "plain tree": {"kernel": 0, "bias": 1}, "boxed tree": boxed}[form]
    kernel = np.array(model.kernel[...])
    optimizer = nnx.Optimizer(model, jaxmuon.muon(0.1, lr_ratio=ratios), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(np.ones(2)).sum())(model))
    np.testing.assert_array_equal(model.kernel[...], kernel)
    np.testing.assert_allclose(model.bias[...], -0.1, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_ratio": by_path({"layer/0/*": 0})}, r"'layer/0/\*', which matches no parameter.*'layers/0/\*'"),
        ({"lr_ratio": {"embed": 0}}, "lr_ratio has no entry for layers/0/w"),
        ({"lr_ratio": {"embed": 0, "layers": 1, "head": 1}}, "entry for head, which is no parameter"),
        ({"lr_ratio": -1}, "lr_ratio of embed/embedding"),
        ({"lr_ratio": float("nan")}, "lr_ratio of embed/embedding"),
        ({"lr_ratio": by_path({"layers/*": np.ones(12)})}, "not the leading axes"),
        ({"rules": by_path({"layers/1/w": Muon(split=Split(-1, (4, 2, 2)))})}, "layers/1/w.*width of 12"),
        ({"rules": Muon(in_axes=2)}, "embed/embedding.*axis 2"),
        ({"rules": "adam"}, "rules of embed/embedding must be"),
        ({"momentum": 1}, "momentum"),
        ({"scaling": "v3"}, "scaling"),
        ({"scale": float("inf")}, "scale"),
        ({"weight_decay": np.ones(2)}, "weight_decay must be one number"),
        ({"weight_decay_mask": 0.5}, "weight_decay_mask of embed/embedding"),
        ({"adam_b2": 1}, "adam_b2"),
        ({"adam_eps": 0}, "adam_eps"),
        ({"newton_schulz": 5}, "newton_schulz"),
        ({"lr_ratio": jaxmuon.Scheduled(lambda step: step - 1)}, "lr_ratio of embed/embedding"),
        ({"rules": Muon(in_axes=1)}, "names an axis twice"),
    ],
)
@pytest.mark.usefixtures("no_type_checks")
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmuon.muon(0.1, **options).init(PARAMS)


@pytest.mark.parametrize("options", [{"steps": 0}, {"coefficients": "cubic"}, {"coefficients": [(1, 2)]}, {"eps": 0}])
@pytest.mark.usefixtures("no_type_checks")
def test_bad_iteration_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        NewtonSchulz(**options)


@pytest.mark.parametrize(
    "shapes",
    [
        {"conv_or_experts/kernel": (2, 3, 2, 2)},
        {"dense_general/kernel": (8, 2, 4), "dense_general/bias": (2, 4)},
        {"layers_or_heads/query/kernel": (8, 8, 4), "layers_or_heads/out/kernel": (8, 4, 8)},
    ],
    ids=min,
)
def test_a_leaf_with_unknown_axes_asks_for_a_rule(shapes):
    with pytest.raises(ValueError, match=r"Cannot tell how to read .*/kernel.*Give each its rule"):
        jaxmuon.muon(0.1).init({path: np.ones(shape) for path, shape in shapes.items()})


@pytest.mark.parametrize("options", [{"sizes": 0}, {"sizes": [2, 1.5]}, {"sizes": 3, "groups": "qk"}])
@pytest.mark.usefixtures("no_type_checks")
def test_a_bad_split_is_refused_when_it_is_made(options):
    with pytest.raises(ValueError, match="Split"):
        Split(-1, **options)


def test_layerwise_decay():
    params = {"embed": np.ones(2), "first": np.ones(2), "scanned": np.ones((2, 4)), "head": np.ones(2), "x": np.ones(2)}
    ratios = jaxmuon.resolve(
        jaxmuon.layerwise_decay(0.5, ["embed", "first", ("scanned", 2), "head"]), params, default=1
    )
    expected = {"embed": 1 / 16, "first": 1 / 8, "scanned": [1 / 4, 1 / 2], "head": 1, "x": 1}
    assert {path: np.asarray(ratio).tolist() for path, ratio in ratios.items()} == expected


def test_describe():
    shapes = {"embed": (9, 4), "frozen": (4,), "head": (4, 9), "qkv": (3, 4, 12), "sphere": (4,)}
    table = jaxmuon.describe(
        {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()},
        ties=jaxmuon.Ties([["embed", jaxmuon.Transposed("head")]]),
        rules=by_path(
            {"qkv": Muon(split=Split(-1, [8, 2, 2])), "frozen": jaxmuon.Frozen(), "sphere": AdamW(hyperball=True)}
        ),
        lr_ratio=by_path({"qkv": [0, 0.5, 1], "embed": jaxmuon.Scheduled(lambda step: step / 10)}),
        step=2,
        scaling="rms",
    )
    assert table.splitlines() == [
        "path    shape       rule             matrices            lr_ratio   decay",
        "embed   (9, 4)      AdamW                                0.2        0.01",
        "frozen  (4,)        Frozen",
        "head    (4, 9)      tied to embed",
        "qkv     (3, 4, 12)  Muon             3 of 4x8, 6 of 4x2  [0 0.5 1]  0.01",
        "sphere  (4,)        AdamW hyperball  1 of 1x4            1          0",
        "Parameters: AdamW 40, Frozen 4, Muon 144",
    ]


def test_import_loads_only_the_optimizer_and_touches_no_device():
    script = """
import sys, jax, jaxmuon
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
print(*{"flax", "pipeline", "jaxmuon.models", "jaxmuon.training"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"rules": jaxmuon.auto_rules}, r"auto_rules\(\) with its parentheses"),
        (lambda: {"rules": Muon}, r"Write Muon\(\)"),
        (lambda: {"rules": Muon(split=2)}, "split must be a Split"),
        (lambda: {"lr_ratio": lambda step: step / 10}, "use Scheduled"),
        (lambda: {"nesterov": "false"}, "nesterov must be"),
        (lambda: {"newton_schulz": NewtonSchulz(dtype="bf16")}, "dtype must be"),
    ],
)
@pytest.mark.usefixtures("no_type_checks")
def test_slips_of_the_pen_are_named(make_options, message):
    with pytest.raises(ValueError, match=message):
        jaxmuon.muon(0.1, **make_options()).init({"dense": {"kernel": np.ones((4, 8), "f")}})


@pytest.mark.parametrize("masked", [{}, {"frozen": optax.MaskedNode()}], ids=["whole", "masked"])
def test_a_glob_that_wins_no_leaf_is_refused(masked):
    with pytest.raises(ValueError, match=r"'layers/10\*', but earlier ones take all"):
        jaxmuon.resolve(by_path({"layers/1*": 2, "layers/10*": 3}), {"layers": {"10": 0}} | masked)
    assert jaxmuon.resolve(by_path({"layers/*": 2, "*": 3}), {"layers": [0]} | masked)["layers"] == [2]


def test_a_leaf_that_no_glob_matches_gets_the_default_of_the_argument_that_it_reaches():
    option = jaxmuon.resolve(by_path({"layers/0/*": 0}), PARAMS)
    table = jaxmuon.describe(PARAMS, lr_ratio=option, weight_decay=option)
    assert [row.split()[-2:] for row in table.splitlines()[1:-1]] == [["1", "0.01"], ["0", "0"], ["1", "0.01"]]
    with pytest.raises(ValueError, match="Give resolve a default"):
        optax.adamw(0.1, mask=option).init(PARAMS)


@pytest.mark.parametrize(
    ("query", "out", "rules"),
    [((8, 2, 4), (2, 4, 8), [Muon((-3, -2), -1), Muon(-3, (-2, -1))]), ((3, 8, 8), (3, 8, 8), [Muon(), Muon()])],
    ids=["heads", "scanned"],
)
def test_projections_without_a_bias_get_their_true_axes(query, out, rules):
    params = {"q_proj": {"kernel": np.ones(query)}, "o_proj": {"kernel": np.ones(out)}}
    assert jax.tree.leaves(jaxmuon.resolve(jaxmuon.auto_rules(), params)) == rules
