"""The chunked gated delta rule, whose loops in JAX are scans."""

from meshwright_layers.kernels.delta_rule import gated_delta_rule

__all__ = ["gated_delta_rule"]
