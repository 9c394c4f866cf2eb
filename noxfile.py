"""Every check, each in an environment of its own. `nox -l` lists them."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.default_venv_backend = "uv"
# Two sessions at a time, since many tests start processes of their own.
nox.options.parallel = 2
nox.options.allow_parallel = True

# Otherwise every process that a test starts compiles torch and transformers again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# uv does not read pip's settings, which may point to a small CPU build of torch.
if links := os.environ.get("PIP_FIND_LINKS"):
    os.environ.setdefault("UV_FIND_LINKS", ",".join(links.split()))
os.environ["UV_CONSTRAINT"] = "constraints.txt"
# Where the spinning threads of two processes share cores, small matmuls take twenty times as long.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# Otherwise inductor starts a pool of interpreters, and one more to try each set of vector instructions.
os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}

# Each package, and the others that it declares.
PACKAGES = {
    "core": [],
    "quant": ["core"],
    "kernels-cpu": ["core"],
    "kernels-gpu": ["core"],
    "kernels-tpu": ["core"],
    "layers": ["core"],
    "sharding": ["core"],
    "cluster": ["core"],
    "checkpoint": ["core"],
    "train": ["core", "checkpoint", "layers", "quant"],
}
# Importing and tracing make millions of objects that live on. Python's collector would scan them over and over, and
# for a second at each exit.
COLLECT_RARELY = "import atexit, gc; gc.set_threshold(50_000, 20, 20); atexit.register(gc.freeze)\n"
# Tiny programs spend their time in LLVM.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
LOOPBACK_ONLY = ".ci/loopback-only"
SYSTEM_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
LARGER_MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"]
OUTSIDE = "tests/test_installing.py::test_an_outside_plugin_passes_the_suites_and_trains"
# Python, and how uv resolves what the packages declare.
VERSIONS = {"oldest": ("3.11", "lowest-direct"), "newest": ("3.14", "highest")}
# Some tests of each kind, and those that reach what differs between versions.
TELLING = [
    *(f"packages/{name}/tests/test_suite.py" for name in ("core", "quant", "checkpoint", "cluster")),
    "packages/checkpoint/tests/test_format_1.py",
    "packages/sharding/tests/test_own_loops.py",
    "packages/train/tests/test_steps.py",
    "packages/layers/tests/test_portable_kernels.py::test_ops_compile_without_a_graph_break",
    "packages/layers/tests/test_swapping.py::test_a_prepared_model_can_be_copied_and_compiled",
    "tests/test_shared_suite.py",
    "tests/test_sharding.py::test_equals_one_device[torch-2x1-llama-fsdp:2-qlora]",
    "tests/test_extended_command.py::test_a_compiled_run_equals_the_eager_one",
    "tests/test_fine_tuning.py::test_an_adapter_trains_on_in_the_other_framework",
    "tests/test_fine_tuning.py::test_bf16_mixed_follows_f32",
]
# The tests that cover most in the least time, and start no workers.
QUICK = [
    *(f"packages/core/tests/test_{name}.py" for name in ("plan", "prepare", "references", "state_map")),
    *(f"packages/checkpoint/tests/test_{name}.py" for name in ("format_1", "store")),
    "packages/sharding/tests/test_meshes_and_rules.py",
    "packages/cluster/tests/test_environments.py",
    *(f"packages/quant/tests/test_{name}.py" for name in ("adamw", "precision")),
    *(f"packages/layers/tests/test_{name}.py" for name in ("experts", "own_adapters", "stopping", "swapping")),
    *(f"packages/train/tests/test_{name}.py" for name in ("labels", "loop", "example_meanings")),
    *(f"tests/test_{name}.py" for name in ("borders", "data_commands")),
    "tests/test_docs.py::test_the_references_are_current_and_describe_everything",
    "tests/test_fine_tuning.py::test_an_adapter_trains_on_in_the_other_framework",
    "tests/test_resuming.py::test_a_run_that_was_saved_in_format_1_goes_on",
]


def install(session: nox.Session, packages: list[str], group: str, of: Path = Path()) -> None:
    """Install packages of this checkout for both frameworks, and a dependency group."""
    # uv would compile the kernels again for each command line that names them, but not for a file that does.
    listed = Path(session.create_tmp(), "packages.txt")
    listed.write_text("".join(f"-e packages/{name}[torch,jax]\n" for name in packages), encoding="utf-8")
    tools = nox.project.dependency_groups(nox.project.load_toml(of / "pyproject.toml"), group)
    session.install("-r", listed, *tools, "pytest-xdist")
    share_bytecode(session)
    for folder in Path(session.virtualenv.location).glob("lib/*/site-packages"):
        (folder / "collect_rarely.pth").write_text(COLLECT_RARELY, encoding="utf-8")


def pytest(
    session: nox.Session,
    marks: str,
    *arguments: str | Path,
    exact: bool = False,
    jailed: bool = False,
    threads: bool = False,
    programs: str = "",
) -> None:
    """Run the tests with these marks.

    Args:
        session: Whose environment runs them.
        marks: An expression for pytest's `-m`.
        *arguments: For pytest.
        exact: Let XLA generate its usual code.
        jailed: Leave the tests only loopback.
        threads: Let PyTorch use every core.
        programs: A folder of more programs for jailed tests.
    """
    command = [Path(session.bin, "pytest"), "-m", marks, *arguments, *session.posargs]
    environment = {"PATH": f"{session.bin}:{SYSTEM_PATH}:{programs}".rstrip(":")} if jailed else {}
    if not threads:  # Each of the two sessions has one core.
        environment |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    if marks == "slow":  # That session runs alone. A file's tests share groups of processes.
        command += ["-n2", "--dist=loadfile"]
    elif not exact:
        environment["XLA_FLAGS"] = QUICK_COMPILES
    session.run(*[LOOPBACK_ONLY] * jailed, *command, external=True, env=environment)


def download(session: nox.Session, models: list[str]) -> None:
    """The tests are offline, so their models are fetched before them."""
    fetch = "import meshwright as mw, meshwright_layers as ml; ml.Pretrained.download(mw.Plan(model={{'name': {!r}}}))"
    session.run("python", "-c", "; ".join(map(fetch.format, models)))


def share_bytecode(session: nox.Session) -> None:
    """uv links the same files into every environment, and each would compile them for itself."""
    environment = Path(session.virtualenv.location).resolve()
    (shared := environment.parent / "bytecode/shared").mkdir(parents=True, exist_ok=True)
    (own := shared.parent / environment.relative_to(environment.anchor)).parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        own.symlink_to(shared)
    session.env["PYTHONPYCACHEPREFIX"] = str(shared.parent)


def need(session: nox.Session, *programs: str, root: bool = False) -> None:
    """Skip the session without a network namespace, these programs or root. `.ci/run` allows no such skip."""
    reasons = [f"{name} is not installed" for name in programs if not shutil.which(name, path=SYSTEM_PATH)]
    if sys.platform != "linux" or subprocess.run([LOOPBACK_ONLY, "true"], check=False).returncode:
        reasons.append("no network namespace can be made, outside of which its servers are not started")
    elif root and os.geteuid():
        reasons.append("its daemons need root")
    if reasons:
        (session.error if os.environ.get("MESHWRIGHT_SKIP_NOTHING") else session.skip)(
            f"Here, {', and '.join(reasons)}."
        )


def from_conda_forge(session: nox.Session, package: str, program: str) -> str:
    """The folder of a program. If it is not on the path, its package's build for CPUs is installed."""
    if found := shutil.which(program):
        return str(Path(found).parent)
    need(session, "micromamba")
    prefix = Path(session.virtualenv.location, "conda").resolve()
    if not (prefix / "bin" / program).exists():
        flags = "--yes", "--quiet", "--override-channels", "--channel=conda-forge", f"--prefix={prefix}"
        session.run("micromamba", "create", *flags, f"{package}=*=cpu*", external=True)
    return str(prefix / "bin")


def on_loopback(session: nox.Session, marks: str, *files: str) -> None:
    install(session, list(PACKAGES), "clusters")
    pytest(session, marks, *(f"tests/clusters/{file}" for file in files), jailed=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, and the format of the C++."""
    session.install("ruff", "clang-format")
    native = sorted(path for end in ("h", "cpp") for path in Path("packages").glob(f"*/native/*.{end}"))
    session.run("clang-format", "--dry-run", "--Werror", *native)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


# The longest starts early, and the others pass beside it.
@nox.session
def integration(session: nox.Session, marks: str = "not slow") -> None:
    """What crosses packages, and the commands end to end."""
    install(session, list(PACKAGES), "test")
    download(session, MODELS)
    fetch = "import huggingface_hub as hub; [hub.hf_hub_download('google-t5/t5-small', file) for file in {!r}]"
    session.run("python", "-c", fetch.format(["config.json", "model.safetensors"]))
    elsewhere = ("test_installing.py", "clusters", "gpu", "rehearsed", "served", "tpu")
    pytest(session, marks, "tests", *(f"--ignore=tests/{name}" for name in elsewhere))


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source, and who may import whom."""
    install(session, list(PACKAGES), "types")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
@nox.parametrize("name", list(PACKAGES), ids=list(PACKAGES))
def package(session: nox.Session, name: str, marks: str = "not slow") -> None:
    """One package's tests and doctests, with only what it declares."""
    folder = Path("packages", name)
    install(session, [*PACKAGES[name], name], "test", of=folder)
    examples = [path for path in folder.glob("src/**/*.py") if ">>> " in path.read_text(encoding="utf-8")]
    tests = sorted(folder.glob("tests/test_*.py"))
    pytest(session, marks, "--doctest-modules", *tests, *examples, exact=name == "quant", threads=name == "cluster")


@nox.session
def cpu(session: nox.Session, marks: str = "not slow") -> None:
    """The CPU kernels, on each instruction set that this machine has, and some under AddressSanitizer."""
    install(session, ["core", "quant", "layers", "kernels-cpu"], "cpu")
    pytest(session, marks, "packages/kernels-cpu/tests/kernels", threads=True)


@nox.session
def gpu(session: nox.Session, marks: str = "not slow") -> None:
    """The Triton kernels, interpreted and compiled, and the commands on a stand-in for a GPU."""
    if sys.platform != "linux":
        session.skip("Triton exists only for Linux.")
    install(session, list(PACKAGES), "gpu")
    pytest(session, marks, "packages/kernels-gpu/tests/kernels", "tests/gpu")
    pytest(session, marks, "-p", "rehearsal", "tests/rehearsed", "tests/gpu/test_graphs.py")


@nox.session
def tpu(session: nox.Session, marks: str = "not slow") -> None:
    """The Pallas kernels, interpreted and lowered."""
    install(session, list(PACKAGES), "test")
    pytest(session, marks, "packages/kernels-tpu/tests/kernels", "tests/tpu", "--ignore=tests/tpu/test_compiled.py")


@nox.session
def ray(session: nox.Session, marks: str = "not slow") -> None:
    """Real Ray clusters on this machine, whose nodes are killed."""
    need(session)
    on_loopback(session, marks, "test_ray_training.py", "test_ray.py", "test_ray_suite.py")


@nox.session
def daemons(session: nox.Session, marks: str = "not slow") -> None:
    """Real SLURM daemons, sshd and mpirun."""
    need(session, "slurmctld", "slurmd", "sbatch", "munged", "sshd", "ssh", "mpirun", "ip", root=True)
    on_loopback(session, marks, "test_slurm.py", "test_slurm_suite.py", "test_ssh.py", "test_launchers.py")


@nox.session
def trackers(session: nox.Session) -> None:
    """TensorBoard, MLflow on a local store, and Weights & Biases offline."""
    need(session)
    session.install(*(f"-epackages/{name}" for name in (*PACKAGES["train"], "train")), "--group=trackers")
    pytest(session, "", "packages/train/tests/trackers.py", jailed=True)


@nox.session
def served(session: nox.Session, marks: str = "not slow") -> None:
    """GGUF files in the real llama.cpp, the tutorial's commands, and the report in a browser."""
    need(session, "chromium")
    llama_cpp = from_conda_forge(session, "llama.cpp", "llama-results")
    install(session, list(PACKAGES), "served")
    download(session, [MODELS[0], MODELS[2]])
    pytest(session, marks, "tests/served", jailed=True, programs=llama_cpp)


@nox.session
def site(session: nox.Session) -> None:
    """The manual as a site with search, in .nox/site/html."""
    session.install("--group=site")
    session.run("mkdocs", "build", "--strict", "--site-dir", Path(session.virtualenv.location, "html").resolve())


@nox.session
def installing(session: nox.Session, marks: str = "not slow") -> None:
    """The packages, installed outside the checkout with one framework."""
    install(session, ["core", "layers"], "installing")
    pytest(session, marks, "tests/test_installing.py", f"--deselect={OUTSIDE}", exact=True)


@nox.session
def plugin(session: nox.Session, marks: str = "not slow") -> None:
    """examples/plugin: built, installed beside the built wheels, tested, and trained with."""
    install(session, ["core", "layers"], "installing")
    pytest(session, marks, OUTSIDE, exact=True)


@nox.session(default=False, reuse_venv=True)
def quick(session: nox.Session) -> None:
    """Before a commit: ruff, mypy, the borders and a sample of the tests, in one environment that is kept."""
    install(session, list(PACKAGES), "quick")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")
    session.run("mypy")
    pytest(session, "not slow", "-q", "-n2", "--dist=loadfile", *QUICK)


@nox.session(default=False, allow_parallel=False)
def slow(session: nox.Session) -> None:
    """The longest variants of the sessions above."""
    for name in ("quant", "layers", "sharding", "train"):
        package(session, name, "slow")
    session.install("--group=peers")
    integration(session, "slow")
    installing(session, "slow")
    plugin(session, "slow")
    cpu(session, "slow")
    gpu(session, "slow")
    tpu(session, "slow")
    ray(session, "slow")
    daemons(session, "slow")


@nox.session(default=False)
@nox.parametrize(("python", "resolution"), list(VERSIONS.values()), ids=list(VERSIONS))
def versions(session: nox.Session, resolution: str) -> None:
    """The oldest and newest Python, torch, JAX and other dependencies, on some tests of each kind, or on `-- FILES`."""
    session.env["UV_CONSTRAINT"] = None
    session.install(f"--resolution={resolution}", *(f"-epackages/{name}[torch,jax]" for name in PACKAGES))
    # The tools must not move what is under test.
    frozen = session.run_install("uv", "pip", "freeze", "--exclude-editable", silent=True, stderr=None)
    (pins := Path(session.create_tmp(), "pins.txt")).write_text(str(frozen or ""), encoding="utf-8")
    session.install("-c", pins, "--group=test")
    session.run("pytest", *(session.posargs or TELLING))


@nox.session(default=False)
def libtpu(session: nox.Session) -> None:
    """The Pallas kernels and an 8B step, compiled. Not every package index has libtpu. `-- -m slow` compiles more."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        session.skip("libtpu exists only for Linux on x86-64.")
    need(session)
    install(session, list(PACKAGES), "libtpu")
    pytest(session, "not slow", "-n2", "tests/tpu/test_compiled.py", exact=True, jailed=True)


@nox.session(default=False)
def families(session: nox.Session) -> None:
    """The manual's table of families, real checkpoints, and all models that can be made tiny. Takes an hour."""
    install(session, list(PACKAGES), "test")
    download(session, [MODELS[0], *LARGER_MODELS])
    environment = {"PYTHONPATH": "tests/support", "XLA_FLAGS": QUICK_COMPILES}
    session.run("python", "tests/family_table.py", env=environment)
    sweeps = [f"tests/every_{name}.py" for name in ("family", "mesh", "wrapper")]
    session.run("pytest", "tests/real_families.py", "tests/publishers.py", *sweeps, *session.posargs)


@nox.session(default=False)
def ollama(session: nox.Session) -> None:
    """The real Ollama on our Modelfile."""
    need(session)
    programs = from_conda_forge(session, "ollama", "ollama")
    install(session, list(PACKAGES), "served")
    pytest(session, "", "tests/served/ollama.py", jailed=True, programs=programs)


@nox.session(default=False)
def kills(session: nox.Session) -> None:
    """104 SIGKILLs of `meshwright train`, after which it must end as if left alone. Takes half an hour."""
    install(session, list(PACKAGES), "test")
    session.run("python", "tests/kills.py", *session.posargs, env={"PYTHONPATH": "tests/support"})
