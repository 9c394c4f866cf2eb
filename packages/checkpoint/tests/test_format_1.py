"""format_1/ holds `state(1)` as format 1 wrote it. It must always open, and must never be made anew."""

import json
import math
import random
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import optax
import torch
import xxhash
from flax import nnx

from meshwright.modules import BASE, Base
from meshwright_checkpoint import PerProcess, Store

FOLDER = Path(__file__).parent / "format_1"


def state(n):
    """Every kind of node, with values that no library's generator decides."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))
    torch.nn.utils.vector_to_parameters(torch.arange(11.0) + torch.tensor([0] * 8 + [n] * 3), model.parameters())
    model[0].requires_grad_(False)
    BASE.set(model, Base(frozenset(["0.weight", "0.bias"])))
    optimizer = torch.optim.AdamW(model[1].parameters(), lr=0.0, betas=(0.5, 0.75))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [n, 7])
    layer = nnx.Linear(2, 3, kernel_init=lambda *_: jax.numpy.arange(6.0).reshape(2, 3) + n, rngs=nnx.Rngs(0))
    momentum = nnx.Optimizer(layer, optax.sgd(1.0, momentum=0.5), wrt=nnx.Param)
    for _ in range(n):
        model(torch.ones(3)).backward()
        optimizer.step()
        scheduler.step()
        momentum.update(layer, nnx.state(layer))
    return {
        "torch": {"model": model, "optimizer": optimizer, "scheduler": scheduler},
        "jax": {"model": layer, "optimizer": momentum, "key": jax.random.wrap_key_data(np.uint32([n, n]))},
        "own": PerProcess([np.full(2, n, ml_dtypes.bfloat16), random.Random(n)]),
        "plain": {n: (n, {n}, [-math.inf, None, "é"] * n), "a/b": [b"\0" * n, np.int8(n), Path(str(n))]},
    }


def contents(state):
    state_dicts = {name: item.state_dict() for name, item in state["torch"].items()}
    state_dicts["optimizer"] = {
        number: sorted(slots.items()) for number, slots in state_dicts["optimizer"]["state"].items()
    }
    state_dicts["scheduler"] = state_dicts["scheduler"]["last_epoch"], state_dicts["scheduler"]["milestones"]
    values, generator = state["own"].value
    return repr([state_dicts, jax.tree.leaves(nnx.state(state["jax"])), values, generator.random(), state["plain"]])


def test_it_restores():
    restored = state(0)
    assert Store(FOLDER, identity={"run": "kept"}).restore(restored) == 1
    assert contents(restored) == contents(state(1)) != contents(state(0))


def test_it_and_what_is_written_today_read_by_the_specification_alone(tmp_path):
    Store(tmp_path).save(1, state(1))
    for folder in (FOLDER / "step-1", tmp_path / "step-1"):
        data = (folder / "manifest.json").read_bytes()
        manifest = json.loads(data)
        assert (manifest["format"], manifest["checksum"]) == (1, xxhash.xxh3_64_hexdigest(data[29:]))
        tensor = manifest["tensors"]["jax/optimizer/momentum/weight"]
        (piece,) = tensor["pieces"]
        stored = (folder / manifest["files"][piece["file"]]["name"]).read_bytes()[piece["offset"] :][:24]
        assert xxhash.xxh3_64_hexdigest(stored) == piece["checksums"]
        assert np.frombuffer(stored, tensor["dtype"]).reshape(tensor["shape"]).tolist() == [[1, 4], [2, 5], [3, 6]]
