"""The plan sections that this package adds."""

from meshwright_layers.options.generation import CacheOptions, GenerateOptions
from meshwright_layers.options.kernels import AttentionOptions, KernelOptions, PortableOptions
from meshwright_layers.options.lora import LoraOptions
from meshwright_layers.options.model import ModelOptions, RotaryOptions

__all__ = [
    "AttentionOptions",
    "CacheOptions",
    "GenerateOptions",
    "KernelOptions",
    "LoraOptions",
    "ModelOptions",
    "PortableOptions",
    "RotaryOptions",
]
