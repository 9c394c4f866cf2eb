"""Muon (Jordan et al., 2024), at the size of AdamW's steps (Liu et al., 2025, arXiv:2502.16982)."""

import math
from typing import Literal

from pydantic import Field

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.options import Names
from meshwright_train.optimizers.layout import Layout, TensorGroup
from meshwright_train.optimizers.rule import Arrays, Beta, Rule, moving_average

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_MIN_NORM = 1e-7


class Muon(Rule):
    """Muon: a matrix's momentum is made nearly orthogonal by Newton-Schulz, and scaled by 0.2 sqrt(its longer side).

    That is `torch.optim.Muon` with "match_rms_adamw", whose iteration is in bf16. Embeddings, a language model's head,
    what is no matrix, and what `adam_modules` names take AdamW, with `betas` and `eps`.
    """

    name: Literal["muon"] = "muon"
    """Steps along a matrix's orthogonalised momentum."""
    momentum: Beta = 0.95
    """The decay of the matrices' momentum."""
    nesterov: bool = True
    """Use Nesterov momentum for the matrices."""
    iterations: int = Field(5, gt=0, lt=100)
    """The number of Newton-Schulz iterations."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the Newton-Schulz iterations."""
    adam_modules: Names = ()
    """Names of further weights, or of modules that hold them, that take AdamW instead."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decays of the two moments, for the weights that take AdamW."""
    eps: float = Field(1e-8, gt=0)
    """Added to the root of AdamW's second moment."""

    def tensorwise_paths(self, layout: Layout) -> set[str]:
        paths = {path for path, groups in layout.tensors.items() if len(groups[0].shape) == 2}
        paths -= layout.embeddings
        if self.adam_modules:
            paths -= layout.select("optimizer.adam_modules", self.adam_modules)
        return paths

    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        return ("momentum",) if is_tensorwise else ("first_moment", "second_moment")

    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        if "momentum" not in slots:
            return self._adam_step(slots, gradient, step)
        m = moving_average(slots["momentum"], gradient, self.momentum)
        direction = moving_average(m, gradient, self.momentum) if self.nesterov else m
        return direction, {"momentum": m}

    def tensorwise_step(self, group: TensorGroup, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        xp = namespace(x)
        input_dtype = x.dtype
        is_tall = group.shape[0] > group.shape[1]
        if is_tall:  # The Gram matrix is then the smaller one.
            x = x.mT
        norm = xp.sqrt(xp.sum(x * x, axis=(-2, -1), keepdims=True))
        x = x / xp.clip(norm, _MIN_NORM, None)
        if self.dtype == "bfloat16":
            x = xp.astype(x, xp.bfloat16)
        a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
        for _ in range(self.iterations):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        if is_tall:
            x = x.mT
        scale = 0.2 * math.sqrt(max(group.shape))
        return xp.astype(x, input_dtype) * scale, statistics

    def _adam_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        xp = namespace(gradient)
        m = moving_average(slots["first_moment"], gradient, self.betas[0])
        v = moving_average(slots["second_moment"], gradient * gradient, self.betas[1])
        # 1 - β^step. Subtracted in f32, 0.999 would lose three digits.
        m_correction, v_correction = (-xp.expm1(step * math.log(beta)) if beta else 1.0 for beta in self.betas)
        direction = m / m_correction / (xp.sqrt(v / v_correction) + self.eps)
        return direction, {"first_moment": m, "second_moment": v}
