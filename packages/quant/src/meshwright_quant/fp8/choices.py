"""The FP8 precisions that a plan can name."""

from contextlib import AbstractContextManager
from typing import Any, Literal

from pydantic import Field, field_validator

from meshwright_quant.fp8.context import fp8_autocast
from meshwright_quant.fp8.options import FP8
from meshwright_quant.fp8.recipes import E4M3, E5M2, DelayedScaling, Microscaling, PerRow, PerTensor, Recipe
from meshwright_quant.fp8.state import update_fp8_state


class _Formats(FP8):
    """The recipes whose gradients may be E5M2, and whose scales may be any float."""

    format: Literal["hybrid", "e4m3"] = "hybrid"
    """`hybrid` has E4M3 inputs and weights and E5M2 gradients. `e4m3` has E4M3 for all."""
    power_of_two: bool = False
    """Round each scale down to a power of two."""

    @field_validator("format", mode="before")
    @classmethod
    def _any_case(cls, name: Any) -> Any:
        return name.lower() if isinstance(name, str) else name

    def _gradient_dtype(self) -> str:
        return E5M2 if self.format == "hybrid" else E4M3


class Delayed(_Formats):
    """FP8 matmuls with delayed scaling: each tensor's scale comes from its largest magnitudes in the steps before."""

    name: Literal["fp8-delayed"] = "fp8-delayed"
    """Selects this precision."""
    margin: int = Field(0, ge=0, le=16)
    """Bits of headroom above the largest magnitude."""
    history: int = Field(1024, gt=0)
    """The length of the amax history: the steps whose largest magnitudes are remembered."""
    algorithm: Literal["max", "most_recent"] = "max"
    """Which of those sets the scale: the largest, or the last."""

    def recipe(self) -> Recipe:
        return DelayedScaling(
            gradient_dtype=self._gradient_dtype(),
            power_of_two=self.power_of_two,
            emulate=self.emulate,
            margin=self.margin,
            history=self.history,
            most_recent=self.algorithm == "most_recent",
        )

    def evaluating(self) -> AbstractContextManager[None]:
        """With current scaling, since a model that has just been loaded has no history."""
        return fp8_autocast("fp8-tensor", power_of_two=self.power_of_two, emulate=self.emulate)

    def end_step(self, model: Any) -> None:
        update_fp8_state(model)


class Current(_Formats):
    """FP8 matmuls with current scaling: the scales come from the operands at hand."""

    name: Literal["fp8-tensor", "fp8-row"] = "fp8-tensor"
    """A scale for each tensor, which depends on the mesh and the micro-batch, or for each row."""

    def recipe(self) -> Recipe:
        recipe_type = PerTensor if self.name == "fp8-tensor" else PerRow
        return recipe_type(self._gradient_dtype(), self.power_of_two, self.emulate)


class Microscaled(FP8):
    """MXFP8: E4M3 matmuls with a power of two as the scale of each 32 numbers."""

    name: Literal["mxfp8"] = "mxfp8"
    """Selects this precision."""

    def recipe(self) -> Recipe:
        return Microscaling(emulate=self.emulate)
