"""The parts of a decoder's layer. Each is a frozen config, whose `build` makes the module for a stack of layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from jax import Array

from meshwright import UsageError
from meshwright_layers.jax import Stacked
from meshwright_layers.nn.rotary import Rotary

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig

# transformers' name for each activation, and ours.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class PartConfig:
    """The base of the configs of a decoder's parts.

    Attributes:
        names: For a module or parameter, by its path in the part, its name in a checkpoint's layer. These replace
            those in the class's `NAMES`.
    """

    NAMES: ClassVar[Mapping[str, str]] = {}
    names: Mapping[str, str] = field(default_factory=dict, hash=False)

    def all_names(self) -> dict[str, str]:
        """The checkpoint's names of the part's modules, by their paths."""
        return {**self.NAMES, **self.names}

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        """Make the module, without weights.

        Args:
            model: The whole model's config.
            layers: What its layers take as `rngs`, so that each parameter has a leading axis of layers.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Tokens:
    """What a pass knows of its tokens, which is computed once for all layers.

    Attributes:
        positions: Each token's position in its document, (batch or 1, length).
        rotations: The `cos` and `sin` tables, by a rotary embedding and the features of a head.
        segment_ids: Marks packed documents.
        branch_ids: With shared prefixes, 0 in a prefix and 1, 2 and so on in its answers.
        forget_seed: The seed of forgetful causal masking.
        counts: In decoding, how many of each sequence's new tokens are real.
        counted: The tokens that count in the experts' balance loss. None if there is no such loss.
        shared: What earlier layers have left for later ones, by name.
    """

    positions: Array
    rotations: Mapping[tuple[Rotary, int], tuple[Array, Array]]
    segment_ids: Array | None = None
    branch_ids: Array | None = None
    forget_seed: Array | None = None
    counts: Array | None = None
    counted: Array | None = None
    shared: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class LayerState:
    """What a layer's parts hand back beside their outputs. They change it in place.

    Attributes:
        cache: In decoding, the cache of the layer's whole stack. Otherwise None.
        index: The layer's place in that stack.
        shared: What it leaves for later layers, by name.
        routing_totals: Its router's totals, for the balance loss.
    """

    cache: Any = None
    index: Any = None
    shared: dict[str, Any] = field(default_factory=dict)
    routing_totals: Array | None = None


def prefixed(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    """The names of a part's modules, by their paths in its parent, which has it under `prefix`."""
    return {f"{prefix}.{path}": name for path, name in names.items()}


def unsupported(key: str, value: Any) -> UsageError:
    """The error for a value in a transformers config that the decoder does not have.

    Args:
        key: The config's key.
        value: Its value.
    """
    return UsageError(f"The JAX decoder does not have this model's {key} = {value!r}. Use --framework torch.")


def activation_of(name: str) -> str:
    """Our name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise unsupported("activation", name)
    return _ACTIVATIONS[name]
