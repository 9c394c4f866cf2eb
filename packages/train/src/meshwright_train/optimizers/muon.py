"""Muon (Jordan et al., 2024), at the size of AdamW's steps (Liu et al., 2025, arXiv:2502.16982)."""

import math
from typing import Literal

from pydantic import Field

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.options import Names
from meshwright_train.optimizers.layout import Layout, Tensors
from meshwright_train.optimizers.rule import Arrays, Beta, Rule

_QUINTIC = (3.4445, -4.775, 2.0315)
_LEAST_NORM = 1e-7


class Muon(Rule):
    """A matrix's momentum is made nearly orthogonal by Newton-Schulz, and multiplied by 0.2 sqrt(its longer side).

    That is `torch.optim.Muon` with "match_rms_adamw", whose iteration is in bf16. Embeddings, a language model's head,
    what is no matrix, and what `adam_modules` names take AdamW, with `betas` and `eps`.
    """

    name: Literal["muon"] = "muon"
    """Steps along a matrix's orthogonalised momentum."""
    momentum: Beta = 0.95
    """The decay of the matrices' momentum."""
    nesterov: bool = True
    """Look ahead along that momentum."""
    iterations: int = Field(5, gt=0, lt=100)
    """Newton-Schulz steps."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of those steps."""
    adam_modules: Names = ()
    """Names of further weights, or of what holds them, that take AdamW instead."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decays of the two moments of what takes AdamW."""
    eps: float = Field(1e-8, gt=0)
    """Added to the root of AdamW's second moment."""

    def coupled(self, layout: Layout) -> set[str]:
        matrices = {path for path, own in layout.tensors.items() if len(own[0].shape) == 2} - layout.tables
        return matrices - layout.select("optimizer.adam_modules", self.adam_modules) if self.adam_modules else matrices

    def slots(self, tensors: tuple[Tensors, ...], is_coupled: bool) -> tuple[str, ...]:
        return ("momentum",) if is_coupled else ("first_moment", "second_moment")

    def advance(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        def averaged(former: Array, new: Array, beta: float) -> Array:
            return beta * former + (1 - beta) * new

        xp = namespace(gradient)
        if "momentum" in slots:
            m = averaged(slots["momentum"], gradient, self.momentum)
            return averaged(m, gradient, self.momentum) if self.nesterov else m, {"momentum": m}
        m = averaged(slots["first_moment"], gradient, self.betas[0])
        v = averaged(slots["second_moment"], gradient * gradient, self.betas[1])
        # 1 - β^step. Subtracted in f32, 0.999 would lose three digits.
        first, second = (-xp.expm1(step * math.log(beta)) if beta else 1.0 for beta in self.betas)
        return m / first / (xp.sqrt(v / second) + self.eps), {"first_moment": m, "second_moment": v}

    def couple(self, tensors: Tensors, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        xp = namespace(x)
        wide = x.dtype
        is_tall = tensors.shape[0] > tensors.shape[1]
        x = x.mT if is_tall else x
        x = x / xp.clip(xp.sqrt(xp.sum(x * x, axis=(-2, -1), keepdims=True)), _LEAST_NORM, None)
        x = xp.astype(x, xp.bfloat16) if self.dtype == "bfloat16" else x
        for _ in range(self.iterations):
            gram = x @ x.mT
            x = _QUINTIC[0] * x + (_QUINTIC[1] * gram + _QUINTIC[2] * (gram @ gram)) @ x
        return xp.astype(x.mT if is_tall else x, wide) * (0.2 * math.sqrt(max(tensors.shape))), statistics
