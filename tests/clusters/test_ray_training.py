"""`meshwright train` on a Ray cluster that loses machines."""

import json
import os
import re
from contextlib import ExitStack, closing
from pathlib import Path

import fsspec
import pytest
from safetensors.numpy import load_file

import servers
from clusters.jobs import assert_gone
from clusters.nodes import Nodes


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("disk", ["none", "shared"])
def test_a_run_outlives_two_nodes_and_its_driver(training, framework, disk, tmp_path):
    with ExitStack() as stack:
        if disk == "none":
            stack.enter_context(servers.s3())
            s3 = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            s3.put(str(training.data), "runs/data.jsonl")
            training.data, training.out = "s3://runs/data.jsonl", "s3://runs/out"
        nodes = stack.enter_context(closing(Nodes()))
        if disk == "none":
            (cache := Path(os.environ["MESHWRIGHT_CACHE"])).mkdir()
            nodes.private = [Path.cwd(), cache]
        for _ in range(3):
            nodes.add()
        nodes.wait()
        keys = {
            "executor__name": "ray",
            "executor__address": nodes.address,
            "executor__workers": 2,
            "executor__min_workers": 1,
        }
        training.hold(5, 8, 11, 14)
        training.start(framework, **keys)

        # The third node takes the place of rank 0's.
        first = training.workers_at(5, 2)
        if (framework, disk) == ("jax", "none"):
            training.wait_for(lambda: any("jit_" in name for name in s3.find("runs/out/compile-cache")))
        nodes.kill_that_of(first[0])
        assert_gone(first)
        training.release(5)
        second = training.workers_at(8, 2)
        assert "[rank 0] Resuming after step 3" in training.said
        training.wait_for(lambda: "The work goes on" in training.said)

        # Now none is left, so one worker goes on alone.
        nodes.kill_that_of(second[1])
        assert_gone(second)
        training.release(8)
        training.workers_at(11, 1)
        assert "Running on 1 of 2 workers" in training.said
        assert "Resuming after step 6" in training.said

        # A new node joins at the next checkpoint, which spends no budget.
        nodes.add()
        training.wait_for(lambda: "will grow" in training.said and training.said.count("The work goes on") == 2)
        training.release(11)
        fourth = training.workers_at(14, 2)
        assert "Resuming after step 12" in training.said
        assert re.findall(r"\d+ of 10 \w+", training.said) == ["1 of 10 preemptions", "2 of 10 preemptions"]
        print(training.said)

        training.driver.kill()
        assert_gone(fourth)
        training.release(14)
        training.start(framework, **keys)
        if disk == "none":
            training.assert_ends_as_if_alone(lambda: list(map(json.loads, s3.cat("runs/out/log.jsonl").splitlines())))
            assert {Path(name).name for name in s3.ls("runs/out")} == {
                "checkpoints",
                "log.jsonl",
                "model",
                "plan.json",
                "run.json",
            }
            s3.get("runs/out/model", str(model := tmp_path / "downloaded"), recursive=True)
        else:
            training.assert_ends_as_if_alone()
            model = training.out / "model"
        assert "Resuming after step 12" in training.said
        assert json.loads((tmp_path / "printed").read_text())["model"] == f"{training.out}/model"
        ours, alone = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "alone/model"))
        assert ours.keys() == alone.keys()
        assert all(abs(ours[name] - wanted).max() < 1e-3 * abs(wanted).max() for name, wanted in alone.items())
        nodes.assert_nothing_is_held()
