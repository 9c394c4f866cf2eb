"""The precisions that a plan can name."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from meshwright import interfaces
from meshwright_quant.precision.loss_scale import LossScale
from meshwright_quant.precision.policy import Policy

_POLICIES = {
    "64-true": "f64",
    "32-true": "f32",
    "16-true": "f16",
    "bf16-true": "bf16",
    "bf16-mixed": "c=bf16",
    "16-mixed": "c=f16",
}
_DYNAMIC_SCALE_KEYS = ("initial_scale", "scale_factor", "growth_interval", "min_scale")


class Scaled(interfaces.Precision):
    """A precision that has the loss scale's keys."""

    loss_scale: Literal["auto", "dynamic", "off"] | Annotated[float, Field(gt=0)] = "auto"
    """Loss scaling: `dynamic`, `off`, or a fixed number. `auto` is dynamic where there is f16, and off elsewhere."""
    initial_scale: float = Field(2.0**15, gt=0)
    """The first value of a dynamic loss scale."""
    scale_factor: float = Field(2.0, gt=1)
    """A dynamic loss scale shrinks by this at a skipped step, and grows by it after `growth_interval` others."""
    growth_interval: int = Field(2000, gt=0)
    """The finite steps in a row after which a dynamic loss scale grows."""
    min_scale: float = Field(1.0, gt=0)
    """The least value of a dynamic loss scale."""

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        changed = [key for key in _DYNAMIC_SCALE_KEYS if getattr(self, key) != type(self).model_fields[key].default]
        if changed and not self._is_dynamic():
            raise ValueError(
                f'precision.{changed[0]} is for a dynamic loss scale. Set precision.loss_scale = "dynamic".'
            )
        self.first_loss_scale()  # It refuses values that do not go together.
        return self

    def _is_dynamic(self) -> bool:
        policy = self.policy(has_bf16=True)
        has_f16 = "float16" in (policy.params, policy.compute, policy.output)
        return self.loss_scale == "dynamic" or (self.loss_scale == "auto" and has_f16)

    def first_loss_scale(self) -> LossScale | None:
        if self._is_dynamic():
            return LossScale.dynamic(
                self.initial_scale, factor=self.scale_factor, interval=self.growth_interval, minimum=self.min_scale
            )
        return None if isinstance(self.loss_scale, str) else LossScale.static(self.loss_scale)


class Named(Scaled):
    """Mixed precision keeps f32 master weights for what trains, and a true precision converts them."""

    name: Literal["64-true", "32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
    """The dtype of matmuls, where `16` is f16. `fp16-mixed` is another spelling of `16-mixed`."""

    @field_validator("name", mode="before")
    @classmethod
    def _one_spelling(cls, name: str) -> str:
        return "16-mixed" if name == "fp16-mixed" else name

    def policy(self, *, has_bf16: bool) -> interfaces.Policy:
        return Policy.parse(_POLICIES[self.name])


class Auto(Scaled):
    """bf16-mixed where the hardware has bf16 matmuls, and 32-true elsewhere. On such a GPU, `train` tries 16-mixed."""

    name: Literal["auto"] = "auto"
    """Selects this precision."""
    int16: bool = True
    """On a CPU without bf16, a LoRA adapter's frozen base multiplies in 16-bit integers where those are faster."""

    def policy(self, *, has_bf16: bool) -> interfaces.Policy:
        return Policy(compute="bfloat16" if has_bf16 else "float32")


class Custom(Scaled):
    """Any dtypes for parameters, matmuls and outputs."""

    name: Literal["custom"] = "custom"
    """Selects this precision."""
    dtypes: str
    """The policy, such as `"p=f32,c=bf16,o=f32"`. Left out of it, `p` is f32, `c` is `p`, and `o` is `c`."""

    @field_validator("dtypes")
    @classmethod
    def _in_full(cls, text: str) -> str:
        policy = Policy.parse(text)
        narrower = () if policy.params == "float64" else ("bfloat16", "float16")
        if policy.compute not in (policy.params, *narrower):
            raise ValueError("products take the parameters' dtype, or else bf16 or f16 from parameters of f32 at most")
        return f"p={policy.params},c={policy.compute},o={policy.output}"

    def policy(self, *, has_bf16: bool) -> interfaces.Policy:
        return Policy.parse(self.dtypes)
