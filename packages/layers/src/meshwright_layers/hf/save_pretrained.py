"""Mends `save_pretrained` of a transformers model that `prepare` changed.

Left as it was, it would write tensors that `from_pretrained` does not know, and so reload at random,
or only one process's part of each.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules import Module, backend_of
from meshwright.preparation import Preparation
from meshwright.runtime.run import active, outside_run
from meshwright_layers.hf.gathering import Reader, write_once
from meshwright_layers.keys import FINDINGS

ONLY_AS_ADAPTER = (
    "A quantized model can be saved only as an adapter. Add [lora], or write it with `meshwright quantize`."
)


def mend_saving(preparation: Preparation) -> Callable[[], None]:
    model = preparation.model
    plan = preparation.plan
    replaces_layers = plan.lora is not None or holds_codes(plan)
    if replaces_layers and hasattr(model, "peft_config"):
        raise UsageError("This model has a PEFT adapter. Prepare its base, or name the adapter's folder as model.name.")

    def apply() -> None:
        if replaces_layers and hasattr(model, "save_pretrained"):
            model.save_pretrained = partial(_save_adapter, model, plan)
        elif hasattr(model, "save_pretrained") and (
            hasattr(model, "state_map") or getattr(preparation.run, "mesh", None)
        ):
            model.save_pretrained = partial(_save_whole, model)

    return apply


def holds_codes(plan: Plan) -> bool:
    return (quant := plan.section("quant")) is not None and not quant.train


def _save_adapter(model: Module, plan: Plan, save_directory: str | Path, **unused: Any) -> None:
    from meshwright_layers.hf.files.adapter import write_adapter
    from meshwright_layers.hf.files.readme import write_readme

    if plan.lora is None:
        raise UsageError(ONLY_AS_ADAPTER)
    if unused.get("push_to_hub"):
        raise UsageError("push_to_hub is not supported for a prepared model. Save it, and upload the folder.")
    folder = Path(save_directory)
    quantizer = plan.section("quant")
    folder.mkdir(parents=True, exist_ok=True)

    def write(read: Reader) -> None:
        write_adapter(model, quantizer, folder, read, base=model.name_or_path)
        if model.name_or_path and FINDINGS.get(model) is not None:
            write_readme(folder, model, model.name_or_path, None, quantizer)

    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        write_once(model, write)
    elif active.run is None or not active.run.rank:  # Nothing is gathered, so rank 0 may call this alone.
        with outside_run():
            write_once(model, write)


def _save_whole(model: Module, save_directory: str | Path, **options: Any) -> None:
    backend = backend_of(model)
    state = model.state_dict()
    first: dict[int, str] = {}
    for path, parameter in backend.parameters(model).items():
        if (twin := first.setdefault(parameter.identity, path)) != path:
            state[path] = state[twin]
        else:
            value = backend.to_numpy(parameter.value)
            state[path] = backend.from_numpy(value, "cpu") if active.run is None or not active.run.rank else None
    if active.run is None or not active.run.rank:
        import_module("meshwright_layers.models.torch.experts").fuse_state(model, state)
    # transformers meets the other processes itself, and writes only in the first.
    kept = {name: value for name, value in state.items() if value is not None}
    type(model).save_pretrained(model, save_directory, state_dict=kept, **options)
