"""Offload to the host's memory and to a disk. The oracle is the same run without it."""

import errno
import gc
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from flax import nnx

import forked
import meshwright as mw
import meshwright_layers as ml
import tiny
from choosing import slow
from commands import assert_same_log, flags, log_of
from meshwright.cli import main
from meshwright.files import host_arrays
from meshwright_checkpoint import Store
from meshwright_train.finetune.commands.plan import forecast

pytestmark = pytest.mark.usefixtures("forked_workers")

SETTINGS = {"precision__name": "32-true", "data__seq_len": 64, "data__batch_size": 4, "data__micro_batch_size": 2}
SETTINGS |= {"schedule__name": "constant", "optimizer__lr": 1e-3, "optimizer__weight_decay": 0.1}
FULL = {"optimizer__eps": 1e-4}
QLORA = FULL | {"lora__rank": 4, "quant__name": "nf4"}
JAX = {"framework": "jax"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=3)


@pytest.fixture
def arguments(model, files, tmp_path):
    def of(out, steps, **settings):
        places = f"--model={model}", f"--data={files[0]}", f"--out={tmp_path / out}"
        return ["train", *places, *flags(**SETTINGS | settings, data__eval=files[1], train__steps=steps)]

    return of


def in_own_process(arguments):
    """PyTorch's offload makes a process group, which would outlive the test."""
    forked.run(1, lambda: main(arguments, standalone_mode=False))


@pytest.mark.parametrize(
    ("method", "legs"),
    [
        (FULL, ["disk", "jax disk", "disk"]),
        slow(FULL, ["jax disk", "jax host", "host", "pp disk", "fsdp disk", "zero disk", "jax"]),
        slow(QLORA, ["disk", "jax disk", "jax host", "torch"]),
        slow({"optimizer__name": "lion", "model__remat": "offload"}, ["jax disk", "disk"]),
        slow({"optimizer__name": "adamw-8bit", "precision__name": "bf16-mixed"}, ["disk", "disk"]),
    ],
)
def test_a_run_moves_in_and_out_of_offload(command, arguments, tmp_path, method, legs):
    by_word = {"jax": JAX, "torch": {}, "host": {"sharding__offload": True}}
    by_word |= {axis: {"mesh": f"{axis}:2", "executor__workers": 2} for axis in ("pp", "fsdp")}
    by_word["zero"] = {"mesh": "dp:2", "executor__workers": 2, "sharding__zero": 1}
    by_word["disk"] = {"sharding__offload_folder": tmp_path / "offload"}
    command(*arguments("whole", len(legs), **method, train__eval_every=1))
    for steps, leg in enumerate(legs, 1):
        settings = {key: value for word in leg.split() for key, value in by_word[word].items()}
        line = arguments("moved", steps, **method, **settings)
        command(*line) if "mesh" in settings else in_own_process(line)
    tolerance = 1e-2 if "precision__name" in method else 1e-4
    assert_same_log(log_of(tmp_path / "moved"), log_of(tmp_path / "whole"), tolerance)
    assert not list((tmp_path / "offload").iterdir())


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_full_disk_is_a_clear_error_that_loses_no_checkpoint(command, arguments, tmp_path, framework):
    command(*arguments("run", 1))
    line = arguments("run", 2, framework=framework, sharding__offload_folder=tmp_path / "offload")

    def with_room_for(most_bytes):
        reserve = os.posix_fallocate

        def fallocate(descriptor, start, size):
            nonlocal most_bytes
            most_bytes -= size
            if most_bytes < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            reserve(descriptor, start, size)

        os.posix_fallocate = fallocate
        result = CliRunner().invoke(main, line)
        return result.exit_code, result.output

    # The weights fit, and then the optimizer's state or the gradients do not.
    for most_bytes in (600_000, 1_400_000):
        ((status, output),) = forked.run(1, with_room_for, most_bytes)
        assert status == 1
        assert re.search(r"has no room for the run's state: No space left", " ".join(output.split()))
        assert "Traceback" not in output
        assert Store(tmp_path / "run/checkpoints").steps() == [1]
    command("checkpoint", "verify", tmp_path / "run")
    assert "Resuming after step 1" in command(*arguments("run", 2)).stderr


def test_in_jax_a_loop_that_would_leave_offloaded_weights_untrained_is_refused(model):
    offloaded = ml.Pretrained(mw.Plan(framework="jax", model={"name": model}, sharding={"offload": True})).load()
    ids = np.ones((2, 8), np.int32)
    with pytest.raises(mw.UsageError, match="only `meshwright train` can update offloaded weights"):
        nnx.jit(nnx.grad(lambda model: model(ids, targets=ids).sum()))(offloaded)


def test_an_array_on_the_disk_keeps_its_values_and_gives_its_room_back(tmp_path):
    host = host_arrays.Host(tmp_path)
    array = host.zeros((1024, 1024), np.float32)
    array[:] = 3
    host_arrays.release_pages()
    host_arrays.prefetch([array])
    assert (array == 3).all()
    assert host_arrays.disk_of(array[5].ctypes.data) is host
    assert host_arrays.disk_of(np.ones(3).ctypes.data) is None
    del host, array
    host_arrays._reading_thread().submit(int).result()
    gc.collect()
    assert not host_arrays.uses_disk()


PEAK = """
import sys
from meshwright.cli import main
main(sys.argv[1:], standalone_mode=False)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_state_of_four_times_the_memory_trains_and_resumes(files, tmp_path, framework):
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 60, "num_attention_heads": 12}
    model = tiny.save(tmp_path / "model", "llama", **sizes, head_dim=64, initializer_range=0.02)
    state_bytes = 4 * (model / "model.safetensors").stat().st_size
    settings = SETTINGS | {"framework": framework, "sharding__offload_folder": tmp_path / "offload"}
    for steps in (1, 2):
        line = ["train", f"--model={model}", f"--data={files[0]}", f"--out={tmp_path / 'run'}"]
        line += flags(**settings, train__steps=steps, model__remat="full")
        result = subprocess.run([sys.executable, "-c", PEAK, *line], capture_output=True, text=True, check=True)
        assert 1024 * int(result.stdout.split()[-1]) < state_bytes / 4


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_planner_knows_offload(model, tmp_path, framework):
    plan = mw.Plan(framework=framework, model={"name": model, "remat": "full"}, data={"seq_len": 256})

    def planned(hardware, **settings):
        return forecast(plan.replace({key.replace("__", "."): value for key, value in settings.items()}), 1, hardware)

    def state(found):
        return sum(found["bytes_per_device"][kind] for kind in ("parameters", "gradients", "optimizer"))

    plain = planned("h100")
    for settings in ({"sharding__offload": True}, {"sharding__offload_folder": tmp_path}):
        found = planned("h100", **settings)
        assert state(found) + found["offloaded_bytes"] == state(plain) > 10 * state(found)
        assert found["seconds"] > plain["seconds"]
    assert state(planned("cpu", sharding__offload=True)) == state(plain)
    found = planned("h100", model__remat="offload")
    assert 0 < found["offloaded_bytes"] == plain["bytes_per_device"]["total"] - found["bytes_per_device"]["total"]


def test_in_jax_the_blocks_inputs_are_saved_on_the_host(model):
    def residuals(remat):
        plan = mw.Plan(framework="jax", model={"name": model, "remat": remat}, precision={"name": "32-true"})
        graph, state, rest = nnx.split(ml.Pretrained(plan).load(), nnx.Param, ...)
        ids = np.ones((2, 8), np.int32)
        program = jax.make_jaxpr(jax.grad(lambda state: nnx.merge(graph, state, rest)(ids, targets=ids).sum()))(state)
        scan = next(each for each in program.eqns if each.primitive.name == "scan")
        return [x.aval.memory_space for x in scan.outvars if x.aval.shape == (3, 2, 8, 64)]

    assert residuals("full") == [jax.memory.Space.Device]
    assert residuals("offload") == [jax.memory.Space.Host]
