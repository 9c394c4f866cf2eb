"""The optimizers that treat each weight by itself."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from meshwright import namespace
from meshwright.adam import AdamOptions
from meshwright.arrays import Array
from meshwright_train.optimizers.layout import TensorGroup
from meshwright_train.optimizers.rule import Arrays, Beta, Rule, moving_average


class AdamW(AdamOptions):
    """Adam with decoupled weight decay, by each framework's own implementation."""

    name: Literal["adamw"] = "adamw"
    """Adam with decoupled weight decay."""

    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        from meshwright_train.optimizers.torch import adamw

        return adamw(self, groups)

    def for_jax(self, lr: Array, decays: Any) -> Any:
        from meshwright_train.optimizers.jax import adamw

        return adamw(self, lr, decays)


class SGD(Rule):
    """Stochastic gradient descent: m = momentum * m + g. The direction is m, or with `nesterov` g + momentum * m."""

    name: Literal["sgd"] = "sgd"
    """Stochastic gradient descent."""
    momentum: Beta = 0.0
    """The fraction of the previous direction that is kept. With 0 there is no state."""
    nesterov: bool = False
    """Use Nesterov momentum. `momentum` must then be above 0."""

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("optimizer.nesterov needs momentum. Set optimizer.momentum, as to 0.9.")
        return self

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        return super().state_bytes(shape, itemsize) if self.momentum else 0

    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        if not self.momentum:
            return gradient, {}
        m = self.momentum * slots["momentum"] + gradient
        direction = gradient + self.momentum * m if self.nesterov else m
        return direction, {"momentum": m}


class Lion(Rule):
    """Lion (Chen et al., 2023, arXiv:2302.06675).

    The direction is sign(β₁ m + (1 - β₁) g), and then m = β₂ m + (1 - β₂) g.
    """

    name: Literal["lion"] = "lion"
    """Steps by the sign of a momentum."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """The momentum's share in the direction, and its decay."""

    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        return ("first_moment",)

    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        beta1, beta2 = self.betas
        interpolated = moving_average(slots["first_moment"], gradient, beta1)
        m = moving_average(slots["first_moment"], gradient, beta2)
        return namespace(gradient).sign(interpolated), {"first_moment": m}


class RMSProp(Rule):
    """RMSProp, with eps outside the root as in torch.

    v = decay * v + (1 - decay) g², and the direction is g / (sqrt(v) + eps).
    """

    name: Literal["rmsprop"] = "rmsprop"
    """Divides by the gradients' recent root mean square."""
    decay: Beta = 0.9
    """The decay of the second moment."""
    eps: float = Field(1e-8, gt=0)
    """Added to the root of the second moment."""

    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        return ("second_moment",)

    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        v = self.decay * slots["second_moment"] + (1 - self.decay) * gradient * gradient
        direction = gradient / (namespace(v).sqrt(v) + self.eps)
        return direction, {"second_moment": v}
