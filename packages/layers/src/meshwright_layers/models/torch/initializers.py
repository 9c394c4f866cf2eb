"""Random init: learns each parameter's distribution by watching transformers' initializers run on the meta device."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright import UsageError
from meshwright.errors import listing
from meshwright.modules import named_state
from meshwright.runtime.seeds import generator
from meshwright_layers.models.random_init import COMPUTED, RandomInit
from meshwright_layers.models.torch.experts import Experts

# The in-place functions whose effect a `RandomInit` can describe, with their arguments in order, and the defaults.
_DEFAULTS = {"normal_": {"mean": 0.0, "std": 1.0}, "uniform_": {"a": 0.0, "b": 1.0}, "fill_": {"value": 0.0}}


class _Recorder(TorchFunctionMode):
    """Records the last write to each parameter, or None if it was nothing that can be drawn a shard at a time."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = {value.untyped_storage(): value for value in model.parameters()}
        self.inits: dict[Tensor, RandomInit | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        keywords = dict(kwargs or {})
        positional = (keywords.pop("tensor"),) if "tensor" in keywords else args
        if _is_in_place(name) and positional and isinstance(positional[0], Tensor):
            target, *rest = positional
            parameter = self._parameters.get(target.untyped_storage())
            if parameter is not None and target.numel() == parameter.numel():
                self.inits[parameter] = _init_of_call(name, tuple(parameter.shape), rest, keywords)
            elif parameter is not None:
                self.inits[parameter] = self._after_partial_write(name, parameter, target)
        return func(*args, **(kwargs or {}))

    def _after_partial_write(self, name: str, parameter: Tensor, target: Tensor) -> RandomInit | None:
        """Only zeroing one row of a matrix, as for a padding token, can be described."""
        before = self.inits.get(parameter)
        is_one_row = parameter.ndim == 2 and target.shape == parameter.shape[1:]
        if name != "zero_" or before is None or not is_one_row:
            return None
        return replace(before, zero_row=int(target.storage_offset()) // parameter.shape[1])


class _NumpyUniform(TorchFunctionMode):
    """Draws uniform values with NumPy, as the JAX decoder does for the same parameters."""

    def __init__(self, random: np.random.Generator) -> None:
        super().__init__()
        self._random = random

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.uniform_ and not kwargs and not args[0].is_meta:
            target, *bounds = args
            defaults = _DEFAULTS["uniform_"]
            low, high = (defaults | dict(zip(defaults, bounds, strict=False))).values()
            return target.copy_(torch.from_numpy(self._random.uniform(low, high, tuple(target.shape))))
        return func(*args, **(kwargs or {}))


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))


def _init_of_call(name: str, shape: tuple[int, ...], args: list[Any], kwargs: dict[str, Any]) -> RandomInit | None:
    """The effect of an in-place function on all of a tensor, or None if it cannot be described."""
    if name == "zero_":
        return RandomInit(shape)
    if name == "constant_":
        name = "fill_"
        kwargs = {"value": kwargs.get("val")}
    if name not in _DEFAULTS:
        return None
    defaults = _DEFAULTS[name]
    arguments = defaults | kwargs | dict(zip(defaults, args, strict=False))
    first_argument = arguments[next(iter(defaults))]
    if isinstance(first_argument, Tensor):
        return None
    if name == "uniform_":
        low = arguments["a"]
        high = arguments["b"]
        return RandomInit(shape, (low + high) / 2, bound=(high - low) / 2)
    if name == "normal_":
        return RandomInit(shape, arguments["mean"], std=arguments["std"])
    return RandomInit(shape, arguments["value"])


def trace_initializers(model: Any, seed: int) -> dict[str, RandomInit]:
    """Each tensor's init, by the checkpoint's names, for a model that is not prepared yet.

    Its stored buffers have values already, and keep them.
    """
    inits = _stock_inits(model, seed)
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            names = module.stock_names()
            fused = {stock: inits.pop(f"{path}.{stock}") for stock in set(names.values())}
            inits |= {f"{path}.{own}": fused[stock] for own, stock in names.items()}
    state = named_state(model)
    tensors = {}
    for path, init in inits.items():
        assert init is not None
        for name, shape in state.shapes(path, tuple(model.get_parameter(path).shape)).items():
            tensors[name] = replace(init, shape=shape)
    stored = model.state_dict()
    for path, buffer in model.named_buffers():
        if path in stored:
            tensors[path] = RandomInit(tuple(buffer.shape), buffer.numpy())
    return tensors


def _stock_inits(model: Any, seed: int) -> dict[str, RandomInit | None]:
    """By path, in the model as transformers builds it, whose experts are fused."""
    with torch.device("meta"):
        stock = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    distinct = dict(stock.named_parameters())
    for path, value in list(stock.named_parameters(remove_duplicate=False)):
        if path not in distinct:  # transformers ties weights only after it has initialized them.
            owner, _, name = path.rpartition(".")
            stock.get_submodule(owner).register_parameter(name, nn.Parameter(torch.empty_like(value)))
    _clear_initialized_flags(stock)
    with _Recorder(stock) as recorder:
        stock.initialize_weights()
    inits = {path: recorder.inits.get(value) for path, value in stock.named_parameters() if path in distinct}
    undescribed = [path for path, init in inits.items() if init is None]
    return inits | _computed(stock, undescribed, seed)


def _computed(stock: Any, paths: list[str], seed: int) -> dict[str, RandomInit]:
    """Parameters that start otherwise, as a state space's do, are computed in full by the initializers themselves."""
    if not paths:
        return {}
    for path in paths:
        old = stock.get_parameter(path)
        torch.utils.swap_tensors(old, nn.Parameter(torch.full(old.shape, torch.nan, device="cpu")))
    _clear_initialized_flags(stock)
    with torch.random.fork_rng(devices=[]), _NumpyUniform(generator(seed, COMPUTED)):
        torch.default_generator.manual_seed(int(generator(seed, COMPUTED).integers(2**62)))
        stock.initialize_weights()
    values = {path: stock.get_parameter(path).detach() for path in paths}
    if unset := [path for path, value in values.items() if value.isnan().any()]:
        raise UsageError(
            f"transformers has no initializer for {listing(unset)}, so this model cannot start from a config. "
            "Build and save it with transformers, and name that folder."
        )
    return {path: RandomInit(tuple(value.shape), value.numpy()) for path, value in values.items()}


def _clear_initialized_flags(model: nn.Module) -> None:
    for holder in (*model.modules(), *model.parameters()):
        vars(holder).pop("_is_hf_initialized", None)
