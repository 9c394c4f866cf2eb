"""Learns how transformers starts each parameter, by watching its initializers run on the meta device."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright import UsageError
from meshwright.errors import listing
from meshwright.modules import named_state
from meshwright.runtime.seeds import generator
from meshwright_layers.models.random_init import RandomInit
from meshwright_layers.models.torch.experts import DOWN, FUSED, Experts

_DEFAULTS = {"normal_": {"mean": 0.0, "std": 1.0}, "uniform_": {"a": 0.0, "b": 1.0}, "fill_": {"value": 0.0}}


class _Watching(TorchFunctionMode):
    """Notes the last thing done to each parameter, or None if it was nothing that can be drawn in parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = {value.untyped_storage(): value for value in model.parameters()}
        self.found: dict[Tensor, RandomInit | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        given = dict(kwargs or {})
        target, *rest = (given.pop("tensor"),) if "tensor" in given else args or (None,)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
        parameter = self._parameters.get(target.untyped_storage()) if writes and isinstance(target, Tensor) else None
        if parameter is not None:
            self.found[parameter] = self._after(name, parameter, target, rest, given)
        return func(*args, **(kwargs or {}))

    def _after(self, name: str, parameter: Tensor, target: Any, rest: list[Any], given: dict[str, Any]) -> Any:
        shape = tuple(parameter.shape)
        before = self.found.get(parameter)
        if target.numel() != parameter.numel():
            is_row = name == "zero_" and before is not None and len(shape) == 2 and target.shape == shape[1:]
            return replace(before, zero_row=int(target.storage_offset()) // shape[1]) if is_row and before else None
        if name == "zero_":
            return RandomInit(shape)
        name, given = ("fill_", {"value": given.get("val")}) if name == "constant_" else (name, given)
        if name not in _DEFAULTS:
            return None
        values = _DEFAULTS[name] | given | dict(zip(_DEFAULTS[name], rest, strict=False))
        first, second = (*(values[key] for key in _DEFAULTS[name]), 0.0)[:2]
        if isinstance(first, Tensor):
            return None
        if name == "uniform_":
            return RandomInit(shape, (first + second) / 2, bound=(second - first) / 2)
        return RandomInit(shape, first, std=second)


def traced(model: Any, seed: int) -> dict[str, RandomInit]:
    """By the checkpoint's names, for a model that is not prepared yet. Its stored buffers have values already."""
    with torch.device("meta"):
        stock = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    firsts = dict(stock.named_parameters())
    for path, value in list(stock.named_parameters(remove_duplicate=False)):
        if path not in firsts:  # transformers ties weights only after it has initialized them.
            owner, _, name = path.rpartition(".")
            stock.get_submodule(owner).register_parameter(name, nn.Parameter(torch.empty_like(value)))
    _forget_flags(stock)
    with _Watching(stock) as watching:
        stock.initialize_weights()
    found = {path: watching.found.get(value) for path, value in stock.named_parameters() if path in firsts}
    found |= _computed(stock, [path for path, fresh in found.items() if fresh is None], seed)
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            fused = [found.pop(f"{path}.{name}") for name in (FUSED, DOWN)]
            found |= {f"{path}.{name}.weight": fused[i == 2] for i, name in enumerate(module.names)}
    state = named_state(model)
    tensors = {}
    for path, fresh in found.items():
        assert fresh is not None
        for name, shape in state.shapes(path, tuple(model.get_parameter(path).shape)).items():
            tensors[name] = replace(fresh, shape=shape)
    stored = {path: value for path, value in model.named_buffers() if path in model.state_dict()}
    return tensors | {path: RandomInit(tuple(value.shape), value.numpy()) for path, value in stored.items()}


def _computed(stock: Any, paths: list[str], seed: int) -> dict[str, RandomInit]:
    """Parameters that start otherwise, as a state space's do, are made whole by the initializers themselves."""
    if not paths:
        return {}
    for path in paths:
        old = stock.get_parameter(path)
        torch.utils.swap_tensors(old, nn.Parameter(torch.full(old.shape, torch.nan, device="cpu")))
    _forget_flags(stock)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator(seed, "computed parameters").integers(2**62)))
        stock.initialize_weights()
    values = {path: stock.get_parameter(path).detach() for path in paths}
    if unset := [path for path, value in values.items() if value.isnan().any()]:
        raise UsageError(
            f"transformers has no initializer for {listing(unset)}, so this model cannot start from a config. "
            "Build and save it with transformers, and name that folder."
        )
    return {path: RandomInit(tuple(value.shape), value.numpy()) for path, value in values.items()}


def _forget_flags(model: nn.Module) -> None:
    for holder in (*model.modules(), *model.parameters()):
        vars(holder).pop("_is_hf_initialized", None)
