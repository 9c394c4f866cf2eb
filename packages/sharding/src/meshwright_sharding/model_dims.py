"""A language model's dimensions, from a transformers config or the JAX decoder's."""

from dataclasses import dataclass
from typing import Any

from meshwright.modules import Module, declared_axes

# For each dimension, the config's keys that may hold it, best first.
_CONFIG_KEYS = {
    "heads": ("num_attention_heads", "heads"),
    "kv_heads": ("num_key_value_heads", "kv_heads", "num_attention_heads"),
    "head_dim": ("head_dim",),
    "width": ("hidden_size", "width"),
    "depth": ("num_hidden_layers", "depth"),
    "vocab": ("vocab_size", "vocab"),
    "experts_per_token": ("num_experts_per_tok", "top_k_experts", "experts_per_token"),
}


@dataclass(frozen=True)
class ModelDims:
    """The dimensions that the strategies check and the planner counts with.

    Each is 0 where the model does not say, and the largest where its layers differ, as Gemma 4's heads do.
    """

    heads: int
    kv_heads: int
    head_dim: int
    width: int
    depth: int
    vocab: int
    experts_per_token: int
    #: The numbers of query heads and of key heads, for each kind of attention in the model.
    head_counts: frozenset[tuple[int, int]]

    @classmethod
    def of(cls, model: Module) -> "ModelDims":
        config: Any = getattr(model, "config", None)
        if hasattr(config, "get_text_config"):
            config = config.get_text_config()
        # transformers raises if a key that differs by layer is read from the whole model's config.
        configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        by_layer = list(map(_read_dims, configs))
        dims = {name: max(layer[name] for layer in by_layer) for name in _CONFIG_KEYS}
        declared = {axes.heads for axes in declared_axes(model).values() if axes.heads}
        head_counts = declared or {(layer["heads"], layer["kv_heads"]) for layer in by_layer}
        return cls(**dims, head_counts=frozenset(head_counts))


def _read_dims(config: Any) -> dict[str, int]:
    dims = {name: _first_integer(config, keys) for name, keys in _CONFIG_KEYS.items()}
    if not dims["head_dim"]:
        dims["head_dim"] = dims["width"] // (dims["heads"] or 1)
    return dims


def _first_integer(config: Any, keys: tuple[str, ...]) -> int:
    for key in keys:
        value = getattr(config, key, None)
        if isinstance(value, int):
            return value
    return 0
