"""Readouts and score heads on two devices, on rows with shared prefixes, against one device."""

import pytest

import forked
import tiny
from choosing import slow
from heads_on_meshes import compare


@pytest.mark.parametrize(
    ("framework", "mesh", "settings"),
    [
        slow("torch", "fsdp:2", {"model.remat": "full"}),
        slow("torch", "fsdp:2", {"lora.train_tokens": [3, 200], "quant.block_size": 16}),
        slow("torch", "tp:2", {}),
        slow("torch", "tp:2", {"lora.train_tokens": [3, 200]}),
        slow("torch", "sp:2", {}),
        slow("jax", "fsdp:2", {}),
        slow("jax", "sp:2", {}),
        slow("jax", "tp:2", {"lora.train_tokens": [3, 200]}),
    ],
)
def test_gradients_equal_those_of_one_device(tmp_path, framework, mesh, settings):
    tiny.save(tmp_path / "student", "mistral")
    tiny.save(tmp_path / "teacher", "llama")
    forked.run(2 if framework == "torch" else 1, compare, tmp_path, framework, mesh, settings, seconds=120)
