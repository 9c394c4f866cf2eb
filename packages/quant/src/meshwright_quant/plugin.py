"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Choice, Section, Transform

MESHWRIGHT_API = 1


@hookimpl
def meshwright_quantizers() -> Iterator[Choice]:
    yield Choice("nf4", "meshwright_quant.nf4:NF4")


@hookimpl
def meshwright_precisions() -> Iterator[Choice]:
    yield Choice("auto", "meshwright_quant.precision.policies:Auto")
    yield Choice("32-true", "meshwright_quant.precision.policies:Full32")
    yield Choice("bf16-mixed", "meshwright_quant.precision.policies:MixedBF16")


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("quant", "meshwright.interfaces:Quantizer", choices="quantizers", default="nf4", optional=True)
    yield Section("precision", "meshwright.interfaces:Precision", choices="precisions", default="auto", optional=True)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("quantize", "meshwright_quant.linear:quantize_layers", stage="quantization", section="quant")
    yield Transform("precision", "meshwright_quant.precision:apply_policy", stage="precision", section="precision")
