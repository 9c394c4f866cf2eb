"""`meshwright export`."""

import json
import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource

from meshwright import Plan, UsageError
from meshwright.arrays import float_name
from meshwright.cli.plan_flags import json_flag
from meshwright.files.atomic import atomic_folder
from meshwright.installing import require
from meshwright.modules import backend, named_state
from meshwright.options import is_url
from meshwright_checkpoint import DamageError, Store
from meshwright_layers import Pretrained
from meshwright_train.finetune.checkpoints import commit_in, model_identity, open_store
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.run_folder import read_record
from meshwright_train.optimizers.layout import trained as trained_weights

_ON_THE_HOST: dict[str, Any] = {"device": "cpu", "precision": {"name": "32-true"}}
_log = logging.getLogger("meshwright.train")


def _local(text: str) -> Path:
    if is_url(text):
        raise UsageError(f"export works on this machine's folders, and {text} is a URL. Copy the run here first.")
    return Path(text)


@click.command()
@click.argument("run_dir", type=_local)
@click.option(
    "--to",
    type=click.Choice(["merged", "adapter", "onnx"]),
    required=True,
    help="A plain Hugging Face model, a kept step's PEFT adapter, or an ONNX graph.",
)
@click.option("--out", type=_local, metavar="DIR", required=True, help="A new folder for the result.")
@click.option("--step", metavar="N|best", help="A kept step. Default: the run's model, or else its newest step.")
@click.option(
    "--base",
    type=click.Choice(["trained", "original"]),
    default="trained",
    show_default=True,
    help="The base as the adapter saw it, quantized if it was, or as it was published.",
)
@click.option(
    "--dtype",
    metavar="DTYPE",
    default="float32",
    show_default=True,
    help="Or bfloat16, or float16.",
)
@json_flag
def export(
    run_dir: Path, to: str, out: Path, step: str | None, base: Literal["trained", "original"], dtype: str, as_json: bool
) -> None:
    """Write a run's model, or one of its kept steps, a tensor at a time."""
    quieten_libraries()
    for flag in ("base", "dtype") if to != "merged" else ():
        if click.get_current_context().get_parameter_source(flag) is not ParameterSource.DEFAULT:
            raise UsageError(f"--{flag} is for --to merged. Remove it.")
    record = read_record(run_dir)
    options = {}
    sections = _ON_THE_HOST
    if to == "onnx":
        require("onnxscript")
        sections = sections | {"framework": "torch", "kernels": {"swap": False}}
    if step is None and to != "adapter" and (record is None or ("result" in record and (run_dir / "model").is_dir())):
        pretrained = _finished(run_dir, sections)
    elif record is None:
        raise UsageError(f"{run_dir} holds no run, and so no steps. Name a run's --out folder.")
    else:
        pretrained, trained, number = _kept(run_dir, step, record, sections)
        _log.info("Exporting step %d.", number)
        options = {"trained": trained, "chat_template": record["chat_template"]}
    if to == "merged":
        pretrained.export_merged(out, base=base, dtype=float_name(dtype), **options)
    elif to == "onnx":
        _write_onnx(pretrained, out, **options)
    elif pretrained.plan.lora is None:
        raise UsageError(f"{run_dir} trained all its weights, and has no adapter. Use --to merged.")
    else:
        pretrained.save(out, **options)
    what = {"merged": "merged model", "onnx": "ONNX model"}.get(to, to)
    click.echo(json.dumps({"model": str(out.absolute())}) if as_json else f"The {what} is in {out}")


def write_kept_step(run_dir: Path, step: str | None, out: Path) -> int:
    """Write a step, by default the newest, as the run would write its result. Gives the step's number."""
    record = read_record(run_dir)
    assert record is not None
    pretrained, trained, number = _kept(run_dir, step, record, _ON_THE_HOST)
    pretrained.save(out, trained=trained, chat_template=record["chat_template"])
    return number


def _write_onnx(
    pretrained: Pretrained, out: Path, trained: Callable[..., Any] | None = None, chat_template: str | None = None
) -> None:
    """The adapter stays beside its base, whose codes merging would lose."""
    with atomic_folder(out) as scratch:
        model = pretrained.load()
        half = backend("torch")
        state = named_state(model)
        if trained is not None:
            for path in trained_weights(model):
                half.fill(model, path, partial(state.read_live, path, read=trained), pretrained.device)
        import_module("meshwright_train.onnx.torch").write_language_model(model, scratch)
        pretrained.save_description(scratch, chat_template)


def _finished(run_dir: Path, sections: dict[str, Any]) -> Pretrained:
    model: dict[str, Any] = {"name": run_dir / "model"}
    if not model["name"].is_dir():
        if not any((run_dir / name).is_file() for name in ("adapter_config.json", "config.json")):
            raise UsageError(f"{run_dir} holds no trained model. Name a run's --out folder.")
        model["name"] = run_dir
    elif (run_dir / "plan.json").is_file():
        trained = Plan.load(run_dir / "plan.json").model
        model |= {key: getattr(trained, key) for key in ("cache_dir", "offline", "trust_remote_code")}
    return Pretrained(Plan(model=model, **sections))


def _kept(
    run_dir: Path, step: str | None, record: dict[str, Any], sections: dict[str, Any]
) -> tuple[Pretrained, Callable[..., Any], int]:
    """The model without weights, what reads those that trained, and the step's number."""
    commit = commit_in(record["identity"])
    settings = {"out": run_dir, "model.revision": commit, "mesh": None, "sharding": None, "executor": None}
    plan = Plan.load(run_dir / "plan.json", settings)
    store = open_store(plan, {})
    if step == "best":
        if plan.checkpoint.best is None or (number := store.best_step()) is None:
            raise UsageError(
                f"No step of {run_dir} was kept as the best. Give a number, or train with checkpoint.best."
            )
    elif step is not None and not step.isdecimal():
        raise UsageError(f"--step takes a number or best, not {step!r}.")
    elif (number := _newest_whole(store) if step is None else int(step)) is None:
        raise UsageError(f"{run_dir} has no whole step. A finished run's result is in its folder model.")
    store.open(number)  # A step that is not there is found before the base is read.
    kept = {"seed": plan.seed, "lora": plan.lora, "quant": plan.section("quant"), "rotary": plan.rotary}
    pretrained = Pretrained(Plan(model=plan.model, **kept, **sections).replace({"model.mlp_chunk": None}))
    if "habits" in record:
        pretrained.remember(**record["habits"])
    saved = open_store(plan, model_identity(pretrained)).open(number)
    return pretrained, lambda name, index: saved.read(f"model/{name}", index), number


def _newest_whole(store: Store) -> int | None:
    for step in reversed(store.steps()):
        try:
            store.open(step).verify()
        except DamageError as error:
            _log.warning("Step %d is damaged, and was skipped: %s.", step, error)
        else:
            return step
    return None
