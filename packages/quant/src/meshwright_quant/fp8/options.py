"""The keys that all FP8 precisions share."""

from abc import abstractmethod

from pydantic import Field, field_validator

from meshwright.arrays import float_name
from meshwright.interfaces import Policy
from meshwright.options import Names
from meshwright_quant.fp8.recipes import Recipe
from meshwright_quant.precision.choices import Scaled


class FP8(Scaled):
    """FP8 training: linear layers multiply in FP8 from f32 master weights, and all else computes in `fallback`."""

    fallback: str = "auto"
    """The dtype of all other matmuls: `bf16`, `f16` or `f32`. `auto` is bf16 where the hardware has it, and else f32.
    """
    targets: Names | None = Field(None, min_length=1)
    """The layers that take FP8, by their names or those of what holds them, or the last parts, with `*` for any text:
    `mlp`, `*_proj`. Left out, it is every linear layer but the head and tied ones.
    """
    ignore: Names = ()
    """Layers that do not take FP8, named as in `targets`."""
    emulate: bool = False
    """Emulate the FP8 matmul, also where the hardware has it."""

    @field_validator("fallback")
    @classmethod
    def _full_name(cls, name: str) -> str:
        if name == "auto":
            return name
        if float_name(name) == "float64":
            raise ValueError("it should be auto, bf16, f16 or f32")
        return float_name(name)

    def policy(self, *, has_bf16: bool) -> Policy:
        if self.fallback != "auto":
            return Policy(compute=self.fallback)
        return Policy(compute="bfloat16" if has_bf16 else "float32")

    @abstractmethod
    def recipe(self) -> Recipe:
        """The scheme that the layers are given."""
