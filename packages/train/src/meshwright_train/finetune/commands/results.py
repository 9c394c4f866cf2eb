"""Finds the model that `eval` and `generate` work with: a plan's result, a run's folder, or a kept step."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from meshwright import Plan, UsageError
from meshwright.options import is_url
from meshwright_train.finetune.checkpoints import open_store
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.commands.export import write_kept_step
from meshwright_train.finetune.run_folder import default_out, read_record

# A result holds what the other keys of [model] did.
_STILL_NEEDED = ("token", "cache_dir", "offline", "trust_remote_code", "remat", "mlp_chunk")
_log = logging.getLogger("meshwright.train")


def with_out(plan: Plan) -> Plan:
    """The plan with its run's folder. A run's own plan.json stands for the folder that it is in now."""
    flags = click.get_current_context().params
    file: Path | None = flags["plan_file"]
    is_moved = flags["out"] is None and not any(setting.startswith("out=") for setting in flags["settings"])
    if is_moved and file is not None and file.name == "plan.json" and read_record(file.parent):
        return plan.replace({"out": file.parent.absolute()})
    if plan.out is None and plan.model.origin is not None:  # A worker's own folder may be another.
        return plan.replace({"out": default_out(plan.model.origin)})
    return plan


@contextmanager
def with_trained_model(plan: Plan) -> Iterator[Plan]:
    """The plan for the model that the user means, which it names on standard error."""
    run, step = _run_meant(plan)
    if run is None:
        if plan.model.origin is not None:
            _log.info("Using the model %s", plan.model.origin)
        yield plan
    elif step is None and "result" in (read_record(run) or {}) and (run / "model").is_dir():
        _log.info("Using the trained model in %s", run / "model")
        yield _for_folder(plan, run / "model")
    else:
        if getattr(plan.section("executor"), "is_remote", False):
            raise UsageError(f"Other hosts cannot take a kept step of {run}. Export it, and name that folder.")
        quieten_libraries()
        with TemporaryDirectory(prefix="meshwright-") as scratch:
            number = write_kept_step(run, step, Path(scratch, "model"))
            _log.info("Using step %d of the run in %s", number, run)
            yield _for_folder(plan, Path(scratch, "model"))


def _run_meant(plan: Plan) -> tuple[Path | None, str | None]:
    """A run's folder, and the kept step if one is named."""
    flags = click.get_current_context().params
    named = Path(plan.model.name or "")
    is_flagged = flags["model"] is not None or any(it.startswith("model.name=") for it in flags["settings"])
    if not is_flagged and (out := with_out(plan).out) is not None and (record := read_record(out)) is not None:
        if is_url(str(out)):
            raise UsageError(f"This plan's run is at {out}. Copy it here and name that folder, or name another model.")
        folder = record.get("checkpoint_folder")
        if "result" in record or open_store(Plan(out=out, checkpoint={"folder": folder}), {}).steps():
            return Path(out), None
    if flags["out"] is not None:
        if not is_flagged:
            raise UsageError(f"{flags['out']} holds no trained model. Name a run's folder, or remove --out.")
        _log.warning("--model names the model, so --out has no effect.")
    if plan.model.name is None or not named.is_dir():
        return None, None
    if read_record(named) is not None:
        return named, None
    if (step := re.fullmatch(r"step-(\d+)", named.name)) and (named / "manifest.json").is_file():
        if read_record(named.parent.parent) is None:
            raise UsageError(f"{named} is in no run's folder. Export it with `meshwright export RUN_DIR --step N`.")
        return named.parent.parent, step[1]
    return None, None


def _for_folder(plan: Plan, folder: Path) -> Plan:
    kept = {key: getattr(plan.model, key) for key in _STILL_NEEDED if key in plan.model.model_fields_set}
    return plan.replace({"model": {"name": folder, **kept}, "lora": None, "rotary": None})
