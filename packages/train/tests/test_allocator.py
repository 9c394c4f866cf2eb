"""The commands' tuning of glibc's malloc, seen in the page faults of a new process."""

import os
import platform
import subprocess
import sys

import pytest

CODE = """
import resource, sys
import meshwright_train.finetune.allocator

if sys.argv[1] == "tuned":
    meshwright_train.finetune.allocator.keep_freed_memory("torch")
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([b"x" * 2**20 for _ in range(50)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults(mode, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | variables
    process = subprocess.run([sys.executable, "-c", CODE, mode], env=environment, capture_output=True, check=True)
    return int(process.stdout)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_freed_memory_is_used_again_only_when_asked_and_a_users_setting_comes_first():
    tuned = faults("tuned")
    assert faults("imported") > 20 + 10 * tuned
    assert faults("tuned", MALLOC_TRIM_THRESHOLD_="0") > 20 + 10 * tuned
