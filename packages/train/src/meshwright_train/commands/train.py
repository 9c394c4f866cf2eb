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
from meshwright.modules import backend, backend_of, linear_sites, named_state
from meshwright.ops.dispatch import kernels_amiss
from meshwright.running import current
from meshwright_checkpoint import DamageError, Store
from meshwright_layers import stream
from meshwright_train import half_precision
from meshwright_train.checkpoints import WEIGHTS, model_identity, open_store, plan_identity
from meshwright_train.commands.answers import printable
from meshwright_train.commands.workers import dry_run_flag, on_workers
from meshwright_train.engine import Engine
from meshwright_train.fine_tuning import check_options, planned_steps, trainer_for
from meshwright_train.fitting import PRECISION, settings_of
from meshwright_train.half_precision import IN_F16
from meshwright_train.job import Job, check_trainable
from meshwright_train.loop.extension import Extension, Function
from meshwright_train.loop.manager import Manager
from meshwright_train.mirrors import compile_cache
from meshwright_train.out_of_memory import explaining_memory
from meshwright_train.run_folder import RunFolder, claim, default_out, open_folder, read_record

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags("data.train")
@json_flag
@dry_run_flag
def train(plan: Plan, as_json: bool, dry_run: bool) -> None:
    """Fine-tune a Hugging Face model: all its weights, or with [lora] an adapter."""
    check_options(plan)
    if plan.out is None and plan.model.origin is not None:  # A worker's own folder may be another.
        plan = plan.replace({"out": default_out(plan.model.origin)})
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
    if not half_precision.is_open(plan):
        return _train_in(plan, run)
    if (was_in_f16 := run.on_first(partial(_was_in_f16, plan))) is not None:
        return _train_in(plan, run, in_f16=was_in_f16)
    half = backend(run.framework)
    if run.broadcast(half_precision.suits(half.kind_of(run.device), has_bf16=half.has_bf16(run.device))):
        with suppress(_OverflowError):
            return _train_in(plan, run, in_f16=True, is_tried=False)
        _log.warning("This model overflows in f16, and this device has no bf16. So it trains in f32, which is slower.")
        gc.collect()
    return _train_in(plan, current(run.framework))


def _was_in_f16(plan: Plan) -> bool | None:
    """None for a run that has saved no step."""
    with suppress(MeshwrightError):  # The run itself says what is wrong with its folder, in its turn.
        return None if plan.out is None else half_precision.was_taken(open_store(plan, {}))
    return None


def _train_in(stated: Plan, run: Run, *, in_f16: bool = False, is_tried: bool = True) -> dict[str, Any]:
    """Rank 0 alone holds the run's folder and writes to it, but for the checkpoints."""
    plan = stated.replace({PRECISION: IN_F16}) if in_f16 else stated
    job = Job(plan, "train", "eval", chosen=run.on_first(partial(_chosen_before, plan)))
    if in_f16:
        job.open_keys.append(PRECISION)
    run = current(run.framework)
    is_local = (executor := plan.section("executor")) is not None and not executor.is_remote
    plan = job.plan.replace({"executor.workers": run.size} if is_local else {})
    check_trainable(plan)
    steps = planned_steps(plan, job.rows["train"])
    with ExitStack() as held:
        run.on_first(lambda: held.enter_context(claim(plan.out)))
        inputs = {"the rows of data.eval": None} | job.agreed_inputs(run) | model_identity(job.pretrained)
        recorded = plan.replace({PRECISION: "auto"}) if in_f16 else plan
        identity = plan_identity(recorded) | inputs
        folder, store = open_folder(recorded, identity, job.chat_template), open_store(plan, identity)
        held.callback(folder.close)
        result: dict[str, Any] | None = run.on_first(partial(_look_back, plan, folder, store, steps))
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
            if not is_tried and half_precision.overflows(model, plan, job.rows["train"]):
                raise _OverflowError
            before = first_answer()
            if plan.lora is not None:
                model.meshwright_base = replace(model.meshwright_base, fingerprint=inputs[WEIGHTS])
            result = _run(Engine.create(model, plan, job.open_keys), job, folder, store, steps, compiled)
            held.enter_context(unhurried())
            store.close()  # Its copy of the state is freed before the weights are copied out.
            if before is not None:
                result |= {"prompt": plan.train.show, "answer_before": before, "answer": _answer(job)()}
            job.pretrained.save(folder.next_model, chat_template=job.chat_template)
        run.on_first(partial(folder.finish, result))
        return result | {"model": folder.model}


def _chosen_before(plan: Plan) -> dict[str, Any]:
    record = None if plan.out is None else read_record(plan.out)
    return dict((record or {}).get("chosen", {}))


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
    plan, run = engine.plan, engine.run
    extensions = _Folder(folder, engine), Function(lambda _: None if run.rank else compiled(), name="compile_cache")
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

    name, priority, trigger = "folder", Extension.WRITER + 20, None

    def __init__(self, folder: RunFolder, engine: Engine) -> None:
        self._folder, self._engine = folder, engine
        self._chosen = settings_of(engine.plan, engine.open_keys)

    def initialize(self, manager: Manager) -> None:
        self._engine.run.on_first(partial(self._folder.begin, self._chosen, is_fresh=not manager.step))

    def passed(self, manager: Manager) -> None:
        """Only a run of one process steps down."""
        if (chosen := settings_of(self._engine.plan, self._engine.open_keys)) != self._chosen:
            self._chosen = chosen
            self._folder.record_choices(chosen)


def _describe(job: Job, steps: int, run: Run) -> None:
    plan, model, rows = job.plan, job.pretrained.model, job.rows["train"]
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
