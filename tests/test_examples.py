"""The examples with a manager. Those without run in test_installing.py, and the plan in test_real_models.py."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import forked
from commands import assert_same_log, log_of

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, folder, workers):
    def in_worker():
        os.chdir(folder)
        if script.stem == "in_jax":
            del sys.modules["torch"]  # As in a script that has imported only JAX.
        sys.argv[:] = [str(script)]
        runpy.run_path(str(script), run_name="__main__")

    forked.run(workers, in_worker)
    return log_of(folder / "runs/spirals")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_ten_lines_give_a_log_evaluation_snapshots_and_two_workers(tmp_path, framework):
    script = EXAMPLES / "managed" / f"in_{framework}.py"
    lines = script.read_text().partition('\n"""\n')[2].splitlines()
    added = [line for line in lines if line.endswith("  # +")]
    assert len(added) <= 10
    assert all(line in added for line in lines if any(word in line for word in ("mw.", "run.", "anager", "meshwright")))
    two = run(script, tmp_path, 2)
    assert [line["step"] for line in two if "eval_loss" in line] == [20, 40, 60, 80, 100]
    assert two[-1]["eval_accuracy"] > 0.95
    # One worker takes the second half again, from the middle of an epoch.
    shutil.rmtree(tmp_path / "runs/spirals/checkpoints/step-100")
    one = run(script, tmp_path, 1)
    assert one[:50] == two[:50]
    assert one[50]["seconds"] != two[50]["seconds"]
    assert_same_log(one, two, 1e-3)
