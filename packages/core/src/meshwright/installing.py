"""Install hints: which package or extra brings what, so that an error can give the command for a missing piece."""

from importlib.util import find_spec

from meshwright.errors import UsageError

__all__ = ["how_to_install", "needs_package", "require"]

_BENCHES = (
    *("context", "data", "dpo", "finetune", "formats", "fsdp"),
    *("generate", "grpo", "loop", "precisions", "predict", "random-model", "sft"),
)
#: By package and kind, the names that a user can ask for without having that package.
PROVIDED: dict[str, dict[str, tuple[str, ...]]] = {
    "train": {
        "sections": ("data", "objective", "optimizer", "schedule", "train", "metrics"),
        "commands": (
            "train",
            "eval",
            "generate",
            "predict",
            "chat",
            "report",
            "push",
            "data",
            "plan",
            "doctor",
            "export",
            "quantize",
            *map("bench {}".format, _BENCHES),
        ),
    },
    "layers": {
        "sections": ("model", "lora", "kernels", "attention", "rotary", "portable", "cache", "generate"),
        "kernels": ("portable",),
    },
    "quant": {
        "sections": ("quant", "precision"),
        "quantizers": (
            *("nf4", "nf4-dq", "fp4", "fp4-dq", "int8", "int8-training", "fp8"),
            *("int4-zp", "int4-actorder", "int8-zp", "int8-actorder", "mxfp4", "nvfp4"),
        ),
        "commands": ("bench quantize",),
    },
    "sharding": {"sections": ("mesh", "sharding")},
    "checkpoint": {
        "sections": ("checkpoint",),
        "commands": ("checkpoint list", "checkpoint verify", "bench checkpoint"),
    },
    "cluster": {"sections": ("executor",), "commands": ("cluster up", "cluster down", "cluster status")},
    "kernels-cpu": {"kernels": ("cpu",), "commands": ("bench kernels cpu",)},
    "kernels-gpu": {
        "sections": ("triton",),
        "kernels": ("triton", "cudnn", "cublas", "cutlass"),
        "commands": ("bench kernels gpu",),
    },
    "kernels-tpu": {"sections": ("pallas",), "kernels": ("pallas", "splash"), "commands": ("bench kernels tpu",)},
}
#: What a package needs besides core. No index has them, so a command must name them all.
NEEDS = {"train": ("checkpoint", "layers", "quant")}
#: By module, the extra that installs it.
EXTRAS = {
    **{name: name for name in ("torch", "jax", "ray", "datasets", "tensorboard", "mlflow", "wandb", "onnx")},
    "flax": "jax",
    "optax": "jax",
    "triton": "gpu",
    "jax_triton": "gpu",
    "jax_plugins": "jax-cuda",
    "libtpu": "tpu",
    "matplotlib": "plots",
    "onnxscript": "onnx",
    "rouge_score": "metrics",
    "sacrebleu": "metrics",
}
_PIP_INSTALL = "In a clone of Meshwright, run: pip install"


def provider(kind: str, name: str) -> str | None:
    """Which of Meshwright's packages provides a name, if any. A command may also be a group, such as "bench"."""
    for package, kinds in PROVIDED.items():
        if any(known == name or known.startswith(f"{name} ") for known in kinds.get(kind, ())):
            return package
    return None


def needs_package(subject: str, package: str) -> str:
    """The message for one of Meshwright's packages that is missing, with the command that installs it.

    Args:
        subject: What needs it, as the start of a sentence.
        package: Its folder under `packages/`.

    >>> print(needs_package("A mesh", "sharding").replace(". In", ".\\nIn"))
    A mesh needs the package meshwright-sharding, which is not installed.
    In a clone of Meshwright, run: pip install ./packages/core ./packages/sharding
    """
    folders = " ".join(f"./packages/{name}" for name in ("core", *NEEDS.get(package, ()), package))
    return f"{subject} needs the package meshwright-{package}, which is not installed. {_PIP_INSTALL} {folders}"


def how_to_install(*modules: str) -> str:
    """A sentence with the pip command that installs third-party modules. Empty if no extra brings any of them.

    Args:
        *modules: Their import names.
    """
    extras = list(dict.fromkeys(EXTRAS[name] for name in modules if name in EXTRAS))
    if not extras:
        return ""
    # The root's extras bring all packages, which one who has picked some does not want for a framework alone.
    only_core = set(extras) <= {"torch", "jax"} and find_spec("meshwright_train") is None
    project = "./packages/core" if only_core else "."
    return f'{_PIP_INSTALL} "{project}[{",".join(extras)}]"'


def require(*modules: str, extras: str | None = None, what: str = "This") -> None:
    """Raise a `UsageError`, with the install command, if a third-party module is missing. None is imported.

    Args:
        *modules: Their import names.
        extras: The extras that install them all, between commas. By default, each module's own.
        what: What needs them, as the start of a sentence.
    """
    if missing := [name for name in modules if find_spec(name) is None]:
        command = f'{_PIP_INSTALL} ".[{extras}]"' if extras else how_to_install(*missing)
        verb = "is" if len(missing) == 1 else "are"
        raise UsageError(f"{what} needs {', '.join(missing)}, which {verb} not installed. {command}")


def explain_import(error: BaseException) -> str | None:
    """The message for a failed import of a module that an extra installs. None for any other error."""
    if not (isinstance(error, ModuleNotFoundError) and error.name in EXTRAS):
        return None
    return f"This needs {error.name}, which is not installed. {how_to_install(error.name)}"
