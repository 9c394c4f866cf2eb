"""Every family of every_family.py under fsdp, tp, sp and ep: it equals one device, or is refused up front.

It is not part of the default run: `nox -s families`.
"""

from importlib import import_module

import numpy as np
import pytest
import torch

import meshwright as mw
from every_family import INPUT_IDS, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, SEGMENT_IDS, saved_tiny
from meshwright.modules.torch import to_numpy
from meshwright_layers import Pretrained

MESHES = ("fsdp:2", "tp:2", "sp:2", "ep:2")


def gradients(plan, run=None):
    """None if the plan is refused before the weights load."""
    try:
        pretrained = Pretrained(plan)
        segment_ids = torch.ones_like(SEGMENT_IDS) if pretrained.cannot_pack() else SEGMENT_IDS
    except mw.UsageError:
        return None
    follows = (segment_ids.roll(-1, 1) == segment_ids) & (segment_ids != 0) & (torch.arange(40) < 39)
    call = {
        "input_ids": INPUT_IDS,
        "segment_ids": segment_ids,
        "targets": INPUT_IDS.roll(-1, 1).masked_fill(~follows, -100),
    }
    model = pretrained.load()
    (model(**call).mean() if run is None else run.mean(model(**run.shard_batch(call)))).backward()
    return {name: 0 if p.grad is None else to_numpy(p.grad) for name, p in model.named_parameters()}


def compare(_, folders):
    """By family and mesh: the worst gradient's error as a share of its allowance, None if refused, or the failure."""
    found = {}
    for folder in folders:
        plan = mw.Plan(framework="torch", model={"name": folder}, precision={"name": "32-true"})
        wanted = gradients(plan)
        for mesh in MESHES:
            try:
                with mw.start(spread := plan.replace({"mesh": mesh})) as run:
                    got = wanted and gradients(spread, run)
                whole = got and np.linalg.norm(list(map(np.linalg.norm, wanted.values())))
                found[folder.name, mesh] = got and max(
                    (np.linalg.norm(got[name] - x) / (1e-3 * np.linalg.norm(x) + 1e-6 * whole), name)
                    for name, x in wanted.items()
                )
            except Exception as error:
                found[folder.name, mesh] = np.inf, repr(error)[:300]
    return found


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    root, folders = tmp_path_factory.mktemp("families"), []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            saved_tiny(family, root / family)
            folders.append(root / family)
        except pytest.skip.Exception:
            continue
    # Workers cannot import this file by the name that pytest gave it.
    return mw.launch(import_module("every_mesh").compare, mw.Plan(executor={"workers": 2}), folders)[0]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_equals_one_device_or_is_refused(errors, family, mesh):
    if (family, mesh) not in errors:
        pytest.skip("no tiny config found")
    if errors[family, mesh] is None:
        pytest.skip("refused up front")
    share, where = errors[family, mesh]
    assert share < 1, where
