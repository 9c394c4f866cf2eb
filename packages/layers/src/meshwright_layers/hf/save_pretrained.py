"""Patches `save_pretrained` of a transformers model that `prepare` changed.

Left as it was, it would write tensors that `from_pretrained` does not know, and so reload at random,
or only one process's shard of each.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules import Module, backend_of
from meshwright.preparation import Preparation
from meshwright.runtime.run import active, outside_run
from meshwright_layers.hf.gathering import Reader, write_once
from meshwright_layers.keys import FINDINGS
from meshwright_layers.models.towers import TOWERS

ONLY_AS_ADAPTER = (
    "A quantized model can be saved only as an adapter. Add [lora], or write it with `meshwright quantize`."
)


def patch_save_pretrained(preparation: Preparation) -> Callable[[], None]:
    model = preparation.model
    plan = preparation.plan
    replaces_layers = plan.lora is not None or holds_codes(plan)
    if replaces_layers and hasattr(model, "peft_config"):
        raise UsageError("This model has a PEFT adapter. Prepare its base, or name the adapter's folder as model.name.")

    def apply() -> None:
        if not hasattr(model, "save_pretrained"):
            return
        if replaces_layers:
            model.save_pretrained = partial(_save_adapter, model, plan)
        elif hasattr(model, "state_map") or getattr(preparation.run, "mesh", None) or _lacks_towers(model):
            model.save_pretrained = partial(_save_full_model, model)

    return apply


def holds_codes(plan: Plan) -> bool:
    """Whether the plan's quantized layers hold frozen codes, and not dense weights that train through a rounding."""
    quantizer = plan.section("quant")
    return quantizer is not None and not quantizer.train


def _save_adapter(model: Module, plan: Plan, save_directory: str | Path, **options: Any) -> None:
    from meshwright_layers.hf.files.adapter_writing import write_adapter
    from meshwright_layers.hf.files.readme import write_readme

    if plan.lora is None:
        raise UsageError(ONLY_AS_ADAPTER)
    if options.get("push_to_hub"):
        raise UsageError("push_to_hub is not supported for a prepared model. Save it, and upload the folder.")
    folder = Path(save_directory)
    quantizer = plan.section("quant")
    folder.mkdir(parents=True, exist_ok=True)

    def write(read: Reader) -> None:
        write_adapter(model, quantizer, folder, read, base=model.name_or_path)
        if model.name_or_path and FINDINGS.get(model) is not None:
            write_readme(folder, model, model.name_or_path, None, quantizer)

    is_sharded = any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
    if is_sharded or (active.run is not None and active.run.stages > 1):
        write_once(model, write)
    elif _is_rank_zero():  # Nothing is gathered, so rank 0 may call this alone.
        with outside_run():
            write_once(model, write)


def _save_full_model(model: Module, save_directory: str | Path, **options: Any) -> None:
    if _lacks_towers(model):
        raise UsageError(
            "This model's towers are not loaded, so save_pretrained would lose them. Use Pretrained.save, or set "
            'model.vision = "frozen".'
        )
    backend = backend_of(model)
    state = model.state_dict()
    first_paths: dict[int, str] = {}
    for path, parameter in backend.parameters(model).items():
        first_path = first_paths.setdefault(parameter.identity, path)
        if first_path != path:  # It is tied.
            state[path] = state[first_path]
        else:
            gathered = backend.to_numpy(parameter.value)
            state[path] = backend.from_numpy(gathered, "cpu") if _is_rank_zero() else None
    if _is_rank_zero():
        from meshwright_layers.models.torch.experts import fuse_state

        fuse_state(model, state)
    # transformers meets the other processes itself, and writes only on rank 0.
    state_dict = {name: value for name, value in state.items() if value is not None}
    type(model).save_pretrained(model, save_directory, state_dict=state_dict, **options)


def _lacks_towers(model: Module) -> bool:
    towers = TOWERS.get(model)
    return towers is not None and not towers.are_loaded


def _is_rank_zero() -> bool:
    return active.run is None or active.run.rank == 0
