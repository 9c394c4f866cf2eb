"""The recomputation stage of `prepare`: with `model.remat = "full"`, blocks keep only their input."""

from collections.abc import Callable

from meshwright import UsageError
from meshwright.modules import blocks, submodule
from meshwright.preparation import Preparation


def recompute(preparation: Preparation) -> Callable[[], None]:
    if preparation.plan.model.remat == "none":
        return lambda: None
    half = preparation.half(__name__)
    native = half.recomputes_itself(preparation.model)
    found = [] if native else list(blocks(preparation.model))
    if not (native or found):
        raise UsageError(
            'model.remat = "full" found no blocks to recompute. Keep the model\'s layers in a '
            f'{" or ".join(kind.__name__ for kind in preparation.backend.CONTAINERS)}, or set it to "none".'
        )

    def apply() -> None:
        if native:
            half.switch_on(preparation.model)
            preparation.changed("", "each block keeps only its input")
        for path in found:
            half.recompute_block(submodule(preparation.model, path))
            preparation.changed(path, "keeps only its input")

    return apply
