"""What runs inside the workers of test_wrappers.py: only the first micro-batch of rank 0 has an image."""

import pytest
import transformers

import meshwright as mw
import sharded
from meshwright.modules.torch import gathered
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from tiny_wrappers import FIRST_IMAGE_ID, image_loss, row_with_image

_VARIANTS = [
    {"model.vision": "all"},
    {"model.vision": "all", "lora.rank": 4, "model.remat": "full"},
    {"model.vision": "frozen", "lora.rank": 4},
]


def _gradients(plan, rows):
    """Those that are not zero: FSDP makes zeros for a parameter that no rank has used."""
    model = sharded.load(plan).model.train()
    for row in rows:
        image_loss(model, row).backward()
    found = {
        name: gathered(parameter.grad) for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    return {name: gradient for name, gradient in found.items() if gradient.abs().max() > 1e-4}


def compare(plan):
    image = row_with_image(transformers.AutoConfig.from_pretrained(plan.model.name))
    text = {"input_ids": image["input_ids"].flip(1) % FIRST_IMAGE_ID}
    for settings in _VARIANTS:
        wanted = _gradients(plan.replace(settings | {"executor": None}), [image, text, text, text])
        for mesh in ("dp:2", "fsdp:2"):
            on_mesh = plan.replace(settings | {"mesh": mesh})
            with mw.start(on_mesh) as run:
                found = _gradients(on_mesh, [text, text] if run.rank else [image, text])
            assert any("vis" in name for name in found) == (settings["model.vision"] == "all")
            assert found.keys() == wanted.keys()
            for name, gradient in wanted.items():
                assert_close(2 * found[name], gradient, 1e-4, 1e-6, label=f"{mesh} {settings} {name}")
    split = plan.replace({"mesh": "tp:2", "model.vision": "frozen"})
    with mw.start(split), pytest.raises(mw.UsageError, match="cannot split a vision tower"):
        Pretrained(split).load()
