"""Compiles the kernels into the wheel. Where that fails, the wheel holds the reason in their place."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = Path(__file__).parent / "native"
_FLAGS = "-std=c++17 -O3 -fPIC -pthread -fvisibility=hidden -fno-exceptions -fno-rtti -fno-strict-aliasing"
_FLAGS += " -fno-math-errno -ffp-contract=fast -Wno-psabi"
_AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"
# Each instruction set's lanes, whether it multiplies pairs of bf16, and its flags.
_INSTRUCTION_SETS = {
    "avx512_bf16": (16, 1, f"{_AVX512} -mavx512bf16"),
    "avx512": (16, 0, _AVX512),
    "avx2": (8, 0, "-mavx2 -mfma"),
    "portable": (4, 0, ""),
}


def compile_library(
    target: Path, flags: Sequence[str] = (), *, emulated: bool = False, unused: Sequence[str] = ()
) -> None:
    """Compile and link the shared library.

    Args:
        target: The file to write.
        flags: More flags for the compiler.
        emulated: Build every instruction set with its own widths and tiles, from instructions that any processor has.
        unused: Instruction sets that will not be run, and so are built in the quickest way.
    """
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *flags]
    units = _translation_units(emulated=emulated)
    for name in units.keys() & unused:
        units[name] += ["-O0", "-fno-sanitize=all"]

    def run(*arguments: Any) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True, errors="replace")

    def compile_unit(unit: list[Any], path: Path) -> None:
        run("-c", *unit, "-o", path)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = [Path(folder, f"{name}.o") for name in units]
        list(threads.map(compile_unit, units.values(), objects))  # Reading the results raises the first error.
        run("-shared", *objects, "-o", target)


def _translation_units(*, emulated: bool) -> dict[str, list[Any]]:
    """The source file and flags of each object file, by name."""
    units: dict[str, list[Any]] = {}
    for name, (lanes, pairs, set_flags) in _INSTRUCTION_SETS.items():
        if emulated or name == "portable" or platform.machine() == "x86_64":
            units[name] = [_SOURCE / "kernels.cpp", f"-DNAME={name}_kernels", f"-DLANES={lanes}", f"-DPAIRS={pairs}"]
            if not emulated:
                units[name] += set_flags.split()
    units["library"] = [_SOURCE / "library.cpp"]
    if emulated:
        units["library"].append("-DEMULATED")
    jaxlib = find_spec("jaxlib")
    if jaxlib and jaxlib.origin:
        units["xla"] = [_SOURCE / "xla.cpp", "-I", Path(jaxlib.origin).with_name("include")]
    return units


class CustomBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = Path(tempfile.mkdtemp())
        if reason := _failure(self.folder / "kernels.so"):
            (self.folder / "failure.txt").write_text(reason, encoding="utf-8")
            self.app.display_warning(f"The CPU kernels were not built: {reason}.")
        # Beside the package, where an editable install has it too.
        key = "force_include_editable" if version == "editable" else "force_include"
        build_data[key][str(self.folder)] = "meshwright_kernels_cpu.libs"
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.folder)


def _failure(target: Path) -> str | None:
    """Build the library, and return why that failed, if it did."""
    if sys.platform == "win32":
        return "they need GCC or Clang, and POSIX threads"
    try:
        compile_library(target)
    except OSError as error:
        return f"no C++ compiler could be run ({error})"
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines() or [f"status {error.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[-1])
        return f"the compiler failed ({first_error})"
    return None
