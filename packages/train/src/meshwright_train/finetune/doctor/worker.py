"""One process of `meshwright doctor`, which writes each check to a file as soon as it has it."""

import json
import os
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from meshwright.errors import summary
from meshwright_train.finetune.doctor.check import Check


def main(framework: str, part: str, answers: str) -> None:
    # The other parts use the same device meanwhile.
    os.environ |= {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with Path(answers).open("a", encoding="utf-8") as file:
        try:
            for check in import_module(f"{__package__}.{part}").checks(framework):
                print(json.dumps(asdict(check)), file=file, flush=True)
        except Exception as error:
            detail = f"{summary(error)}. Mend any other failure first. If there is none, install {framework} again."
            print(json.dumps(asdict(Check(f"{framework} {part}", "failed", detail))), file=file)
