"""The recomputation stage of `prepare`: blocks keep what `model.remat` names, and compute the rest again."""

from collections.abc import Callable
from importlib import import_module

from meshwright import UsageError
from meshwright.modules import Module, backend_of, blocks, submodule
from meshwright.preparation import Preparation

__all__ = ["recompute_from_now"]

_KEPT = {
    "dots": "its input, and the results of its linear layers and of attention",
    "dots_no_batch": "its input, and the results of its linear layers",
    "full": "its input",
}


def recompute_from_now(model: Module) -> bool:
    """Switch a prepared model to "full". False if it has no blocks to recompute."""
    half = import_module(f"{__name__}.{backend_of(model).NAME}")
    if half.recomputes_itself(model):
        half.switch_on(model, "full")
        return True
    found = list(blocks(model))
    for path in found:
        half.recompute_block(submodule(model, path), "full")
    return bool(found)


def recompute(preparation: Preparation) -> Callable[[], None]:
    if (policy := preparation.plan.model.remat) == "none":
        return lambda: None
    compiles = getattr(preparation.plan.section("train"), "compile", False)
    if policy != "full" and compiles and preparation.backend.NAME == "torch":
        raise UsageError(
            f'model.remat = "{policy}" cannot see the products inside the blocks that train.compile compiles in '
            'PyTorch. Use "full" or "none", or remove train.compile.'
        )
    half = preparation.half(__name__)
    native = half.recomputes_itself(preparation.model)
    found = [] if native else list(blocks(preparation.model))
    if not (native or found):
        raise UsageError(
            f'model.remat = "{policy}" found no blocks to recompute. Keep the model\'s layers in a '
            f'{" or ".join(kind.__name__ for kind in preparation.backend.CONTAINERS)}, or set it to "none".'
        )

    def apply() -> None:
        if native:
            half.switch_on(preparation.model, policy)
            preparation.changed("", f"each block keeps only {_KEPT[policy]}")
        for path in found:
            half.recompute_block(submodule(preparation.model, path), policy)
            preparation.changed(path, f"keeps only {_KEPT[policy]}")

    return apply
