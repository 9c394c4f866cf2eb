"""Transformer layers and models for Meshwright: loading, adapters, generation, export, and the portable kernels.

The layers are in `meshwright_layers.torch` and `meshwright_layers.jax`.
"""

from typing import TYPE_CHECKING

from meshwright.lazy import exports

if TYPE_CHECKING:
    from meshwright_layers.adapters import load_adapter as load_adapter
    from meshwright_layers.adapters import merge_adapter as merge_adapter
    from meshwright_layers.adapters import save_adapter as save_adapter
    from meshwright_layers.caches import KVCache as KVCache
    from meshwright_layers.generation import Answer as Answer
    from meshwright_layers.generation import Delta as Delta
    from meshwright_layers.generation import generate as generate
    from meshwright_layers.generation import stream as stream
    from meshwright_layers.pretrained import Pretrained as Pretrained
    from meshwright_layers.rotary import Rotary as Rotary
    from meshwright_layers.transformer import Streams as Streams

__version__ = "0.1.0"

_HOMES = {
    "Answer": "generation",
    "Delta": "generation",
    "KVCache": "caches",
    "Pretrained": "pretrained",
    "Rotary": "rotary",
    "Streams": "transformer",
    "generate": "generation",
    "load_adapter": "adapters",
    "merge_adapter": "adapters",
    "save_adapter": "adapters",
    "stream": "generation",
}

if not TYPE_CHECKING:
    __all__, __getattr__ = exports(__name__, _HOMES)
