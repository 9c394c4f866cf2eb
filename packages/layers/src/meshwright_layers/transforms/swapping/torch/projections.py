"""Finds the linear layers to which a module passes its own input, as q, k and v, and has them share one product."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from meshwright.modules import layout_of
from meshwright.modules.torch import wrap_forward
from meshwright_layers.nn.fused_projections.torch import is_large, projection_of, try_joined
from meshwright_layers.transforms.swapping.torch import mlp


class Siblings(NamedTuple):
    """The names of the layers, which are given the first tensor that their parent is."""

    names: tuple[str, ...]

    def install(self, module: nn.Module) -> None:
        wrap_forward(module, partial(_forward, self.names))

    def __str__(self) -> str:
        return f"one product for {', '.join(self.names)}"


@contextmanager
def watching(twin: nn.Module) -> Iterator[dict[str, Siblings]]:
    """What it gives is filled when it ends, by the parents' names, from the forward pass inside."""
    inputs: dict[str, Any] = {}
    calls: dict[str, list[str]] = {}
    found: dict[str, Siblings] = {}

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[path] = _first_tensor(args, kwargs)

    def note(path: str, name: str, layer: nn.Module, args: Any) -> None:
        if args and args[0] is inputs.get(path):
            calls.setdefault(path, []).append(name)

    with ExitStack() as hooks:
        for path, module in twin.named_modules():
            layers = {name: child for name, child in module.named_children() if layout_of(child)}
            if len(layers) > 2 and not mlp.is_candidate(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(note, path, name)))
        yield found
    found |= {path: Siblings(tuple(names)) for path, names in calls.items() if len(set(names)) == len(names) > 1}


def _first_tensor(args: Any, kwargs: Any) -> Any:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)


def _forward(
    names: tuple[str, ...], module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For this call, each layer answers with its part of the product, if it is given the same input unchanged."""
    x = _first_tensor(args, kwargs)
    if x is None or not is_large(x):
        return forward(*args, **kwargs)
    layers = [getattr(module, name) for name in names]
    if (outputs := try_joined(list(map(projection_of, layers)), x)) is None:
        return forward(*args, **kwargs)
    for layer in layers:
        # Contiguous, as the model expects, and so that what keeps one does not keep all.
        vars(layer)["forward"] = partial(_answer, layer.forward, x, _version(x), [outputs.pop(0).contiguous()])
    try:
        return forward(*args, **kwargs)
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _answer(forward: Callable[..., Any], x: Tensor, version: int, ready: list[Tensor], given: Tensor) -> Any:
    return ready.pop() if ready and given is x and _version(x) == version else forward(given)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
