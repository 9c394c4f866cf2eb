"""The precisions that a plan can name."""

from typing import Literal

from meshwright.interfaces import Policy, Precision


class Full32(Precision):
    """f32 weights and full f32 products."""

    name: Literal["32-true"] = "32-true"

    def policy(self, *, has_bf16: bool) -> Policy:
        return Policy()


class MixedBF16(Precision):
    """bf16 products, with f32 master weights for what trains."""

    name: Literal["bf16-mixed"] = "bf16-mixed"

    def policy(self, *, has_bf16: bool) -> Policy:
        return Policy(compute="bfloat16")


class Auto(Precision):
    """bf16-mixed where the hardware has bf16 products, and 32-true elsewhere."""

    name: Literal["auto"] = "auto"

    def policy(self, *, has_bf16: bool) -> Policy:
        return (MixedBF16() if has_bf16 else Full32()).policy(has_bf16=has_bf16)
