"""The chunked gated delta rule, with its custom ops defined, so that a compiled graph does not unroll its loop."""

from contextlib import nullcontext

from meshwright.kernels.custom_vjp.torch import define_ops
from meshwright_layers.kernels.delta_rule import gated_delta_rule

__all__ = ["gated_delta_rule"]

define_ops("meshwright_layers.kernels.delta_rule", nullcontext)
