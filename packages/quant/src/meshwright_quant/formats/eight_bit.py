"""8-bit weights, int8 and FP8, with a scale for each row unless a block size is given."""

from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from meshwright.arrays import Array, namespace
from meshwright_quant.formats import Blockwise


class Int8(Blockwise):
    """8-bit integers: scale = absmax * f32(1 / 127), and code = round(w * (1 / scale)), half to even."""

    name: Literal["int8"] = "int8"
    """Selects this format."""
    block_size: int | None = Field(None, gt=0)
    """The weights that share a scale. Left out, it is a row."""

    LARGEST = 127.0
    STRETCHES = (1.0, 0.988, 0.992, 0.996, 1.002, 1.004, 1.007, 1.01)

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        return xp.astype(xp.round(xp.clip(scaled, -self.LARGEST, self.LARGEST)), xp.int8)

    def levels(self, codes: Array) -> Array:
        xp = namespace(codes)
        return xp.astype(codes, xp.float32)


class Int8Training(Int8):
    """int8 training: weights stay dense and train. Each matmul rounds their rows and its input's to int8 first."""

    name: Literal["int8-training"] = "int8-training"  # type: ignore[assignment]
    """Selects this format."""
    train: bool = True
    """Always true for this format."""

    @field_validator("block_size", "fit", "train")
    @classmethod
    def _refuse_changes(cls, value: object, info: ValidationInfo) -> object:
        if value != cls.model_fields[str(info.field_name)].default:
            raise ValueError('int8-training always trains, with one plain scale for each row. Use the name "int8"')
        return value


class FP8(Blockwise):
    """FP8 weights: E4M3 floats, whose bits the codes are: scale = absmax * f32(1 / 448)."""

    name: Literal["fp8"] = "fp8"
    """Selects this format."""
    block_size: int | None = Field(None, gt=0)
    """The weights that share a scale. Left out, it is a row."""

    LARGEST = 448.0
    STRETCHES = tuple(2 ** (-step / 8) for step in range(8))

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        return xp.bitcast(xp.astype(xp.clip(scaled, -self.LARGEST, self.LARGEST), xp.float8_e4m3fn), xp.uint8)

    def levels(self, codes: Array) -> Array:
        xp = namespace(codes)
        return xp.astype(xp.bitcast(codes, xp.float8_e4m3fn), xp.float32)
