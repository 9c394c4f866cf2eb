"""`meshwright export`: a run's model or one of its checkpoints, as a merged model, an adapter or ONNX."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
from meshwright_train.finetune.checkpoints import former_settings, hub_commit, model_identity, open_store
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.run_record import has_finished_model, read_record
from meshwright_train.optimizers.layout import trainable_parameters as trained_weights

_ON_THE_HOST: dict[str, Any] = {"device": "cpu", "precision": {"name": "32-true"}}
_log = logging.getLogger("meshwright.train")


class _KeptStep(NamedTuple):
    """A checkpoint: the run's model without weights, and what reads the tensors that trained."""

    pretrained: Pretrained
    read_tensor: Callable[..., Any]
    number: int


def _local_path(text: str) -> Path:
    if is_url(text):
        raise UsageError(f"export works on this machine's folders, and {text} is a URL. Copy the run here first.")
    return Path(text)


@click.command()
@click.argument("run_dir", type=_local_path)
@click.option(
    "--to",
    type=click.Choice(["merged", "adapter", "onnx"]),
    required=True,
    help="A plain Hugging Face model with any LoRA adapter merged in, a PEFT adapter, or an ONNX graph.",
)
@click.option("--out", type=_local_path, metavar="DIR", required=True, help="A new folder for the result.")
@click.option(
    "--step", metavar="N|best", help="A kept step (checkpoint). Default: the run's model, or else its newest step."
)
@click.option(
    "--base",
    type=click.Choice(["trained", "original"]),
    default="trained",
    show_default=True,
    help="The base as the adapter saw it, quantized if it was, or as it was published.",
)
@click.option("--dtype", metavar="DTYPE", default="float32", show_default=True, help="Or bfloat16, or float16.")
@json_flag
def export(
    run_dir: Path, to: str, out: Path, step: str | None, base: Literal["trained", "original"], dtype: str, as_json: bool
) -> None:
    """Export a run's model, or one of its checkpoints, a tensor at a time."""
    quieten_libraries()
    if to != "merged":
        _refuse_merge_flags()
    record = read_record(run_dir)
    sections = _ON_THE_HOST
    if to == "onnx":
        require("onnxscript")
        sections = sections | {"framework": "torch", "kernels": {"swap": False}}

    # A folder without a record may be a model itself.
    takes_model = record is None or (to != "adapter" and has_finished_model(run_dir, record))
    options = {}
    if step is None and takes_model:
        pretrained = _open_finished_model(run_dir, sections)
    elif record is None:
        raise UsageError(f"{run_dir} holds no run, and so no steps. Name a run's --out folder.")
    else:
        pretrained, read_tensor, number = _open_kept_step(run_dir, step, record, sections)
        _log.info("Exporting step %d.", number)
        options = {"trained": read_tensor, "chat_template": record["chat_template"]}

    if to == "merged":
        pretrained.export_merged(out, base=base, dtype=float_name(dtype), **options)
    elif to == "onnx":
        _write_onnx(pretrained, out, **options)
    elif pretrained.plan.lora is None:
        raise UsageError(f"{run_dir} trained all its weights, and has no adapter. Use --to merged.")
    else:
        if not options:
            pretrained.load()
        pretrained.save(out, **options)
    noun = {"merged": "merged model", "adapter": "adapter", "onnx": "ONNX model"}[to]
    click.echo(json.dumps({"model": str(out.absolute())}) if as_json else f"The {noun} is in {out}")


def write_kept_step(run_dir: Path, step: str | None, out: Path) -> int:
    """Write a checkpoint as the run would write its result.

    Args:
        run_dir: A run's folder.
        step: A step's number, "best", or None for the newest.
        out: A new folder.

    Returns:
        The step's number.
    """
    record = read_record(run_dir)
    assert record is not None
    kept_step = _open_kept_step(run_dir, step, record, _ON_THE_HOST)
    kept_step.pretrained.save(out, trained=kept_step.read_tensor, chat_template=record["chat_template"])
    return kept_step.number


def _refuse_merge_flags() -> None:
    for flag in ("base", "dtype"):
        if click.get_current_context().get_parameter_source(flag) is not ParameterSource.DEFAULT:
            raise UsageError(f"--{flag} is for --to merged. Remove it.")


def _write_onnx(
    pretrained: Pretrained, out: Path, trained: Callable[..., Any] | None = None, chat_template: str | None = None
) -> None:
    """The adapter stays beside its base, whose quantized codes merging would lose."""
    from meshwright_train.onnx.torch import write_language_model

    if pretrained.labels is not None:
        raise UsageError(
            "Only a language model is exported to ONNX. For a classifier or a reward model, use --to merged."
        )
    with atomic_folder(out) as scratch:
        model = pretrained.load()
        state = named_state(model)
        if trained is not None:
            for path in trained_weights(model):
                read_weight = partial(state.read_live, path, read=trained)
                backend("torch").fill(model, path, read_weight, pretrained.device)
        write_language_model(model, scratch)
        pretrained.save_description(scratch, chat_template)


def _open_finished_model(run_dir: Path, sections: dict[str, Any]) -> Pretrained:
    """The model in a run's folder, or the folder itself if it is a model."""
    model: dict[str, Any] = {"name": run_dir / "model"}
    if not model["name"].is_dir():
        if not any((run_dir / name).is_file() for name in ("adapter_config.json", "config.json")):
            raise UsageError(f"{run_dir} holds no trained model. Name a run's --out folder.")
        model["name"] = run_dir
    elif (run_dir / "plan.json").is_file():
        model_options = Plan.load(run_dir / "plan.json").model
        model |= {key: getattr(model_options, key) for key in ("cache_dir", "offline", "trust_remote_code")}
    return Pretrained(Plan(model=model, **sections))


def _open_kept_step(run_dir: Path, step: str | None, record: dict[str, Any], sections: dict[str, Any]) -> _KeptStep:
    commit = hub_commit(record["identity"])
    settings = {"out": run_dir, "model.revision": commit, "mesh": None, "sharding": None, "executor": None}
    plan = Plan.load(run_dir / "plan.json", settings | former_settings(record["identity"]))
    store = open_store(plan, {})
    number = _step_number(step, run_dir, plan, store)
    store.open(number)  # A step that is not there is found before the base is read.

    model_plan = Plan(
        model=plan.model, seed=plan.seed, lora=plan.lora, quant=plan.section("quant"), rotary=plan.rotary, **sections
    )
    pretrained = Pretrained(model_plan.replace({"model.mlp_chunk": None}))
    if "labels" in record:
        pretrained.use_score_head(record["labels"])
    if "habits" in record:
        pretrained.remember(**record["habits"])
    checkpoint = open_store(plan, model_identity(pretrained)).open(number)  # This checks that the base is the same.
    return _KeptStep(pretrained, lambda name, index: checkpoint.read(f"model/{name}", index), number)


def _step_number(step: str | None, run_dir: Path, plan: Plan, store: Store) -> int:
    """The step that --step means."""
    if step is None:
        newest = _newest_undamaged_step(store)
        if newest is None:
            raise UsageError(f"{run_dir} has no whole step. A finished run's result is in its folder model.")
        return newest
    if step == "best":
        best = None if plan.checkpoint.best is None else store.best_step()
        if best is None:
            raise UsageError(
                f"No step of {run_dir} was kept as the best. Give a number, or train with checkpoint.best."
            )
        return best
    if not step.isdecimal():
        raise UsageError(f"--step takes a number or best, not {step!r}.")
    return int(step)


def _newest_undamaged_step(store: Store) -> int | None:
    for step in reversed(store.steps()):
        try:
            store.open(step).verify()
        except DamageError as error:
            _log.warning("Step %d is damaged, and was skipped: %s.", step, error)
        else:
            return step
    return None
