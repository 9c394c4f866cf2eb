"""The arithmetic of `meshwright.quantize`. A kernel must give the quantizer's own bytes."""

from meshwright.arrays import Array, namespace
from meshwright.interfaces import Quantizer
from meshwright.kernels.dispatch import Op

OP = Op("quantize", {"weight": ("...", "out", "in")}, crosses_shards=True)


def quantize(weight: Array, quantizer: Quantizer, *, implementation: str | None = None) -> tuple[Array, ...]:
    """What `Quantizer.quantize` returns. A weight that is traced or sharded is left to the framework's compiler."""
    xp = namespace(weight)
    weight = xp.stop_gradient(weight)
    if not xp.is_local(weight):
        with xp.exact(weight):
            return reference(weight, quantizer)
    features = {quantizer.name: True, "fit": bool(getattr(quantizer, "fit", False))}
    arrays: tuple[Array, ...] = OP.run(implementation, features, weight, quantizer)
    return arrays


def reference(weight: Array, quantizer: Quantizer) -> tuple[Array, ...]:
    return quantizer.quantize(weight)
