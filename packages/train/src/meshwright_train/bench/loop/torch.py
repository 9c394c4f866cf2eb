"""The contenders. Each calls `work` at every step, and reports the tensor that it returns."""

import logging
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from meshwright_train import Manager
from meshwright_train.extensions import Snapshot

Work = Callable[[], torch.Tensor]


def _ours(out: Path, steps: int, work: Work, *, saves: bool = False) -> None:
    with Manager(out=out, steps=steps, extensions=[Snapshot()] * saves) as manager:
        for _ in manager:
            manager.report(loss=work())


def _pfn(out: Path, steps: int, work: Work, *, every: int) -> None:
    ppe = import_module("pytorch_pfn_extras")
    log = ppe.training.extensions.LogReport(trigger=(every, "iteration"), filename="log.jsonl", append=True)
    extensions = [log, ppe.training.extensions.ProgressBar(out=sys.stderr)]
    manager = ppe.training.ExtensionsManager({}, {}, 1, iters_per_epoch=steps, out_dir=str(out), extensions=extensions)
    for _ in range(steps):
        with manager.run_iteration():
            ppe.reporting.report({"loss": work()})


def _lightning(out: Path, steps: int, work: Work) -> None:
    lightning = import_module("lightning.pytorch")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    methods = {
        "training_step": lambda self, batch: self.log("loss", work(), prog_bar=True),
        "configure_optimizers": lambda self: None,
    }
    module = type("Module", (lightning.LightningModule,), methods)()
    module.automatic_optimization = False
    off = {"enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=lightning.loggers.CSVLogger(out), **off)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        trainer.fit(module, range(steps))


CONTENDERS: dict[str, Callable[..., None]] = {
    "meshwright, a line a step": _ours,
    "meshwright, with a Snapshot too": partial(_ours, saves=True),
    "pytorch-pfn-extras, a line a step": partial(_pfn, every=1),
    "pytorch-pfn-extras, a line in 100 steps": partial(_pfn, every=100),
    "Lightning, a line in 50 steps": _lightning,
}


def seconds_a_step(contender: Callable[..., None], out: Path, steps: int) -> float:
    """From the first step to the last, and so without any contender's start."""
    times = list[float]()
    loss = torch.tensor(1.2345)

    def work() -> torch.Tensor:
        times.append(time.perf_counter())
        return loss

    contender(out, steps, work)
    assert len(times) == steps
    return (times[-1] - times[0]) / (steps - 1)


def resident_bytes(out: Path, steps: int) -> list[int]:
    """After each tenth of the steps."""
    process = import_module("psutil").Process()
    found = list[Any]()
    with Manager(out=out, steps=steps) as manager:
        for step in manager:
            manager.report(loss=torch.tensor(1 / (step + 1)))
            if (step + 1) % (steps // 10) == 0:
                found.append(process.memory_info().rss)
    return found
