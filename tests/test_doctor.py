"""`meshwright doctor`, on this machine and on ones that are broken on purpose."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from commands import COMMAND
from meshwright import accelerators
from meshwright.accelerators import host_memory
from meshwright_train.finetune import doctor
from meshwright_train.finetune.doctor import devices, kernels

# A plugin whose norm is off by half, and which passes for the fastest.
BROKEN = """
from meshwright import hookimpl
from meshwright.descriptions import Kernel
from meshwright.ops._norm import reference

MESHWRIGHT_API = 1

def norm(*arrays, **options):
    return 1.5 * reference(*arrays, **options)

@hookimpl
def meshwright_kernels():
    yield Kernel("hasty", "hasty:norm", op="norm", frameworks=("torch",), priority=99, checked={checked})
"""


def examined(**environment):
    done = subprocess.run(
        [*COMMAND, "doctor", "--json"], env=os.environ | environment, capture_output=True, check=False
    )
    checks = {check.pop("name"): check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == any(check["status"] == "failed" for check in checks.values())
    return checks


def with_status(checks, status):
    return {name: check["detail"] for name, check in checks.items() if check["status"] == status}


def test_it_passes_here_and_tries_a_collective():
    checks = examined(JAX_NUM_CPU_DEVICES="2")
    assert with_status(checks, "ok").keys() == checks.keys()
    parts = {f"{framework} {part}" for framework in ("torch", "jax") for part in ("devices", "kernels", "step")}
    assert checks.keys() >= {"versions", "plugins", *parts}
    assert "jax collective" in checks or "cpu serves" not in checks["jax kernels"]["detail"]


@pytest.mark.parametrize("checked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_names_a_broken_kernel_and_a_missing_framework(tmp_path, checked):
    """A kernel that does not ask to be checked is found out by the step."""
    (tmp_path / "hasty.py").write_text(BROKEN.format(checked=checked))
    (about := tmp_path / "hasty-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: hasty\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[meshwright]\nhasty = hasty\n")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['flax'] = None\n")
    checks = examined(PYTHONPATH=os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]))
    assert with_status(checks, "warning").keys() == {"jax"}
    assert (
        'flax is not installed, so nothing can train in jax. In a clone of Meshwright, run: pip install ".[jax]"'
        in checks["jax"]["detail"]
    )
    ((name, detail),) = with_status(checks, "failed").items()
    if checked:
        assert (name, detail.partition(" on ")[0]) == (
            "torch norm",
            "The hasty kernel is set aside: it failed its check against the reference",
        )
    else:
        assert name == "torch step"
        assert "hasty serves norm" in checks["torch kernels"]["detail"]


def test_it_names_a_missing_compiler(tmp_path, monkeypatch):
    """The failure is the one that the build itself leaves in the wheel."""
    build = Path(__file__).parent.parent / "packages/kernels-cpu/hatch_build.py"
    code = (
        f"import runpy, pathlib; print(runpy.run_path({str(build)!r})['_failure'](pathlib.Path('kernels.so')), end='')"
    )
    (tmp_path / "hatchling/builders/hooks/plugin").mkdir(parents=True)
    (tmp_path / "hatchling/builders/hooks/plugin/interface.py").write_text("BuildHookInterface = object")
    reason = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"CXX": "no-such-c++"}
    )
    (tmp_path / "failure.txt").write_bytes(reason)
    monkeypatch.setattr("meshwright_kernels_cpu.library._folder", lambda: tmp_path)
    monkeypatch.setattr("meshwright.modules.torch.find_device", lambda _: sys.modules["torch"].device("cpu"))
    (check,) = kernels.checks("torch")
    assert check.status == "warning"
    assert "no C++ compiler could be run" in check.detail
    assert "Install a C++ compiler" in check.detail
    assert "portable serves packed attention" in check.detail


@pytest.mark.parametrize(
    ("worker", "words"),
    [("import os; os.abort()", "ended with status -6"), ("import time; time.sleep(9)", "did not end in 1 s")],
)
def test_a_crash_or_a_hang_is_a_failed_check(command, monkeypatch, worker, words):
    monkeypatch.setattr(doctor, "_WORKER", worker)
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 1)
    assert command("doctor", status=1).stdout.count(words) == 6


@pytest.mark.parametrize(("framework", "advice"), [("torch", "Install a build of torch"), ("jax", '".[jax-cuda]"')])
def test_a_gpu_that_the_framework_misses_is_named(monkeypatch, framework, advice):
    monkeypatch.setattr(accelerators, "has_nvidia_driver", lambda: True)
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert advice in accelerators.unused_gpu_warning(framework, "cpu")
    assert accelerators.unused_gpu_warning(framework, "cuda") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert accelerators.unused_gpu_warning(framework, "cpu") is None


@pytest.mark.slow
def test_pytorchs_collective_runs_in_workers():
    assert devices.collective("torch", 2).status == "ok"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/jobs/7",
            {
                "jobs/7/memory.max": "max",
                "jobs/memory.max": "9000",
                "jobs/memory.current": "5000",
                "jobs/memory.stat": "anon 1\ninactive_file 2000\n",
            },
        ),
        ("0::/", {"memory.max": "7000", "memory.current": "1000"}),
        (
            "4:cpu:/\n3:memory:/docker/a",
            {"memory/memory.limit_in_bytes": "8000", "memory/memory.usage_in_bytes": "2000"},
        ),
    ],
    ids=["a job", "a container", "version 1"],
)
def test_the_free_memory_is_within_any_limit(tmp_path, membership, files):
    assert host_memory.free_bytes(tmp_path) > 10**8
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory.free_bytes(tmp_path) == 6000
