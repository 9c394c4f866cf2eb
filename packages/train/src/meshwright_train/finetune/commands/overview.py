"""What `meshwright train` logs before the first step: the model, the device, the mesh and the run's size."""

import logging
import math
from collections import Counter

from meshwright import Run, report
from meshwright.accelerators import unused_gpu_warning
from meshwright.kernels.dispatch import why_kernels_unavailable
from meshwright.modules import Module, backend_of, linear_sites, named_state
from meshwright.modules.keys import INT16
from meshwright_train.finetune.job import Job

_log = logging.getLogger("meshwright.train")


def log_overview(job: Job, steps: int, run: Run) -> None:
    """Say what is about to train, and warn of what the user may not expect.

    Args:
        job: Its model is prepared here, if it is not yet. It needs no weights.
        steps: How many steps the run is to take.
        run: The started run.
    """
    model = job.pretrained.model
    _log_model_and_device(job, model)
    if run.mesh is not None:
        _log.info("Mesh %s, over %d devices in %d process(es)", run.mesh, run.mesh.devices, run.size)
        _warn_of_unsharded_modules(model)
    _log_run_size(job, model, steps)
    if job.plan.lora is not None:
        _warn_of_unadapted_tensors(model)


def _log_model_and_device(job: Job, model: Module) -> None:
    plan = job.plan
    backend = backend_of(model)
    device_kind = job.pretrained.device_kind
    compute_dtype = plan.precision.policy(has_bf16=backend.has_bf16(job.pretrained.device)).compute
    formats = f"{compute_dtype} products"
    if INT16.own(model):
        formats += ", int16 ones with frozen weights"
    if "fp8" in plan.precision.name:
        formats += f", {plan.precision.name} linear layers"
    if plan.quant:
        formats += f", {plan.quant.name} weights"
    _log.info("%s on %s (%s), %s", plan.model.origin, plan.framework, device_kind, formats)

    if device_kind == "cpu" and compute_dtype == "bfloat16" and not backend.has_bf16(job.pretrained.device):
        _log.warning('This CPU has no bf16, which is emulated: it rounds alike, but precision.name = "auto" is faster.')

    framework = plan.choose_framework()
    gpu_warning = unused_gpu_warning(framework, device_kind) if plan.device == "auto" else None
    if gpu_warning:
        _log.warning("%s", gpu_warning)
    kernel_warning = why_kernels_unavailable(framework, device_kind) if device_kind != "cpu" else None
    if kernel_warning:
        _log.warning("%s", kernel_warning)


def _warn_of_unsharded_modules(model: Module) -> None:
    notes = [note for note in report(model).notes if note.stage == "sharding" and not note.changed]
    for detail, count in Counter(note.detail for note in notes).items():
        first_name = next(note.name for note in notes if note.detail == detail)
        _log.warning("%d x %s: %s.", count, first_name, detail)


def _log_run_size(job: Job, model: Module, steps: int) -> None:
    rows = job.rows["train"]
    parameters = backend_of(model).parameters(model).values()
    # By identity, so that tied weights count once.
    sizes = {parameter.identity: math.prod(parameter.value.shape) for parameter in parameters if parameter.trainable}
    objective = job.plan.objective
    batch_size = min(job.plan.data.batch_size, len(rows))
    if objective.example == "text":
        run_size = f"{steps} steps of {batch_size} rows, from {len(rows)} rows of {job.plan.data.seq_len} tokens"
    elif objective.example == "prompt":
        run_size = f"{steps} steps of {batch_size} prompts with {objective.samples} samples each, from {len(rows)}"
    else:
        unit = "pairs" if objective.example == "preference" else "examples"
        run_size = f"{steps} steps of {batch_size} {unit}, from {len(rows)}"
    method = "" if objective.name == "sft" else f" with {objective.name}"
    _log.info("Training %s parameters%s for %s", f"{sum(sizes.values()):,}", method, run_size)
    if job.plan.schedule.warmup_steps > steps:
        _log.warning("schedule.warmup_steps is more than the run's %d steps, so optimizer.lr is never reached.", steps)


def _warn_of_unadapted_tensors(model: Module) -> None:
    """Of stacks of matrices that are outside any linear layer."""
    parameters = backend_of(model).parameters(model)
    in_linear_layers = {path for site in linear_sites(model) for path in site.parameter_paths()}
    pieces = named_state(model).by_live

    def is_stack(path: str) -> bool:
        """By its shape in files, without the axis of stacked layers. A convolution has more axes, or one of 1."""
        shape = parameters[path].value.shape[len(pieces[path][0].at) :]
        return len(shape) == 3 and 1 not in shape

    if stacks := sorted(filter(is_stack, parameters.keys() - in_linear_layers)):
        _log.warning(
            "%d tensors such as %s are not linear layers, and are neither adapted nor quantized.",
            len(stacks),
            stacks[0],
        )
