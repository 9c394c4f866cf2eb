"""AdamW whose moments have another dtype than their parameter, which torch's own cannot keep."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from meshwright.arrays import widen
from meshwright.arrays.torch.foreach import Arrays, is_small, update_together
from meshwright.errors import UsageError
from meshwright.modules.torch import local

__all__ = ["ElementwiseAdamW", "load_uncast"]

# Weights updated at a time, which bounds the f32 temporaries.
_CPU_CHUNK = 2**18
_ACCELERATOR_CHUNK = 2**24


class ElementwiseAdamW(torch.optim.Optimizer):
    """AdamW that computes in f32 or wider, on each rank's local shards.

    It keeps f32 moments. A subclass stores them otherwise by overriding `moments` and `direction`.

    Args:
        params: Parameters, or parameter groups, which may each state a `weight_decay`.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the square root of the second moment.
    """

    #: The keys of the state that has a parameter's shape, and their dtypes.
    moments: ClassVar[tuple[tuple[str, torch.dtype], ...]] = (("exp_avg", torch.float32), ("exp_avg_sq", torch.float32))
    #: Multiplies the gradients, after they are widened.
    gradient_scale = 1.0

    def __init__(self, params: Any, *, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def direction(
        self, state: list[Tensor], gradient: Tensor, step: Any, betas: tuple[float, float], eps: float
    ) -> Tensor:
        """Update the moments in place, and return the step's direction, m̂ / (sqrt(v̂) + eps).

        Args:
            state: A chunk of each of the `moments`.
            gradient: That chunk of the gradient, scaled, in f32 or wider.
            step: The step's number, from 1. Under `torch.compile` it is a tensor.
            betas: The decay rates of the first and second moments.
            eps: Added to the square root of the second moment.
        """
        m = state[0].lerp_(gradient, 1 - betas[0])
        v = state[1].mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
        result: Tensor = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        return result

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: Computes the loss and the gradients first. Its result is returned.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            small: list[tuple[Any, Arrays]] = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._next_state(parameter)
                step = state["step"].double() if torch.compiler.is_compiling() else int(state["step"])
                moments = [state[key] for key, _ in self.moments]
                for chunk in _chunks(parameter, parameter.grad, *moments):
                    if is_small(chunk[0]):
                        small.append((step, chunk))
                    else:
                        self._update(group, step, *chunk)
            update_together(partial(self._update, group), small)
        return loss

    def _next_state(self, parameter: Any) -> dict[str, Tensor]:
        if parameter.grad.is_sparse or parameter.is_complex():
            raise UsageError(f"{type(self).__name__} takes dense, real gradients. Use torch's own optimizer.")
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state |= {key: torch.zeros_like(parameter, dtype=dtype) for key, dtype in self.moments}
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state["step"].add_(1)
        return state

    def _update(self, group: dict[str, Any], step: Any, weight: Tensor, gradient: Tensor, *moments: Tensor) -> None:
        lr = group["lr"] if torch.compiler.is_compiling() else float(group["lr"])
        scaled = widen(gradient) * self.gradient_scale
        direction = self.direction(list(moments), scaled, step, group["betas"], group["eps"])
        weight.copy_(widen(weight) * (1 - lr * group["weight_decay"]) - lr * direction)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, with the moments in the dtypes that `moments` gives.

        Args:
            state_dict: What `state_dict()` returned.
        """
        load_uncast(self, state_dict, dict(self.moments))


def load_uncast(optimizer: Any, state_dict: dict[str, Any], dtypes: dict[str, torch.dtype] | None = None) -> None:
    """Load an optimizer's state without casting it to the parameters' dtypes, as torch's `load_state_dict` would.

    Args:
        optimizer: A `torch.optim.Optimizer`.
        state_dict: What its `state_dict()` returned.
        dtypes: By key of a parameter's state, the dtype to load it in. Other keys keep their saved dtype.
    """
    torch.optim.Optimizer.load_state_dict(optimizer, state_dict | {"state": {}})
    dtypes = dtypes or {}
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter in zip(indices, parameters, strict=True):
        for key, value in state_dict["state"].get(index, {}).items():
            if key == "step":
                loaded = value.to("cpu", torch.float32, copy=True)
            else:
                loaded = value.to(parameter.device, dtypes.get(key, value.dtype), copy=True)
            optimizer.state[parameter][key] = loaded


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the local shards of tensors of one shape into matching runs of rows."""
    shards = [torch.atleast_1d(local(x)) for x in tensors]
    if torch.compiler.is_compiling():  # The compiler makes no temporaries.
        return iter([tuple(shards)])
    first = shards[0]
    elements = _CPU_CHUNK if first.is_cpu else _ACCELERATOR_CHUNK
    rows = max(1, elements * len(first) // max(1, first.numel()))
    return zip(*(shard.split(rows) for shard in shards), strict=True)
