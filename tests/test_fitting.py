"""`meshwright train` with less memory than its defaults need. The oracle is the same run with plenty."""

import json
import math
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from click.testing import CliRunner

import forked
import tiny
from choosing import slow
from commands import assert_same_log, flags, log_of
from meshwright.accelerators import host_memory
from meshwright.cli import main
from meshwright.modules import backend_of
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.jax.engine import JaxEngine
from meshwright_train.finetune.engine.torch import TorchEngine
from sharded import held

SETTINGS = {"precision__name": "32-true", "data__seq_len": 128, "train__steps": 3, "optimizer__eps": 1e-4}
BOTH = pytest.mark.parametrize("framework", ["torch", "jax"])
ENGINES = {"torch": TorchEngine, "jax": JaxEngine}


@pytest.fixture
def job(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", num_hidden_layers=6)
    return "--model", base, "--data", tiny.write_rows(tmp_path / "rows.jsonl", tiny.chats(80))


def chosen(out):
    return tuple(json.loads((out / "run.json").read_text())["chosen"].values())


@BOTH
def test_it_takes_the_fastest_that_fits_and_a_resume_keeps_it(command, job, tmp_path, monkeypatch, framework):
    settings = SETTINGS | {"framework": framework}

    def train(out, free, **more):
        monkeypatch.setattr(host_memory, "free_bytes", lambda: free)
        errors = command("train", *job, "--out", tmp_path / out, **settings | more).stderr
        return chosen(tmp_path / out), errors

    def needed(rows, remat):
        found = command("plan", *job[:2], "--json", **settings, data__micro_batch_size=rows, model__remat=remat)
        return found["bytes_per_device"]["total"] / 0.9

    assert train("plenty", 1e10)[0] == (8, "none")
    found, errors = train("less", needed(8, "none") - 100, train__steps=2)
    assert found == (4, "none")
    assert "Computing 4 row(s) at a time, which should take" in errors
    assert train("less", 1e10)[0] == (4, "none")
    assert train("least", needed(1, "full") + 100)[0] == (1, "full")
    for out in ("less", "least"):
        assert_same_log(log_of(tmp_path / out), log_of(tmp_path / "plenty"))
    if framework == "torch":
        assert train("less", needed(2, "none") + 100, train__steps=4, model__remat="none")[0] == (2,)
        assert train("told", needed(8, "none") - 100, data__micro_batch_size=8)[0] == ("full",)


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_workers_copy_the_weights_that_fit_and_shard_those_that_do_not(command, job, tmp_path, framework):
    settings = SETTINGS | {"framework": framework, "data__batch_size": 4, "data__micro_batch_size": 1}
    settings |= {"model__remat": "full", "data__seq_len": 32}
    command("train", *job, "--out", tmp_path / "alone", **settings)
    found = command("plan", *job[:2], "--json", "--devices=2", **settings, mesh="dp:2")
    just_enough = 2 * found["bytes_per_device"]["total"] / 0.8

    def in_worker(arguments, free):
        host_memory.free_bytes = lambda: int(free)
        with mock.patch.object(Engine, "create", wraps=Engine.create) as create:
            done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        model = create.call_args.args[0]
        parameters = [parameter.value for parameter in backend_of(model).parameters(model).values()]
        is_sharded = sum(map(held, parameters)) < sum(4 * math.prod(value.shape) for value in parameters)
        return done.stderr, is_sharded

    def mesh_of(out, free, **more):
        arguments = "train", *job, "--out", tmp_path / out, *flags(**settings | more, executor__workers=2)
        errors, is_sharded = forked.run(2, in_worker, arguments, free)[0]
        mesh = re.search(r"Mesh (\S+), over 2", errors)[1]
        assert is_sharded == (mesh == "fsdp:2")
        return mesh

    assert mesh_of("plenty", just_enough + 100) == "dp:2"
    assert mesh_of("less", just_enough - 100, train__steps=2) == "fsdp:2"
    assert mesh_of("less", 1e10) == "fsdp:2"
    for out in ("plenty", "less"):
        assert_same_log(log_of(tmp_path / out), log_of(tmp_path / "alone"))


@BOTH
def test_a_step_that_runs_out_all_the_same_is_repeated_with_less(command, job, tmp_path, monkeypatch, framework):
    settings = SETTINGS | {"framework": framework, "data__batch_size": 2}
    command("train", *job, "--out", tmp_path / "plenty", **settings)
    accumulate, calls = ENGINES[framework]._accumulate, []

    def failing(engine, micro_batches, count):
        """From the second step on, and only when some gradient has been added."""
        calls.append(len(micro_batches))
        found = accumulate(engine, micro_batches, count)
        if len(calls) > 1 and engine.plan.model.remat == "none":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 byte")
        return found

    monkeypatch.setattr(ENGINES[framework], "_accumulate", failing)
    errors = command("train", *job, "--out", tmp_path / "tight", **settings).stderr
    assert 'It is repeated, computing 1 row(s) at a time, with model.remat = "full".' in errors
    assert (calls, chosen(tmp_path / "tight")) == ([1, 1, 2, 2, 2], (1, "full"))
    assert_same_log(log_of(tmp_path / "tight"), log_of(tmp_path / "plenty"))
    errors = command("train", *job, "--out", tmp_path / "told", status=1, **settings, model__remat="none").stderr
    assert 'Out of memory. To need less: set model.remat = "full";' in errors


# It caps what the process may allocate at some MB more than it has when the libraries are loaded.
CAPPED = """
import resource, sys, psutil, torch, transformers.models.llama.modeling_llama
from meshwright.cli import main

room = int(sys.argv.pop(1)) * 10**6
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(min(1.0, room / torch.cuda.mem_get_info()[1]))
else:
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts mapped memory as data.")
@pytest.mark.slow
def test_under_a_real_cap_it_finishes_with_no_setting_changed(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8192, "num_hidden_layers": 10, "max_position_embeddings": 1024}
    base = tiny.save(tmp_path / "base", "llama", **sizes, initializer_range=0.02)
    job = ["train", "--model", base, "--data", tiny.write_rows(tmp_path / "rows.jsonl", tiny.chats(80))]
    job += flags(**SETTINGS | {"data__seq_len": 1024, "data__batch_size": 1, "train__steps": 2})

    def train(out, room, *more):
        arguments = [sys.executable, "-c", CAPPED, str(room), *job, "--out", tmp_path / out, *more]
        return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    assert "Out of memory" in train("defaults", 700, *flags(model__remat="none")).stderr
    for out, room in (("plenty", 100_000), ("capped", 700)):
        assert (done := train(out, room)).returncode == 0, done.stderr
    assert (chosen(tmp_path / "plenty"), chosen(tmp_path / "capped")) == ((1, "none"), (1, "full"))
    assert_same_log(log_of(tmp_path / "capped"), log_of(tmp_path / "plenty"))
