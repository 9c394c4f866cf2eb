"""The suite again, in builds with AddressSanitizer. The emulated one has the tiles of every instruction set."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from choosing import slow

HOOK = Path(__file__).parents[2] / "hatch_build.py"
SANITIZED = "-O1", "-fsanitize=address"
# What few machines can run: AMX's tiles, and the large matmuls in bf16.
EMULATED_BF16 = "bfloat16 and (amx and (attention_of_any or adapters_of_any) or avx512-bf16 and fused_layers)"


def runtime(name):
    found = subprocess.run(["c++", f"-print-file-name={name}"], capture_output=True, text=True, check=True)
    return found.stdout.strip()


@pytest.mark.parametrize(
    ("emulated", "sets", "unused"),
    [
        (False, "avx2", ["avx512_bf16", "avx512", "portable"]),
        slow(False, "not portable", ["portable"]),
        (True, EMULATED_BF16, ["avx512", "avx2", "portable"]),
        slow(True, "(amx or avx512-bf16) and bfloat16", ["avx512", "avx2", "portable"]),
        slow(False, "portable", []),
        slow(True, "avx", []),
    ],
)
def test_no_access_is_out_of_bounds(tmp_path, emulated, sets, unused):
    runpy.run_path(str(HOOK))["compile_library"](tmp_path / "kernels.so", SANITIZED, emulated=emulated, unused=unused)
    # The sanitizer must come first, and find the C++ library whose exceptions it intercepts.
    environment = {"LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"}
    environment["MESHWRIGHT_CPU_LIBRARY"] = str(tmp_path / "kernels.so")
    command = sys.executable, "-m", "pytest", "-qs", "-k", sets, Path(__file__).with_name("test_suite.py")
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]
    assert " passed" in done.stdout
