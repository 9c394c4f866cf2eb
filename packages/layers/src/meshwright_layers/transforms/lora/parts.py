"""The arrays of an adapted linear layer, and the weight that they stand for."""

from collections.abc import Callable
from dataclasses import replace

from meshwright import QuantizedArray, quantize
from meshwright.arrays import Array
from meshwright.linear import LinearLayout, LinearParameter, quantized_parameters
from meshwright.modules import LinearSite, Module, submodule
from meshwright_layers.options import LoraOptions

# The roles of an adapter's arrays in a `LinearLayout`. Those that train have the same names in PEFT's files.
LORA_A = "lora_A.weight"
LORA_B = "lora_B.weight"
MAGNITUDE = "lora_magnitude_vector"
# The A and B that PiSSA took out of the base. They are f32 bits in an int32, so that no precision rounds them.
PISSA_A = "pissa_A"
PISSA_B = "pissa_B"

ADAPTER_PARAMETERS = {
    LORA_A: LinearParameter("lora_A", None, -1),
    LORA_B: LinearParameter("lora_B", -2, None),
    MAGNITUDE: LinearParameter("lora_magnitude", -1, None),
    PISSA_A: LinearParameter("pissa_A", None, -1),
    PISSA_B: LinearParameter("pissa_B", -2, None),
}
TRAINED_ROLES = (LORA_A, LORA_B, MAGNITUDE)

#: Gives one of a layer's arrays, by its role.
Parts = Callable[[str], Array]


def has_adapter(site: LinearSite) -> bool:
    return LORA_A in site.layout.parameters


def is_fused_experts(model: Module, site: LinearSite) -> bool:
    """Whether a layer is a stack of experts that checkpoints store as one tensor."""
    return site.layout.grouped and len(submodule(model, site.path.rpartition(".")[0]).expert_layers()) == 2


def split_name(name: str) -> tuple[str, str]:
    """The module of the base that a tensor belongs to, and the tensor's role there.

    >>> split_name("q_proj.lora_A.weight"), split_name("norm.weight")
    (('q_proj', 'lora_A.weight'), ('norm', 'weight'))
    """
    parts = name.split(".")
    depth = 2 if ".".join(parts[-2:]) in ADAPTER_PARAMETERS else 1
    return ".".join(parts[:-depth]), ".".join(parts[-depth:])


def adapter_shapes(layout: LinearLayout, rank: int, options: LoraOptions) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays that a layer gains, by role."""
    shapes = {LORA_A: (*layout.stack, rank, layout.in_features), LORA_B: (*layout.stack, layout.out_features, rank)}
    if options.dora:
        shapes[MAGNITUDE] = (*layout.stack, layout.out_features)
    if options.is_pissa:
        shapes |= {PISSA_A: shapes[LORA_A], PISSA_B: shapes[LORA_B]}
    return shapes


def adapted_layout(base: LinearLayout, roles: list[str]) -> LinearLayout:
    parameters = {
        role: replace(parameter, path=f"base.{parameter.path}") for role, parameter in base.parameters.items()
    }
    parameters |= {role: ADAPTER_PARAMETERS[role] for role in roles}
    state = tuple((role, f"base.{path}") for role, path in base.state)
    return replace(base, parameters=parameters, state=state)


def base_weight(layout: LinearLayout, parts: Parts, in_features: int | None = None) -> Array:
    """The frozen weight as the layer multiplies with it: dense, (..., out, in), and rounded if it is quantized.

    Args:
        layout: The layer's.
        parts: Its arrays, or one device's shards of them.
        in_features: The width of such a shard.
    """
    quantizer = layout.quantizer
    if "weight" in layout.parameters:
        weight = layout.as_matrix(parts("weight"))
        return weight if quantizer is None else quantize(weight, quantizer).dequantize()
    assert quantizer is not None
    stored = {role: parts(role) for role in quantized_parameters(quantizer)}
    return QuantizedArray.from_parts(stored, in_features or layout.in_features, quantizer).dequantize()
