"""`meshwright train`: fine-tunes all weights, or a LoRA or QLoRA adapter, on any objective."""

import gc
import json
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import click

from meshwright import MeshwrightError, Plan, Run, UsageError, unhurried
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.errors import StoppedError
from meshwright.modules import BASE, backend
from meshwright.runtime.process_group import current_group
from meshwright.runtime.starting import current_run
from meshwright.world import detect
from meshwright_checkpoint import DamageError, Store
from meshwright_layers import stream
from meshwright_layers.generation import Delta
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.finetune import half_precision, loading
from meshwright_train.finetune.best_step import load_trained_weights, weight_reader, with_best_resolved
from meshwright_train.finetune.card_facts import card_facts
from meshwright_train.finetune.checkpoints import WEIGHTS_KEY, model_identity, open_store, plan_identity
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.commands.branching import with_starting_model
from meshwright_train.finetune.commands.overview import log_overview
from meshwright_train.finetune.commands.results import with_out
from meshwright_train.finetune.commands.workers import dry_run_flag, on_workers
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.fitting import PRECISION, chosen_values
from meshwright_train.finetune.held_out_answers import HeldOutAnswers
from meshwright_train.finetune.job import Job, check_trainable, data_digest_key
from meshwright_train.finetune.loop_options import check_loop_options
from meshwright_train.finetune.objective_choice import check_rewards
from meshwright_train.finetune.objectives import ReferenceObjective
from meshwright_train.finetune.out_of_memory import explaining_out_of_memory
from meshwright_train.finetune.outcome import at_best_step, result_of, summary_lines
from meshwright_train.finetune.reference import ReferenceLogProbs
from meshwright_train.finetune.run_folder import RunFolder, lock_folder, open_folder, set_aside
from meshwright_train.finetune.stepping import planned_steps
from meshwright_train.finetune.stored_run import StoredRun, data_record
from meshwright_train.finetune.training import trainer_for
from meshwright_train.loop.manager import Manager
from meshwright_train.remote_sync import compile_cache

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags("data.train")
@json_flag
@dry_run_flag
@click.option("--restart", is_flag=True, help="Do not resume: set the run in --out aside, into a folder there.")
def train(plan: Plan, as_json: bool, dry_run: bool, restart: bool) -> None:
    """Fine-tune a Hugging Face model: all its weights, or with [lora] a LoRA or QLoRA adapter.

    Texts and chats train with SFT, preference pairs with DPO, and answers labelled true or false with KTO.
    objective.name chooses these or SimPO, ORPO, GRPO, RLOO, a reward model, a classifier or distillation.

    data.batch_size is the global batch size. If it does not fit at once, gradient accumulation splits it into
    micro-batches. The same command resumes a run from its newest checkpoint, and with more
    steps or epochs it trains a finished run on. --model may be another run, or one of its kept steps.
    """
    plan = with_best_resolved(with_out(plan))
    check_loop_options(plan)
    if restart and plan.out is not None:
        if dry_run or _is_one_of_several_processes():
            raise UsageError("--restart must happen once, so not with --dry-run or under a launcher. Remove it.")
        set_aside(plan)
    plan = with_starting_model(plan, dry_run=dry_run)
    try:
        # SIGUSR1 asks for a checkpoint, and would end a process that is still loading.
        with _handling_signal("SIGUSR1", signal.SIG_IGN):
            result = on_workers(_train, plan, "train", "eval", dry_run=dry_run)
    except StoppedError as error:
        raise StoppedError(f"{error} The same command goes on from there.") from None
    except KeyboardInterrupt:
        start = "the newest checkpoint" if plan.checkpoint.enabled else "step 1"
        _log.warning("Interrupted. The same command goes on from %s.", start)
        raise
    if result is None:
        return
    if as_json:
        click.echo(json.dumps(result))
    else:
        click.echo(printable("\n".join(summary_lines(result))), color=True)


def _is_one_of_several_processes() -> bool:
    world = detect()
    return world is not None and world.size > 1


class _F16OverflowError(Exception):
    """f16 was the command's own choice, and the model overflows in it."""


def _train(plan: Plan, run: Run) -> dict[str, Any]:
    """In every process. It resumes if it can, and decides whether an `auto` precision means f16."""
    if (stored := StoredRun.find(plan, run)) is not None:
        plan = with_best_resolved(stored.fill_in(plan))
        stored.check_unshared_keys(plan)
        return _train_and_save(plan, run, stored, auto_f16=half_precision.is_auto(plan) and stored.has_loss_scale)
    if half_precision.is_auto(plan) and _rank_zero_prefers_f16(run):
        with suppress(_F16OverflowError):
            return _train_and_save(plan, run, auto_f16=True)
        _log.warning("This model overflows in f16, and this device has no bf16. So it trains in f32, which is slower.")
        gc.collect()
    return _train_and_save(plan, run)


def _rank_zero_prefers_f16(run: Run) -> bool:
    device_kind = backend(run.framework).kind_of(run.device)
    has_bf16 = backend(run.framework).has_bf16(run.device)
    return bool(run.broadcast(half_precision.prefers_f16(device_kind, has_bf16=has_bf16)))


def _train_and_save(plan: Plan, run: Run, stored: StoredRun | None = None, *, auto_f16: bool = False) -> dict[str, Any]:
    """The whole run. Rank 0 alone locks the run's folder and writes to it, but for the checkpoints."""
    check_rewards(plan)
    job = _make_job(plan, stored, auto_f16=auto_f16)
    run = current_run(run.framework)  # Fitting may have started a run on another mesh.
    plan = _with_worker_count(job.plan, run)
    check_trainable(plan)
    steps = planned_steps(plan, job.rows["train"])
    with ExitStack() as stack:
        run.on_rank_zero(lambda: stack.enter_context(lock_folder(plan.out)))
        inputs = {data_digest_key("eval"): None} | job.agreed_inputs(run) | model_identity(job.pretrained)
        inputs |= job.other_identities()
        recorded_plan = plan.replace({PRECISION: "auto"}) if auto_f16 else plan
        identity = plan_identity(recorded_plan) | inputs
        folder = open_folder(recorded_plan, identity, job.chat_template)
        store = open_store(plan, identity)
        stack.callback(folder.close)

        result: dict[str, Any] | None = run.on_rank_zero(partial(_check_earlier_run, plan, folder, store, steps))
        if stored is not None:
            run.on_rank_zero(partial(stored.check_data, job, identity, is_finished=result is not None))
        if result is not None:
            _log.info("This run has already finished.")
            _warn_of_late_keys(plan, stored)
            return result

        task_metrics = HeldOutAnswers(job, run) if plan.metrics.names else None
        if plan.checkpoint.enabled:
            stack.enter_context(store)
        sync_compile_cache = stack.enter_context(compile_cache(plan, run))
        with explaining_out_of_memory(plan, training=True):
            log_overview(job, steps, run)
            deltas_before = _stream_shown_prompt(job)
            reference = _stored_reference(plan, identity, folder, run)
            model, task = loading.load(job, reference, steps)
            if auto_f16 and stored is None and half_precision.overflows(model, task, plan, job.rows["train"]):
                raise _F16OverflowError
            answer_before = _answer_text(deltas_before)
            if plan.lora is not None:
                BASE.set(model, replace(BASE.of(model), fingerprint=inputs[WEIGHTS_KEY]))
            engine = Engine.create(model, plan, job.open_keys, task)
            record_run = _RecordRun(folder, engine, job, reference)
            result = _run_loop(engine, job, record_run, store, steps, sync_compile_cache, task_metrics)
            answers_before = engine.state["progress"].get("answers_before", [])
            del engine, task, record_run  # They are freed before the weights are copied out.

            stack.enter_context(unhurried())
            stack.enter_context(_handling_signal("SIGTERM", _stop_while_writing))
            store.close()  # Its copy of the state is freed before the weights are copied out.
            result = _take_best_step(job, store, run, result)
            if task_metrics is not None:
                result["task_metrics"] = task_metrics.names or list(task_metrics.evaluate())
                result |= {"metric_rows": len(task_metrics), "samples": task_metrics.samples(answers_before)}
            if answer_before is not None:
                answer = _answer_text(_stream_shown_prompt(job))
                result |= {"prompt": plan.train.show, "answer_before": answer_before, "answer": answer}
            job.pretrained.describe_training(card_facts(plan, result.get("best_step", result["steps"]), result))
            job.pretrained.save(folder.staged_model, chat_template=job.chat_template)
        run.on_rank_zero(partial(folder.finish, result))
        return result | {"model": folder.model}


def _warn_of_late_keys(plan: Plan, stored: StoredRun | None) -> None:
    """Keys that a finished run did not have can change nothing, unless it trains on."""
    if stored is None or not stored.plan:
        return
    if plan.checkpoint.best != (stored.plan.get("checkpoint") or {}).get("best"):
        _log.warning("checkpoint.best has no effect on a finished run. `meshwright export --step` takes any kept step.")
    elif list(plan.metrics.names) != (stored.plan.get("metrics") or {}).get("names", []):
        _log.warning("metrics.names has no effect on a finished run. `meshwright predict` measures its model.")


def _stored_reference(plan: Plan, identity: dict[str, Any], folder: RunFolder, run: Run) -> ReferenceLogProbs:
    """What an earlier start of the run has computed, unless a process cannot see it. Then all compute it again."""
    reference = ReferenceLogProbs(identity)
    if isinstance(plan.objective, ReferenceObjective):
        reference.restore(folder.read_reference())
        if run.size > 1 and len(set(current_group(run.framework).exchange(reference.batch_count))) > 1:
            return ReferenceLogProbs(identity)
    return reference


def _make_job(plan: Plan, stored: StoredRun | None, *, auto_f16: bool) -> Job:
    if auto_f16:
        plan = plan.replace({PRECISION: half_precision.F16_MIXED})
    chosen = {} if stored is None else stored.record.get("chosen", {})
    digests = None if stored is None else stored.data_digests
    job = Job(plan, "train", "eval", chosen=chosen, is_new=stored is None, stored_digests=digests)
    if auto_f16:
        job.open_keys.append(PRECISION)
    return job


def _with_worker_count(plan: Plan, run: Run) -> Plan:
    """With a local executor, the plan says how many processes there really are."""
    executor = plan.section("executor")
    is_local = executor is not None and not executor.is_remote
    return plan.replace({"executor.workers": run.size} if is_local else {})


def _check_earlier_run(plan: Plan, folder: RunFolder, store: Store, steps: int) -> dict[str, Any] | None:
    """Refuse what cannot be resumed, before any weights are loaded. Return the result if there is nothing to do."""
    kept_steps = store.steps()
    result = folder.earlier_result(steps, can_resume=bool(kept_steps))
    if result is not None or not kept_steps:
        return result
    if not plan.checkpoint.enabled:
        raise UsageError(f"{store.folder} has steps, and checkpoint.enabled is false. Remove the key, or that folder.")
    for step in reversed(kept_steps):
        try:
            store.open(step)
        except DamageError:
            continue
        if step > steps:
            raise UsageError(
                f"This run has taken {step} steps, and the plan now has only {steps}. Raise train.steps, choose "
                "another --out, or export an earlier step."
            )
        break
    return None


def _run_loop(
    engine: Engine,
    job: Job,
    record_run: Extension,
    store: Store,
    steps: int,
    sync_compile_cache: Callable[[], None],
    task_metrics: HeldOutAnswers | None,
) -> dict[str, Any]:
    """Take all remaining steps, and return the run's result."""
    is_rank_zero = engine.run.rank == 0
    trainer = trainer_for(
        engine,
        job.rows["train"],
        job.rows.get("eval"),
        store if engine.plan.checkpoint.enabled else None,
        record_run,
        Function(lambda _: sync_compile_cache() if is_rank_zero else None, name="compile_cache"),
        task_metrics=task_metrics,
    )
    last_values = trainer.run()
    if engine.loss_scale is not None and int(engine.loss_scale.skipped) == trainer.step:
        raise MeshwrightError(
            "Every step overflowed and was skipped, so nothing was trained. Train for more steps, or in a new --out "
            'start from a lower loss scale, or try precision.name = "bf16-mixed".'
        )
    return result_of(trainer.step, steps, last_values, engine.state["progress"])


def _take_best_step(job: Job, store: Store, run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """With `checkpoint.best`, give the model the weights of that step, and the result its metrics."""
    name = job.plan.checkpoint.best
    if name is None:
        return result
    step = run.on_rank_zero(store.best_step)
    if step is None:
        _log.warning("No checkpoint has the metric %s, so the result is the last step.", name)
        return result
    checkpoint = store.open(step)
    if step != result["steps"]:
        load_trained_weights(job.pretrained, weight_reader(checkpoint))
    return at_best_step(result, name, step, checkpoint.metrics)


class _RecordRun(Extension):
    """Writes plan.json, run.json and the reference, but only when any checkpoint has been accepted."""

    name = "folder"
    priority = Extension.WRITER + 20
    trigger = None

    def __init__(self, folder: RunFolder, engine: Engine, job: Job, reference: ReferenceLogProbs) -> None:
        self._reference = reference
        self._folder = folder
        self._engine = engine
        self._job = job
        self._chosen = chosen_values(engine.plan, engine.open_keys)

    def initialize(self, manager: Manager) -> None:
        def begin() -> None:
            extra_fields: dict[str, Any] = {"data": data_record(self._job), "habits": self._job.habits}
            if self._job.pretrained.labels is not None:
                extra_fields["labels"] = list(self._job.pretrained.labels)
            self._folder.begin(self._chosen, extra_fields, is_resumed=manager.step > 0)
            if self._reference.is_new:
                self._folder.write_reference(self._reference.to_bytes())

        self._engine.run.on_rank_zero(begin)

    def passed(self, manager: Manager) -> None:
        """Record what the engine has changed after running out of memory. Only a run of one process does that."""
        chosen = chosen_values(self._engine.plan, self._engine.open_keys)
        if chosen != self._chosen:
            self._chosen = chosen
            self._folder.record_choices(chosen)


def _stream_shown_prompt(job: Job) -> Iterator[Delta] | None:
    """Checks `train.show` at once, if it is set. The model computes only when the result is iterated."""
    prompt = job.plan.train.show
    return None if prompt is None else stream(job.pretrained, prompt, chat_template=job.chat_template)


def _answer_text(deltas: Iterator[Delta] | None) -> str | None:
    """An answer that was cut off ends in dots."""
    if deltas is None:
        return None
    text = ""
    for delta in deltas:
        text += delta.text
        if delta.finish in ("length", "context"):
            text += "..."
    return text


@contextmanager
def _handling_signal(name: str, handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(AttributeError, ValueError):  # There is no such signal, or this is not the main thread.
            number = getattr(signal, name)
            old_handler = signal.signal(number, handler)
            stack.callback(signal.signal, number, old_handler)
        yield


def _stop_while_writing(*_: object) -> NoReturn:
    """After the last step, nothing else would catch a SIGTERM."""
    raise StoppedError("Interrupted by SIGTERM while the model was written.")
