"""Block-scaled FP8 checkpoints."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx

from jaxmuon.models import load_pretrained
from jaxmuon.models.hf.float8_tensors import widened
from jaxmuon.models.hf.tensor_files import open_tensors


@pytest.mark.parametrize("case", ["kimi_k2", pytest.param("glm5_2", marks=pytest.mark.slow)])
def test_blocks_that_do_not_divide_the_matrices_give_the_logits_of_transformers(data_dir, case):
    folder = data_dir / "float8" / case
    with np.load(folder / "expected.npz") as expected:
        logits = nnx.jit(lambda model, ids: model(ids))(load_pretrained(folder), expected["input_ids"])
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


def test_a_part_of_a_tensor_gets_the_scales_of_its_own_blocks(data_dir):
    tensor = widened(open_tensors(data_dir / "float8/kimi_k2"), (5, 12))["model.layers.0.mlp.up_proj.weight"]
    np.testing.assert_array_equal(tensor.read(slice(7, 13)), tensor.read()[7:13])


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            r"_scale_inv is F32 of shape .*blocks of \(128, 128\)",
        ),
        ({"quant_method": "fp8"}, "its weight_block_size is None"),
        (None, "is quantised as F8_E4M3"),
    ],
)
def test_a_config_that_does_not_describe_the_scales_is_refused(data_dir, tmp_path, quantization, message):
    folder = shutil.copytree(data_dir / "float8/kimi_k2", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    with pytest.raises(ValueError, match=message):
        load_pretrained(folder)
