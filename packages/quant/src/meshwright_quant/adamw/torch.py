"""8-bit AdamW in PyTorch."""

import torch
from torch import Tensor

from meshwright.adam.torch import ElementwiseAdamW
from meshwright.arrays import Array
from meshwright_quant.adamw import advance


class AdamW8bit(ElementwiseAdamW):
    moments = (("first_codes", torch.int8), ("second_codes", torch.uint8))

    def direction(
        self, state: list[Tensor], gradient: Tensor, step: Array, betas: tuple[float, float], eps: float
    ) -> Array:
        first, second = state
        m_rate, v_rate = [(1 - beta) / (1 - beta**step) for beta in betas]
        step = step if isinstance(step, int) else step.int()
        direction, (next_first, next_second) = advance((first, second), gradient.float(), step, (m_rate, v_rate), eps)
        first.copy_(next_first)
        second.copy_(next_second)
        return direction
