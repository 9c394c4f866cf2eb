"""Builds and installs the packages as a user would, and runs the main job there."""

import ast
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest

import tiny
from choosing import slow
from commands import torchrun, torchrun_environment
from meshwright.installing import NEEDS

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.name for path in (ROOT / "packages").iterdir())
# What nox sets for its own environment must not steer the installers that the tests run.
NOX = ("UV_CONSTRAINT", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT", "VIRTUAL_ENV")
ENVIRONMENT = {key: value for key, value in os.environ.items() if key not in NOX}
# The modules whose distribution has another name.
MODULES = {
    "PIL": "pillow",
    "meshwright": "meshwright-core",
    "yaml": "pyyaml",
    "mlflow": "mlflow-skinny",
    "orbax": "orbax-checkpoint",
}
MODULES |= {"functorch": "torch", "cupy": "cupy-cuda13x"}
IMPORT_ALL = """
import importlib, json, pathlib, sys
missing, root = set(), pathlib.Path(importlib.import_module(sys.argv[1]).__file__).parent
for path in root.rglob("*.py"):
    try:
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        importlib.import_module(name.removesuffix(".__init__").removesuffix(".__main__"))
    except ModuleNotFoundError as error:
        missing.add(error.name.partition(".")[0])
print(json.dumps(sorted(missing)))
"""
# The command, which then says how often it has called the outside plugin.
COUNTING = """
import atexit, collections, json, pathlib
from meshwright.cli import main
from meshwright_int4 import kernel, quantizer

def count(owner, name, calls=collections.Counter()):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: calls.update([name]) or function(*args))
    atexit.register(lambda: pathlib.Path("calls.json").write_text(json.dumps(calls)))

count(kernel, "quantized_matmul"), count(quantizer.Int4, "quantize")
main()
"""

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="installing from a git URL needs git")


def run(*command, cwd, status=0, **variables):
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("clone") / "meshwright"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "dist"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """Builds a package of the clone, or the one in another of its folders, on first use."""

    @cache
    def build(name, home="packages"):
        folder, hatch = clone / home / name, (sys.executable, "-m", "hatch", "--data-dir", clone.parent / "hatch")
        version = run(*hatch, "version", cwd=folder).strip()
        run(*hatch, "build", cwd=folder)
        (source,) = folder.glob(f"dist/meshwright_*-{version}.tar.gz")
        (found,) = folder.glob(f"dist/{source.name.removesuffix('.tar.gz')}-py3-none-*.whl")
        return found

    return build


@pytest.fixture
def environment(tmp_path):
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env", cwd=tmp_path)
    if (
        sys.pycache_prefix and (shared := Path(sys.pycache_prefix, "shared")).is_dir()
    ):  # nox's bytecode of torch and JAX.
        (own := shared.parent / tmp_path.relative_to(tmp_path.anchor)).mkdir(parents=True, exist_ok=True)
        (own / "env").unlink(missing_ok=True)
        (own / "env").symlink_to(shared)
    yield tmp_path / "env"
    shutil.rmtree(tmp_path / "env")


def install(environment, installer, *requirements):
    python = environment / "bin/python"
    pip = ["pip", "--python", python, "install", "--no-compile"]
    run(
        sys.executable,
        "-m",
        *(pip if installer == "pip" else ["uv", "pip", "install", "--python", python]),
        *("-c", "constraints.txt", *requirements),
        cwd=environment.parent,
    )


@pytest.mark.parametrize(
    ("source", "framework", "installer"),
    [
        ("git", "jax", "uv"),  # The outside plugin's test has wheels and PyTorch.
        slow("git", "jax", "pip"),
        slow("git", "torch", "uv"),
        slow("wheels", "jax", "uv"),
        slow("wheels", "torch", "uv"),
    ],
)
def test_the_main_job_runs_with_one_framework(clone, wheel, environment, files, tmp_path, source, framework, installer):
    if source == "git":
        install(environment, installer, f"meshwright[{framework}] @ git+{clone.as_uri()}")
    else:
        install(environment, installer, *(f"{wheel(name)}[{framework}]" for name in PACKAGES))
    other, command = {"torch": "jax", "jax": "torch"}[framework], environment / "bin/meshwright"
    assert f"{other} is not installed" in (listed := run(command, "plugins", cwd=tmp_path))
    assert f"ok  kernels     cpu ({framework}): adapter_gradients, attention" in listed
    assert len(list(environment.glob("lib/*/site-packages/meshwright*/py.typed"))) == len(PACKAGES)

    job = "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--json", "--set=precision.name=32-true"
    settings = "quant.name=nf4", "lora.rank=4", "optimizer.lr=0.01", "train.steps=3", f"data.eval={files[1]}"
    result = json.loads(run(command, "train", *job, "--out", "run", *(f"--set={s}" for s in settings), cwd=tmp_path))
    assert result["eval_loss"] < result["eval_loss_before"]
    run(command, "export", "run", "--to", "merged", "--out", "merged", cwd=tmp_path)
    merged = json.loads(run(command, "eval", *job, "--model", "merged", "--data", files[1], cwd=tmp_path))
    assert merged["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)
    assert f'pip install ".[{other}]"' in run(command, "train", *job, "--framework", other, cwd=tmp_path, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_an_own_loop_runs_on_two_processes_and_resumes_on_three(clone, environment, tmp_path, framework):
    install(environment, "uv", *{"torch": ["torch"], "jax": ["jax", "flax"]}[framework])  # Which pip does slowly.
    names = {"core": f"[{framework}]", "sharding": "", "checkpoint": ""}
    url = f"git+{clone.as_uri()}#subdirectory=packages"
    install(environment, "pip", *(f"meshwright-{name}{extra} @ {url}/{name}" for name, extra in names.items()))
    assert len(list(environment.glob("lib/*/site-packages/meshwright*/py.typed"))) == 3
    python, script = environment / "bin/python", clone / f"examples/own_loop/in_{framework}.py"

    def losses(processes, *arguments):
        meeting = tmp_path / f"meeting-{processes}"
        if framework == "torch":
            commands = [([python, *torchrun(processes, meeting), script, *arguments], torchrun_environment(meeting))]
        else:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": processes}
            commands = [([python, script, *arguments], world | {"RANK": rank}) for rank in range(processes)]
        with ThreadPoolExecutor(processes) as pool:
            printed = "".join(pool.map(lambda each: run(*each[0], cwd=tmp_path, **each[1]), commands))
        return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]

    first, second = losses(2, "moved", 4), losses(3, "moved", 9)
    assert (len(first), len(second)) == (4, 5)
    assert first + second == pytest.approx(losses(1, "alone", 9), rel=1e-5)
    steps = json.loads(run(environment / "bin/meshwright", "checkpoint", "verify", "moved", "--json", cwd=tmp_path))
    assert [(step["step"], step["processes"]) for step in steps] == [(8, 3), (9, 3)]


def declared(name, extras=False):
    """The distributions that a package names, and those that these bring if they are ours."""
    project = tomllib.loads((ROOT / "packages" / name / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = [line for lines in project["optional-dependencies"].values() for line in lines]
    names = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + optional * extras}
    return names | {project["name"]} | ({"torch", "jax", "flax"} if extras else set())


def distribution(module):
    return MODULES.get(module, module.replace("_", "-").lower())


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_declares_what_it_imports(name):
    imported = set()
    for path in (ROOT / "packages" / name).glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    assert set(map(distribution, imported - sys.stdlib_module_names)) - declared(name, extras=True) == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_a_wheel_alone_lacks_only_its_extras(wheel, environment, tmp_path, name):
    install(environment, "uv", *map(wheel, {"core", *NEEDS.get(name, ()), name}))
    listed = json.loads(run(environment / "bin/meshwright", "plugins", "--json", cwd=tmp_path))
    assert {plugin["name"]: plugin["error"] for plugin in listed} == dict.fromkeys({"core", *NEEDS.get(name, ()), name})
    package = f"meshwright_{name.replace('-', '_')}".removesuffix("_core")
    missing = json.loads(run(environment / "bin/python", "-c", IMPORT_ALL, package, cwd=tmp_path))
    assert set(map(distribution, missing)) <= declared(name, extras=True) - declared(name)


def test_from_core_alone_each_message_has_the_command_that_mends_it(clone, environment, tmp_path):
    install(environment, "uv", f"meshwright-core @ git+{clone.as_uri()}#subdirectory=packages/core")
    python = environment / "bin/python", "-c"
    assert "./packages/train" in run(environment / "bin/meshwright", "train", cwd=tmp_path, status=2)
    layer = "import torch; print(mw.prepare(torch.nn.Linear(64, 2), mw.Plan(quant={'name': 'nf4'})).codes.shape)"
    for code, printed in {
        "print(mw.quantize(np.ones(64), 'nf4').codes[0])": "255",
        "print(mw.Plan(executor={'name': 'ray'}).executor.name)": "ray",
        f"mw.start(mw.Plan()).close(); {layer}": "torch.Size([2, 32])",
    }.items():
        script = f"import meshwright as mw, numpy as np; {code}"
        advice = run(*python, script, cwd=tmp_path, status=1).partition("In a clone of Meshwright, run: pip install")[2]
        install(environment, "uv", *(word.replace("./", f"{clone}/") for word in shlex.split(advice)))
        assert run(*python, script, cwd=tmp_path) == f"{printed}\n"
    assert len(list(environment.glob("lib/*/site-packages/meshwright*/py.typed"))) == 3


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_an_outside_plugin_passes_the_suites_and_trains(clone, wheel, environment, files, tmp_path, framework):
    ours = [f"{wheel(name)}[{framework}]" for name in ("core", *NEEDS["train"], "train")]
    install(environment, "uv", *ours, wheel("plugin", "examples"), "pytest")
    python, command, example = environment / "bin/python", environment / "bin/meshwright", clone / "examples/plugin"
    assert re.search(r"int4  \(meshwright-int4 0.1.0\)\n  ok ", run(command, "plugins", cwd=tmp_path))
    shutil.copytree(example / "tests", tmp_path / "tests")
    assert "3 passed" in run(python, "-m", "pytest", "tests", cwd=tmp_path)

    job = (
        example / "plan.toml",
        "--model",
        tiny.save(tmp_path / "base", "llama"),
        "--json",
        "--set=precision.name=32-true",
    )
    data = "--data", files[0], f"--set=data.eval={files[1]}"
    result = json.loads(run(python, "-c", COUNTING, "train", *job, *data, "--out", "run", cwd=tmp_path))
    assert result["eval_loss"] < result["eval_loss_before"]
    calls = json.loads((tmp_path / "calls.json").read_text())
    assert calls["quantize"] >= 14  # The model's linear layers.
    assert calls["quantized_matmul"] >= {"torch": 14 * 10, "jax": 7}[framework]  # In each step, or in one trace.
    # The result names its base's format, and the reference gives the kernel's loss.
    flags = (
        "--model",
        "run/model",
        "--data",
        files[1],
        "--json",
        "--set=precision.name=32-true",
        "--set=data.seq_len=128",
    )
    again = json.loads(
        run(python, "-c", COUNTING, "eval", *flags, "--set=kernels.quantized_matmul=reference", cwd=tmp_path)
    )
    assert again["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)
    assert json.loads((tmp_path / "calls.json").read_text()).keys() == {"quantize"}


def test_the_manual_shows_the_outside_plugins_own_files():
    page, example = (ROOT / "docs/plugins.md").read_text(encoding="utf-8"), ROOT / "examples/plugin"
    for path in [*example.glob("src/*/[!_]*.py"), *example.glob("tests/*.py")]:
        assert f"```python\n{path.read_text(encoding='utf-8')}```" in page, path
    tables = "".join((example / name).read_text(encoding="utf-8") for name in ("pyproject.toml", "plan.toml"))
    assert [block in tables for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)] == [True, True]


def test_without_a_compiler_the_install_succeeds_and_says_why_the_kernels_are_missing(clone, environment, tmp_path):
    folders = [clone / "packages" / name for name in ("core", "quant", "kernels-cpu")]
    python = environment / "bin/python"
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *folders, cwd=tmp_path, CXX="no-such-c++")
    listed = run(environment / "bin/meshwright", "plugins", cwd=tmp_path)
    assert re.search(r"no  kernels +cpu \(numpy\).*\n.*not built, because no C\+\+ compiler.*no-such-c", listed)
    code = "import meshwright as mw, numpy as np; print(mw.quantize(np.ones(64, 'f'), 'nf4').codes[0])"
    assert run(python, "-W", "error", "-c", code, cwd=tmp_path) == "255\n"
