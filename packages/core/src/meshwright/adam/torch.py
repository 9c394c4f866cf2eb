"""AdamW for moments that are not of their parameter's dtype, which torch's own cannot keep."""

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
    """Computes in f32 or wider, on each process's own shards. As it is, it keeps f32 moments."""

    #: The keys of the state that has a parameter's shape, and their dtypes.
    moments: ClassVar[tuple[tuple[str, torch.dtype], ...]] = (("exp_avg", torch.float32), ("exp_avg_sq", torch.float32))
    #: Multiplies the gradients, after they are widened.
    gradient_scale = 1.0

    def __init__(self, params: Any, *, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def direction(
        self, state: list[Tensor], gradient: Tensor, step: Any, betas: tuple[float, float], eps: float
    ) -> Tensor:
        """Move the state on in place, and return m̂ / (sqrt(v̂) + eps)."""
        m = state[0].lerp_(gradient, 1 - betas[0])
        v = state[1].mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
        result: Tensor = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        return result

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            small: list[tuple[Any, Arrays]] = []
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self._next_state(parameter)
                step = state["step"].double() if torch.compiler.is_compiling() else int(state["step"])
                for chunk in _chunks(parameter, parameter.grad, *(state[key] for key, _ in self.moments)):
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
        load_uncast(self, state_dict, dict(self.moments))


def load_uncast(optimizer: Any, state_dict: dict[str, Any], dtypes: dict[str, torch.dtype] | None = None) -> None:
    """torch's `load_state_dict` would cast the state to its parameters' dtypes."""
    torch.optim.Optimizer.load_state_dict(optimizer, state_dict | {"state": {}})
    numbers = (number for group in state_dict["param_groups"] for number in group["params"])
    for number, parameter in zip(
        numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=True
    ):
        for key, value in state_dict["state"].get(number, {}).items():
            place = (
                ("cpu", torch.float32) if key == "step" else (parameter.device, (dtypes or {}).get(key, value.dtype))
            )
            optimizer.state[parameter][key] = value.to(*place, copy=True)


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    parts = [torch.atleast_1d(local(x)) for x in tensors]
    if torch.compiler.is_compiling():  # The compiler makes no temporaries.
        return iter([tuple(parts)])
    rows = (_CPU_CHUNK if parts[0].is_cpu else _ACCELERATOR_CHUNK) * len(parts[0]) // max(1, parts[0].numel())
    return zip(*(x.split(max(1, rows)) for x in parts), strict=True)
