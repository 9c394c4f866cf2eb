"""`meshwright train`."""

import gc
import json
import logging
import math
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import click

from meshwright import MeshwrightError, Plan, Run, UsageError, report, unhurried
from meshwright.accelerators import missed_gpu
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.errors import StoppedError
from meshwright.kernels.dispatch import kernels_amiss
from meshwright.modules import BASE, backend, backend_of, linear_sites, named_state
from meshwright.runtime.starting import current
from meshwright.world import detect
from meshwright_checkpoint import DamageError, Store
from meshwright_layers import stream
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.finetune import half_precision
from meshwright_train.finetune.checkpoints import WEIGHTS, model_identity, open_store, plan_identity
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.commands.results import with_out
from meshwright_train.finetune.commands.workers import dry_run_flag, on_workers
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.fitting import PRECISION, settings_of
from meshwright_train.finetune.half_precision import IN_F16
from meshwright_train.finetune.job import Job, check_trainable, rows_key
from meshwright_train.finetune.out_of_memory import explaining_memory
from meshwright_train.finetune.run_folder import RunFolder, claim, open_folder, set_aside
from meshwright_train.finetune.stored_run import StoredRun, data_record
from meshwright_train.finetune.training import check_options, planned_steps, trainer_for
from meshwright_train.loop.manager import Manager
from meshwright_train.remote_sync import compile_cache

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags("data.train")
@json_flag
@dry_run_flag
@click.option("--restart", is_flag=True, help="Set the run in --out aside, into a folder there, and begin anew.")
def train(plan: Plan, as_json: bool, dry_run: bool, restart: bool) -> None:
    """Fine-tune a Hugging Face model: all its weights, or with [lora] an adapter."""
    check_options(plan)
    plan = with_out(plan)
    if restart and plan.out is not None:
        if dry_run or ((world := detect()) is not None and world.size > 1):
            raise UsageError("--restart must happen once, so not with --dry-run or under a launcher. Remove it.")
        set_aside(plan)
    try:
        with _ignoring_requests_to_save():
            result = on_workers(_train, plan, "train", "eval", dry_run=dry_run)
    except StoppedError as error:
        raise StoppedError(f"{error} The same command goes on from there.") from None
    except KeyboardInterrupt:
        start = "the newest checkpoint" if plan.checkpoint.enabled else "step 1"
        _log.warning("Interrupted. The same command goes on from %s.", start)
        raise
    if result is not None and as_json:
        click.echo(json.dumps(result))
    elif result is not None:
        click.echo(f"Trained {result['steps']} steps. The model is in {result['model']}")
        if result["eval_loss"] is not None:
            click.echo(f"Held-out loss: {result['eval_loss_before']:.4f} before, {result['eval_loss']:.4f} after")
        for label, key in (("Prompt:", "prompt"), ("Before:", "answer_before"), ("After: ", "answer")):
            if key in result:
                click.echo(f"{label} {printable(result[key].strip())}".replace("\n", "\n        "), color=True)


@contextmanager
def _ignoring_requests_to_save() -> Iterator[None]:
    """SIGUSR1 would end a process that is still loading."""
    with ExitStack() as stack:
        with suppress(AttributeError, ValueError):  # There is no such signal, or this is not the main thread.
            stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
        yield


class _OverflowError(Exception):
    """f16 was the command's own choice, and the model cannot take it."""


def _train(plan: Plan, run: Run) -> dict[str, Any]:
    """In every process."""
    if (stored := StoredRun.find(plan, run)) is not None:
        plan = stored.completed(plan)
        stored.check_unshared_keys(plan)
        return _train_in(plan, run, stored, in_f16=half_precision.is_open(plan) and stored.has_loss_scale)
    if not half_precision.is_open(plan):
        return _train_in(plan, run)
    half = backend(run.framework)
    if run.broadcast(half_precision.suits(half.kind_of(run.device), has_bf16=half.has_bf16(run.device))):
        with suppress(_OverflowError):
            return _train_in(plan, run, in_f16=True)
        _log.warning("This model overflows in f16, and this device has no bf16. So it trains in f32, which is slower.")
        gc.collect()
    return _train_in(plan, current(run.framework))


def _train_in(stated: Plan, run: Run, stored: StoredRun | None = None, *, in_f16: bool = False) -> dict[str, Any]:
    """Rank 0 alone holds the run's folder and writes to it, but for the checkpoints."""
    plan = stated.replace({PRECISION: IN_F16}) if in_f16 else stated
    job = Job(plan, "train", "eval", chosen=stored.record.get("chosen", {}) if stored else {}, is_new=stored is None)
    if in_f16:
        job.open_keys.append(PRECISION)
    run = current(run.framework)
    is_local = (executor := plan.section("executor")) is not None and not executor.is_remote
    plan = job.plan.replace({"executor.workers": run.size} if is_local else {})
    check_trainable(plan)
    steps = planned_steps(plan, job.rows["train"])
    with ExitStack() as held:
        run.on_rank_zero(lambda: held.enter_context(claim(plan.out)))
        inputs = {rows_key("eval"): None} | job.agreed_inputs(run) | model_identity(job.pretrained)
        recorded = plan.replace({PRECISION: "auto"}) if in_f16 else plan
        identity = plan_identity(recorded) | inputs
        folder = open_folder(recorded, identity, job.chat_template)
        store = open_store(plan, identity)
        held.callback(folder.close)
        result: dict[str, Any] | None = run.on_rank_zero(partial(_look_back, plan, folder, store, steps))
        if stored is not None:
            run.on_rank_zero(partial(stored.check_data, job, identity, is_finished=result is not None))
        if result is not None:
            _log.info("This run has already finished.")
            return result
        if plan.checkpoint.enabled:
            held.enter_context(store)
        compiled = held.enter_context(compile_cache(plan, run))
        with explaining_memory(plan, training=True):
            _describe(job, steps, run)
            first_answer = _answer(job)
            model = job.pretrained.load()
            if in_f16 and stored is None and half_precision.overflows(model, plan, job.rows["train"]):
                raise _OverflowError
            before = first_answer()
            if plan.lora is not None:
                BASE.set(model, replace(BASE.of(model), fingerprint=inputs[WEIGHTS]))
            result = _run(Engine.create(model, plan, job.open_keys), job, folder, store, steps, compiled)
            held.enter_context(unhurried())
            held.enter_context(_saying_if_stopped())
            store.close()  # Its copy of the state is freed before the weights are copied out.
            if before is not None:
                result |= {"prompt": plan.train.show, "answer_before": before, "answer": _answer(job)()}
            job.pretrained.save(folder.next_model, chat_template=job.chat_template)
        run.on_rank_zero(partial(folder.finish, result))
        return result | {"model": folder.model}


@contextmanager
def _saying_if_stopped() -> Iterator[None]:
    """After the last step, nothing else would catch a SIGTERM."""

    def stop(*_: object) -> None:
        raise StoppedError("Interrupted by SIGTERM while the model was written.")

    with ExitStack() as stack:
        with suppress(ValueError):  # This is not the main thread.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


def _answer(job: Job) -> Callable[[], str | None]:
    """Checks `train.show`, and returns what gives the model's answer to it."""
    if (prompt := job.plan.train.show) is None:
        return lambda: None
    deltas = stream(job.pretrained, prompt, chat_template=job.chat_template)
    return lambda: "".join(delta.text + "..." * (delta.finish in ("length", "context")) for delta in deltas)


def _look_back(plan: Plan, folder: RunFolder, store: Store, steps: int) -> dict[str, Any] | None:
    """Refuse what cannot be resumed, before any weights are loaded. Return the result if there is nothing to do."""
    kept = store.steps()
    if (result := folder.earlier_result(steps, can_resume=bool(kept))) is not None or not kept:
        return result
    if not plan.checkpoint.enabled:
        raise UsageError(f"{store.folder} has steps, and checkpoint.enabled is false. Remove the key, or that folder.")
    for step in reversed(kept):
        with suppress(DamageError):
            store.open(step)
            if step > steps:
                raise UsageError(
                    f"This run has taken {step} steps, and the plan now has only {steps}. Raise train.steps, choose "
                    "another --out, or export an earlier step."
                )
            break
    return None


def _run(
    engine: Engine, job: Job, folder: RunFolder, store: Store, steps: int, compiled: Callable[[], None]
) -> dict[str, Any]:
    plan = engine.plan
    run = engine.run
    extensions = (
        _Folder(folder, engine, job),
        Function(lambda _: None if run.rank else compiled(), name="compile_cache"),
    )
    trainer = trainer_for(
        engine, job.rows["train"], job.rows.get("eval"), store if plan.checkpoint.enabled else None, *extensions
    )
    last = trainer.run()
    if engine.loss_scale is not None and int(engine.loss_scale.skipped) == trainer.step:
        raise MeshwrightError(
            "Every step overflowed and was skipped, so nothing was trained. Train for more steps, or in a new --out "
            'start from a lower loss scale, or try precision.name = "bf16-mixed".'
        )
    return {
        "steps": trainer.step,
        **({} if trainer.step == steps else {"planned_steps": steps}),
        "loss": last["loss"] if math.isfinite(last["loss"]) else None,
        "eval_loss_before": engine.state["progress"].get("eval_loss_before"),
        "eval_loss": last.get("eval_loss"),
    }


class _Folder(Extension):
    """Writes the plan only when the checkpoint, if there is one, has been accepted."""

    name = "folder"
    priority = Extension.WRITER + 20
    trigger = None

    def __init__(self, folder: RunFolder, engine: Engine, job: Job) -> None:
        self._folder = folder
        self._engine = engine
        self._job = job
        self._chosen = settings_of(engine.plan, engine.open_keys)

    def initialize(self, manager: Manager) -> None:
        def begin() -> None:
            more = {"data": data_record(self._job), "habits": self._job.habits}
            self._folder.begin(self._chosen, more, is_fresh=not manager.step)

        self._engine.run.on_rank_zero(begin)

    def passed(self, manager: Manager) -> None:
        """Only a run of one process steps down."""
        if (chosen := settings_of(self._engine.plan, self._engine.open_keys)) != self._chosen:
            self._chosen = chosen
            self._folder.record_choices(chosen)


def _describe(job: Job, steps: int, run: Run) -> None:
    plan = job.plan
    model = job.pretrained.model
    rows = job.rows["train"]
    half = backend_of(model)
    parameters = half.parameters(model)
    sizes = {item.identity: math.prod(item.value.shape) for item in parameters.values() if item.trainable}
    compute = plan.precision.policy(has_bf16=half.has_bf16(job.pretrained.device)).compute
    quant = f", {plan.precision.name} linear layers" if "fp8" in plan.precision.name else ""
    quant += f", {plan.quant.name} weights" if plan.quant else ""
    _log.info(
        "%s on %s (%s), %s products%s",
        plan.model.origin,
        plan.framework,
        half.kind_of(job.pretrained.device),
        compute,
        quant,
    )
    kind = half.kind_of(job.pretrained.device)
    if plan.device == "auto" and (missed := missed_gpu(plan.choose_framework(), kind)):
        _log.warning("%s", missed)
    if kind != "cpu" and (amiss := kernels_amiss(plan.choose_framework(), kind)):
        _log.warning("%s", amiss)
    if run.mesh is not None:
        _log.info("Mesh %s, over %d devices in %d process(es)", run.mesh, run.mesh.devices, run.size)
        kept = [note for note in report(model).notes if note.stage == "sharding" and not note.changed]
        for detail, count in Counter(note.detail for note in kept).items():
            _log.warning("%d x %s: %s.", count, next(note.name for note in kept if note.detail == detail), detail)
    _log.info(
        "Training %s parameters for %d steps of %d rows, from %d rows of %d tokens",
        *(f"{sum(sizes.values()):,}", steps, min(plan.data.batch_size, len(rows)), len(rows), rows.seq_len),
    )
    if plan.schedule.warmup_steps > steps:
        _log.warning("schedule.warmup_steps is more than the run's %d steps, so optimizer.lr is never reached.", steps)
    in_layers = {path for site in linear_sites(model) for path in site.parameter_paths()}
    pieces = named_state(model).by_live
    stacks = sorted(
        path for path in parameters.keys() - in_layers if parameters[path].value.ndim - len(pieces[path][0].at) > 2
    )
    if plan.lora is not None and stacks:
        _log.warning(
            "%d tensors such as %s are not linear layers, and are neither adapted nor quantized.",
            len(stacks),
            stacks[0],
        )
