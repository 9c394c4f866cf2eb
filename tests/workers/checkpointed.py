"""What the workers of test_checkpoints_on_meshes.py do. Each function named case_* is one test."""

import copy
import errno
import json
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import meshwright as mw
import meshwright_sharding
from meshwright.modules import backend_of, named_state
from meshwright.testing import assert_close
from meshwright_checkpoint import DamageError, PerProcess, Store, saving
from meshwright_checkpoint.storage.local import LocalStorage
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine import Engine
from sharded import batch, failures_of

PATTERNS = np.arange(2**16, dtype="<u2").view(np.uint8).reshape(256, 512)
# Each run of four devices goes on from the one before.
MESHES = [
    {"mesh": "fsdp:4"},
    {"mesh": "dp:2,tp:2"},
    {"mesh": "fsdp:2,ep:2"},
    {"mesh": "dp:4", "sharding.zero": 1},
    {"mesh": "fsdp:2,tp:2"},
]


def run_all(plan, folder):
    return failures_of({name: globals()[name] for name in cases(plan.framework)}, plan, folder)


def cases(framework):
    return [name for name in globals() if name.startswith(("case_", f"{framework}_case_"))]


def whole(model):
    """What trains, gathered without the checkpoint package."""
    backend, state = backend_of(model), named_state(model)
    values = {path: backend.to_numpy(it.value) for path, it in backend.parameters(model).items() if it.trainable}
    names = [name for name, pieces in state.by_name.items() if pieces[0].live in values]
    return {name: state.to_checkpoint(name, lambda path, at: values[path][at]).copy() for name in names}


def tour(plan, folder, meshes, method):
    plan = plan.replace({"model.name": folder.parent / "base", "optimizer.eps": 1e-4} | method)
    plan = plan.replace({"data.seq_len": 40, "data.batch_size": 5})
    losses, weights = [], None
    for step, mesh in enumerate([*meshes, None]):
        with mw.start(own := plan.replace(mesh or meshes[0])):
            pretrained = Pretrained(own)
            engine, rows = Engine.create(pretrained.load(), pretrained.plan), batch(own, pretrained.config.vocab_size)
            if mesh is None:
                assert losses == pytest.approx([engine.step(rows, 0.01)[0] for _ in meshes], rel=1e-4)
                return
            store = Store(folder, background=step % 2, random=False)
            assert store.restore(engine.state) == step
            engine.reload()
            for name, value in whole(engine.model).items() if step else ():
                assert np.array_equal(value, weights[name]), name
            losses.append(engine.step(rows, 0.01)[0])
            store.save(step + 1, engine.state)
            weights = whole(engine.model)
        for name, value in weights.items():
            assert np.array_equal(store.open(step + 1).read(f"model/{name}"), value), name


def case_full_training_goes_from_mesh_to_mesh(plan, folder):
    offloaded = [{"mesh": "fsdp:4", "sharding.offload": True}]
    tour(plan, folder, MESHES + offloaded if plan.framework == "torch" else MESHES[1:4], {})


def case_qlora_does_and_its_bases_fingerprint_is_the_same_on_all(plan, folder):
    tour(plan, folder, MESHES[2::2], {"quant.name": "nf4", "quant.block_size": 16, "lora.rank": 3})
    assert all("lora_" in name or ".rngs." in name for name in Store(folder).open(1).shapes if name[:6] == "model/")


@contextmanager
def counting_reads():
    sizes, original = [], LocalStorage.open
    with mock.patch.object(LocalStorage, "open", lambda *given: (sizes.append(given[3]), original(*given))[1]):
        yield sizes


def case_each_rank_writes_and_reads_its_share_and_replicas_are_written_once(plan, folder):
    big = np.random.default_rng(0).random((4096, 1024), np.float32)

    def tree(mesh, fill, patterns):
        rules = meshwright_sharding.PartitionRules([("big", ["fsdp"]), ("patterns", patterns)])
        return meshwright_sharding.shard({"big": big * fill, "patterns": PATTERNS * np.uint8(fill)}, mesh, rules)

    with mw.start(plan.replace({"mesh": "fsdp:2,tp:2"})) as run:
        Store(folder, random=False).save(1, tree(run.mesh, 1, ["tp", "fsdp"]))
        sizes = [file.stat().st_size for file in folder.glob("step-1/*.safetensors")]
        assert len(sizes) == run.size
        assert sum(sizes) - big.nbytes - PATTERNS.nbytes < 2000
        assert max(sizes) < 0.52 * big.nbytes
    with mw.start(plan.replace({"mesh": "fsdp:4"})) as run, counting_reads() as reads:
        Store(folder, random=False).restore(state := tree(run.mesh, 0, [None, "fsdp"]))
        assert sum(reads) <= (2 * big.nbytes + 2**22) / run.size
        found = meshwright_sharding.gather(state)
    assert np.array_equal(found["big"], big)
    assert np.array_equal(found["patterns"], PATTERNS)


def case_damage_that_one_rank_finds_makes_all_go_back(plan, folder):
    with mw.start(plan) as run:
        for step in (1, 2):
            Store(folder).save(step, {"own": PerProcess(np.full(9, 10 * step + run.rank))})
        if run.rank == 1:
            found = Store(folder).open(2).manifest
            piece = found.tensors["own@1"].pieces[0]
            with (folder / "step-2" / found.files[piece.file].name).open("r+b") as file:
                file.seek(piece.offset), file.write(b"\xff")
        run.broadcast(None)
        state = {"own": PerProcess(np.zeros(9, int))}
        assert Store(folder).restore(state) == 1
        assert set(state["own"].value) == {10 + run.rank}
        with pytest.raises(DamageError, match="step-2/rank-1-0"):
            Store(folder).restore(state, step=2)


def case_what_differs_by_rank_is_not_handed_to_another_mesh(plan, folder):
    with mw.start(plan) as run:
        Store(folder).save(1, {"own": PerProcess(run.rank), "same": np.random.default_rng(1)})
    with mw.start(plan.replace({"mesh": "tp:2"})):
        Store(folder).restore(state := {"own": PerProcess(-1), "same": np.random.default_rng(2)})
    assert (state["own"].value, state["same"].random()) == (-1, np.random.default_rng(1).random())


def case_an_object_that_differs_by_rank_is_warned_of(plan, folder):
    with mw.start(plan) as run, mock.patch.object(saving._log, "warning") as warning:
        loader = SimpleNamespace(state_dict=lambda: {"file": run.rank}, load_state_dict=print)
        Store(folder).save(1, {"loader": loader, "wrapped": PerProcess(loader)})
        assert [call.args[1] for call in warning.mock_calls] == ["loader"] * (not run.rank)


def case_one_ranks_full_disk_fails_the_save_in_all(plan, folder):
    def write(self, name, chunks, write=LocalStorage.write):
        if name.startswith("step-2/rank-1-"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, chunks)

    with mw.start(plan), mock.patch.object(LocalStorage, "write", write):
        (store := Store(folder, keep=1, background=True)).save(1, {})
        store.save(2, {})
        with pytest.raises(mw.MeshwrightError, match=r"Step 2 could not be saved .* No space left"):
            store.wait()
        assert store.steps() == [1]


def case_a_folder_that_is_not_shared_and_a_rank_that_does_not_save_are_named(plan, folder):
    with mw.start(plan) as run, mock.patch.multiple(saving, PROBE_TIMEOUT_SECONDS=0.3, SAVE_TIMEOUT_SECONDS=0.3):
        with pytest.raises(mw.UsageError, match="Rank 1 does not see rank 0's files"):
            Store(folder / str(run.rank)).save(1, {})
        with Store(folder) as store:
            if run.rank != 1:
                with pytest.raises(mw.MeshwrightError, match="did not finish within"):
                    store.save(1, {})
        assert not store.steps()
        run.broadcast(None)


def torch_case_dropout_and_nadam_resume_bit_for_bit_in_stock_ddp_and_on_a_mesh(plan, folder):
    import torch

    def train(wrap, folder, steps):
        torch.manual_seed(int(os.environ["RANK"]))
        model = wrap(torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Dropout(), torch.nn.Linear(9, 2)))
        state = {"model": model, "optimizer": torch.optim.NAdam(model.parameters())}
        with Store(folder) as store:
            for step in range(store.restore(state), steps):
                model(torch.randn(3, 6)).square().sum().backward()
                state["optimizer"].step()
                model.zero_grad()
                store.save(step + 1, state)
        return copy.deepcopy(meshwright_sharding.gather(model.state_dict()))

    def check(wrap, folder):
        train(wrap, folder / "stopped", 2)
        for found, wanted in zip(
            *(train(wrap, folder / name, 4).values() for name in ("stopped", "whole")), strict=True
        ):
            assert_close(found, wanted, 0)

    # With this option DDP keeps its buckets, and so the order of its sums.
    check(partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=True), folder / "ddp")
    assert len(json.loads((folder / "ddp/whole/step-4/manifest.json").read_text())["processes"]) == 4
    with mw.start(own := plan.replace({"precision": None})):
        check(lambda model: mw.prepare(model, own), folder / "fsdp")
