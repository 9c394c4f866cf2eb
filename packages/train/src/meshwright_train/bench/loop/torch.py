"""The loops that `bench loop` times. Each calls `work` at every step, and reports the tensor that it returns."""

import logging
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from meshwright_train import Manager
from meshwright_train.extensions import Snapshot

Work = Callable[[], torch.Tensor]


def _ours(out: Path, steps: int, work: Work, *, saves: bool = False) -> None:
    extensions = [Snapshot()] if saves else []
    with Manager(out=out, steps=steps, extensions=extensions) as manager:
        for _ in manager:
            manager.report(loss=work())


def _pfn_extras(out: Path, steps: int, work: Work, *, every: int) -> None:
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
    module_class = type("Module", (lightning.LightningModule,), methods)  # mypy cannot see the base class.
    module = module_class()
    module.automatic_optimization = False
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=lightning.loggers.CSVLogger(out),
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        trainer.fit(module, range(steps))


#: By name, a function of a folder, a count of steps and `work`. The first is the one to which the ratios refer.
VARIANTS: dict[str, Callable[..., None]] = {
    "meshwright, a line a step": _ours,
    "meshwright, with a Snapshot too": partial(_ours, saves=True),
    "pytorch-pfn-extras, a line a step": partial(_pfn_extras, every=1),
    "pytorch-pfn-extras, a line in 100 steps": partial(_pfn_extras, every=100),
    "Lightning, a line in 50 steps": _lightning,
}


def seconds_per_step(variant: Callable[..., None], out: Path, steps: int) -> float:
    """The mean from the first step to the last, and so without the loop's start."""
    times: list[float] = []
    loss = torch.tensor(1.2345)

    def work() -> torch.Tensor:
        times.append(time.perf_counter())
        return loss

    variant(out, steps, work)
    assert len(times) == steps
    return (times[-1] - times[0]) / (steps - 1)


def resident_bytes(out: Path, steps: int) -> list[int]:
    """This process's resident memory after each tenth of a manager's steps."""
    import psutil

    process = psutil.Process()
    samples = []
    with Manager(out=out, steps=steps) as manager:
        for step in manager:
            manager.report(loss=torch.tensor(1 / (step + 1)))
            if (step + 1) % (steps // 10) == 0:
                samples.append(process.memory_info().rss)
    return samples
