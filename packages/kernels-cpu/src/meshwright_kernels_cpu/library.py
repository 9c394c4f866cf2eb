"""Finds the compiled library, and the instruction set to use."""

import ctypes
import os
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from meshwright import UsageError
from meshwright.errors import suggest

#: From the plainest to the best. The library knows each by its index.
INSTRUCTION_SETS = ("portable", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx")
#: The environment variable that chooses one of them.
VARIABLE = "MESHWRIGHT_CPU_INSTRUCTIONS"
_REBUILD = (
    "In a clone of Meshwright, run: pip install --force-reinstall --no-deps --no-cache-dir "
    "./packages/core ./packages/kernels-cpu"
)


def _folder() -> Path:
    return Path(str(distribution("meshwright-kernels-cpu").locate_file("meshwright_kernels_cpu.libs")))


@cache
def library() -> ctypes.CDLL:
    """Load the library. MESHWRIGHT_CPU_LIBRARY names another build, such as one with a sanitizer."""
    loaded = ctypes.CDLL(os.environ.get("MESHWRIGHT_CPU_LIBRARY") or str(_folder() / "kernels.so"))
    loaded.meshwright_run.restype = ctypes.c_char_p
    return loaded


def obstacle(framework: str) -> str | None:
    """Why the kernels cannot run in this framework, or None if they can."""
    remedy = f"Install a C++ compiler (GCC 11 or Clang 14, or later). {_REBUILD}"
    failure = _folder() / "failure.txt"
    if failure.exists():
        return f"they were not built, because {failure.read_text(encoding='utf-8')}. {remedy}"
    try:
        loaded = library()
    except OSError as error:
        return f"their library cannot be loaded ({error}). {remedy}"
    if framework == "jax" and not hasattr(loaded, "meshwright_xla"):
        return f"they were built without jaxlib's header, which build isolation brings. {_REBUILD}"
    instruction_set()  # Raises if the variable is wrong.
    return None


def available() -> list[str]:
    """The instruction sets that this processor has, from the plainest to the best."""
    return [name for number, name in enumerate(INSTRUCTION_SETS) if library().meshwright_has(number)]


@cache
def instruction_set() -> int:
    """The index of the instruction set to use: the one that the variable names, or else the best."""
    name = os.environ.get(VARIABLE, "").strip().lower() or available()[-1]
    if name not in INSTRUCTION_SETS:
        raise UsageError(f"{VARIABLE} is {name!r}, which is no instruction set. {suggest(name, INSTRUCTION_SETS)}")
    if name not in available():
        raise UsageError(f"{VARIABLE} is {name!r}, which this processor lacks. Use {', '.join(available())}.")
    return INSTRUCTION_SETS.index(name)
