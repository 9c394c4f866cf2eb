"""One process of `meshwright doctor`, which writes each check to a file as soon as it has it."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from meshwright.errors import summary
from meshwright_train.finetune.doctor.check import Check


def main(framework: str, group: str, results_path: str) -> None:
    """Run one group of checks, and append each to a file as a line of JSON."""
    # The other groups use the same device meanwhile.
    os.environ |= {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with Path(results_path).open("a", encoding="utf-8") as file:
        try:
            for check in _checks(framework, group):
                print(json.dumps(asdict(check)), file=file, flush=True)
        except Exception as error:
            detail = f"{summary(error)}. Mend any other failure first. If there is none, install {framework} again."
            failure = Check(f"{framework} {group}", "failed", detail)
            print(json.dumps(asdict(failure)), file=file)


def _checks(framework: str, group: str) -> Iterator[Check]:
    """Only this group is imported, and only now, so that a broken import is a failed check."""
    if group == "devices":
        from . import devices

        return devices.checks(framework)
    if group == "kernels":
        from . import kernels

        return kernels.checks(framework)
    from . import step

    return step.checks(framework)
