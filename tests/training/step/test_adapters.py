"""A step with adapters against the plain model with merged weights, whose gradient the chain rule carries over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from runs import DATA
from steps import abstract_step_of, step_of

from jaxmuon.models import load_pretrained
from jaxmuon.models.family import abstract_model
from jaxmuon.models.hf import PretrainedWeights
from jaxmuon.models.lora import add_adapters
from jaxmuon.models.ops import Kernels
from jaxmuon.models.weights import variables_by_path
from jaxmuon.optim import leaves_by_path
from jaxmuon.training.checkpoint.pretrained import filled_stacks
from jaxmuon.training.config.files import load_config
from jaxmuon.training.planning.memory import bytes_per_device, checkpoint_bytes

SETTINGS = "batch.size=4 data.seq_len=12 lora.rank=2 lora.alpha=3 loss.indexer_weight=0 loss.balance_weight=0"
LAYOUTS = [
    ("deepseek_v32", "mesh.stage=1 lora.targets=*"),
    ("kimi_k2", "mesh.stage=2 mesh.data=2 mesh.tensor=2 mesh.expert=4 batch.microbatches=2 lora.targets=*"),
    ("qwen2", "mesh.stage=1 mesh.data=2 mesh.tensor=2 mesh.context=2 mesh.fsdp=true batch.microbatches=1"),
]


def planned(config):
    return abstract_step_of(config, kernels=Kernels(None))


def configured(case, overrides=""):
    folder = DATA / "families" / case
    return load_config("glm5-tiny", [f"model.pretrained={folder}", *SETTINGS.split(), *overrides.split()])


@pytest.mark.parametrize(
    ("case", "layout"), [LAYOUTS[0], *(pytest.param(*x, marks=pytest.mark.slow) for x in LAYOUTS[1:])]
)
def test_the_loss_and_gradients_are_those_of_the_merged_model(case, layout):
    config = configured(case, f"{layout} optimizer.clip_norm=null optimizer.name=adamw optimizer.adam_b1=0")
    train_step, rng = step_of(config), np.random.default_rng(0)
    factors = add_adapters(abstract_model(config.model), config.lora)
    shapes = leaves_by_path(train_step.model.abstract_params)
    values = {path: np.float32(rng.normal(0, 0.1, x.shape)) for path, x in shapes.items()}
    tokens = rng.integers(64, size=(4, 13))

    model = load_pretrained(config.model.pretrained)
    for path, (a, b) in factors.items():
        variables_by_path(model)[path][...] += 1.5 * values[a] @ values[b]

    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, grads = nnx.jit(nnx.value_and_grad(loss_of))(model)
    grads = leaves_by_path(grads)

    pipe, abstract = train_step.pipe, train_step.abstract_state
    read = PretrainedWeights(config.model.pretrained, config.model).read
    params = filled_stacks(pipe, abstract.params, lambda path, index: values[path][index])
    state = train_step.start(params, filled_stacks(pipe, abstract.model_state, read))
    state = state._replace(base=filled_stacks(pipe, abstract.base, read))
    frozen = jax.tree.map(np.array, (state.base, state.model_state))
    state, metrics = train_step.step(state, train_step.shard_batch(np.int32(tokens[train_step.own_rows()])))

    assert metrics["loss"] == pytest.approx(float(loss), rel=2e-5)
    got = jax.device_get(state.optimizer["muon"].mu)  # With no momentum, that is the gradient.
    for path, (a, b) in factors.items():
        for factor, expected in ((a, grads[path] @ values[b].mT), (b, values[a].mT @ grads[path])):
            stack, stage, slot = pipe.places[factor]
            np.testing.assert_allclose(got[stack][stage, slot], 1.5 * expected, atol=2e-5, err_msg=factor)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get((state.base, state.model_state)), frozen)


def test_the_base_is_held_once_in_the_compute_dtype():
    train_step = planned(load_config("llama-8b", ["lora.rank=16", "mesh={data: 1, fsdp: false}"]))
    adapters = train_step.model.adapter_count
    base = train_step.model.parameter_count - adapters
    sizes = bytes_per_device(train_step)
    assert adapters == 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    assert sizes["weights"] == pytest.approx(2 * base + 4 * adapters, rel=1e-4)
    assert (sizes["compute_weights"], sizes["gradients"]) == (2 * adapters, 4 * adapters)
    assert checkpoint_bytes(train_step) < 13 * adapters
    assert {x.dtype for name, x in train_step.abstract_state.base.items() if "scale" not in name} == {
        jnp.dtype("bfloat16")
    }


def test_the_default_targets_are_all_projections_outside_the_routed_experts():
    config = configured("deepseek_v32")
    paths = add_adapters(abstract_model(config.model), config.lora)
    matrices = {path for path in variables_by_path(abstract_model(config.model)) if path.endswith("/kernel")}
    assert matrices - paths.keys() == {"head/kernel", "layers/1/mlp/router/kernel"}
    assert paths.keys() <= matrices


def test_adapters_get_adamw_unless_another_is_named():
    names = [
        load_config("smollm2-chat", [f"model.pretrained={DATA}/llama", *x.split()]).optimizer.name
        for x in ("", "lora.rank=2", "lora.rank=2 optimizer.name=muon")
    ]
    assert names == ["muon", "adamw", "muon"]


def test_lr_ratio_reaches_each_factor():
    train_step = planned(configured("qwen2", "mesh.stage=1 optimizer.lr_ratio.*/lora_b=16"))
    ratios = train_step.rates.by_stack(train_step._frozen)
    assert {(name[-6:], float(x.max())) for name, x in ratios.items()} == {("lora_a", 1), ("lora_b", 16)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.targets=q_proj", r"'q_proj', which matches no projection.*'\*/q_proj'"),
        ("lora.targets=head/*", "matches no projection"),
        ("lora.rank=null", "lora.alpha is set, but there is no rank"),
        ("lora.rank=0", "lora.rank is 0"),
        ("optimizer.frozen.embed/*=false", "matches no adapter"),
        ("optimizer.qk_clip=100", "qk_clip would rescale"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        planned(configured("qwen2", f"mesh.stage=1 {overrides}"))
