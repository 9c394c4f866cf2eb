"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Choice, Command, Section, Transform

MESHWRIGHT_API = 1

_QUANTIZERS = {
    "nf4": "four_bit:NF4",
    "nf4-dq": "four_bit:DoubleNF4",
    "fp4": "four_bit:FP4",
    "fp4-dq": "four_bit:DoubleFP4",
    "int8": "eight_bit:Int8",
    "int8-training": "eight_bit:Int8Training",
    "fp8": "eight_bit:FP8",
    "int4-zp": "zero_points:Int4ZeroPoints",
    "int8-zp": "zero_points:Int8ZeroPoints",
    "int4-actorder": "zero_points:Int4ActivationOrder",
    "int8-actorder": "zero_points:Int8ActivationOrder",
    "mxfp4": "microscaling:MXFP4",
    "nvfp4": "microscaling:NVFP4",
}
_PRECISIONS = {
    "auto": "precision.choices:Auto",
    **dict.fromkeys(("64-true", "32-true", "bf16-true", "16-true"), "precision.choices:Named"),
    **dict.fromkeys(("bf16-mixed", "16-mixed", "fp16-mixed"), "precision.choices:Named"),
    "custom": "precision.choices:Custom",
    "fp8-delayed": "fp8.choices:Delayed",
    "fp8-tensor": "fp8.choices:Current",
    "fp8-row": "fp8.choices:Current",
    "mxfp8": "fp8.choices:Microscaled",
}


@hookimpl
def meshwright_quantizers() -> Iterator[Choice]:
    for name, target in _QUANTIZERS.items():
        yield Choice(name, f"meshwright_quant.formats.{target}")


@hookimpl
def meshwright_precisions() -> Iterator[Choice]:
    for name, target in _PRECISIONS.items():
        yield Choice(name, f"meshwright_quant.{target}")


@hookimpl
def meshwright_optimizers() -> Iterator[Choice]:
    yield Choice("adamw-8bit", "meshwright_quant.adamw:AdamW8bit")


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("quant", "meshwright.interfaces:Quantizer", choices="quantizers", default="nf4", optional=True)
    yield Section("precision", "meshwright.interfaces:Precision", choices="precisions", default="auto", optional=True)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("quantize", "meshwright_quant.linear:quantize_layers", stage="quantization", section="quant")
    yield Transform("fp8", "meshwright_quant.fp8:convert_layers", stage="quantization", section="precision")
    yield Transform("precision", "meshwright_quant.precision:apply_policy", stage="precision", section="precision")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("bench quantize", "meshwright_quant.bench:quantize", summary="time NF4 beside bitsandbytes.")
