"""The recomputation stage of `prepare`: with `model.remat = "full"`, blocks keep only their input."""

from collections.abc import Callable, Iterator

from meshwright import UsageError
from meshwright.modules import Backend, Module, join, submodule
from meshwright.preparation import Preparation


def recompute(preparation: Preparation) -> Callable[[], None]:
    if preparation.plan.model.remat == "none":
        return lambda: None
    half = preparation.half(__name__)
    native = half.recomputes_itself(preparation.model)
    blocks = [] if native else list(_blocks(preparation.backend, preparation.model, half.CONTAINERS))
    if not (native or blocks):
        raise UsageError(
            'model.remat = "full" found no blocks to recompute. Keep the model\'s layers in a '
            f'{" or ".join(kind.__name__ for kind in half.CONTAINERS)}, or set it to "none".'
        )

    def apply() -> None:
        if native:
            half.switch_on(preparation.model)
            preparation.changed("", "each block keeps only its input")
        for path in blocks:
            half.recompute_block(submodule(preparation.model, path))
            preparation.changed(path, "keeps only its input")

    return apply


def _blocks(backend: Backend, module: Module, containers: tuple[type, ...], path: str = "") -> Iterator[str]:
    """The members of the outermost lists of modules that have weights and can be called."""
    for name, child in backend.children(module).items():
        if isinstance(module, containers) and not isinstance(child, containers[0]) and backend.parameters(child):
            yield join(path, name)
        else:
            yield from _blocks(backend, child, containers, join(path, name))
