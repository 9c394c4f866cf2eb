"""Fused projections: finds the linear layers to which a module passes its own input, as q, k and v, and fuses them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from meshwright.modules import layout_of
from meshwright.modules.torch import wrap_forward
from meshwright_layers.nn.fused_projections.torch import is_large, projection_of, try_fused
from meshwright_layers.transforms.swapping.torch import mlp


class Siblings(NamedTuple):
    """The names of the linear layers that take their parent's first tensor argument as their input."""

    names: tuple[str, ...]

    def install(self, module: nn.Module) -> None:
        wrap_forward(module, partial(_fused_forward, self.names))

    def __str__(self) -> str:
        return f"one product for {', '.join(self.names)}"


@contextmanager
def watching(proxy: nn.Module) -> Iterator[dict[str, Siblings]]:
    """Watch the forward pass inside. On exit, the dictionary has the fusable layers, by their parent's path."""
    parent_inputs: dict[str, Any] = {}
    calls: dict[str, list[str]] = {}
    fusable: dict[str, Siblings] = {}

    def record_parent_input(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        parent_inputs[path] = _first_tensor(args, kwargs)

    def record_call(path: str, name: str, layer: nn.Module, args: Any) -> None:
        if args and args[0] is parent_inputs.get(path):
            calls.setdefault(path, []).append(name)

    with ExitStack() as hooks:
        for path, module in proxy.named_modules():
            layers = {name: child for name, child in module.named_children() if layout_of(child)}
            if len(layers) > 2 and not mlp.is_candidate(module):
                hook = partial(record_parent_input, path)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(record_call, path, name)))
        yield fusable
    for path, names in calls.items():
        is_each_called_once = len(set(names)) == len(names)
        if is_each_called_once and len(names) > 1:
            fusable[path] = Siblings(tuple(names))


def _first_tensor(args: Any, kwargs: Any) -> Any:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)


def _fused_forward(
    names: tuple[str, ...], module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For this call, each layer returns its slice of one fused matmul, if it is given the same input unchanged."""
    x = _first_tensor(args, kwargs)
    if x is None or not is_large(x):
        return forward(*args, **kwargs)
    layers = [getattr(module, name) for name in names]
    outputs = try_fused(list(map(projection_of, layers)), x)
    if outputs is None:
        return forward(*args, **kwargs)
    for layer in layers:
        # Contiguous, as the model expects, and so that what keeps one does not keep all.
        pending = [outputs.pop(0).contiguous()]
        vars(layer)["forward"] = partial(_precomputed_forward, layer.forward, x, _version(x), pending)
    try:
        return forward(*args, **kwargs)
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _precomputed_forward(
    forward: Callable[..., Any], fused_input: Tensor, version: int, pending: list[Tensor], x: Tensor
) -> Any:
    """`pending` holds the precomputed output until it is used."""
    if pending and x is fused_input and _version(x) == version:
        return pending.pop()
    return forward(x)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
