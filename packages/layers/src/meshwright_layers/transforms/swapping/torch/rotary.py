"""The rotary op (RoPE) in each of the forms that transformers' `apply_rotary_pos_emb` takes."""

from typing import Any

from torch import Tensor

from meshwright import ops
from meshwright_layers.transforms.swapping.torch.stand_ins import StandIn


def reset_dynamic_frequencies(rotary: Any, args: Any) -> None:
    """transformers' dynamic rotary embedding would keep the frequencies of the longest sequence that it has seen."""
    rotary.max_seq_len_cached = rotary.original_max_seq_len
    rotary.inv_freq = rotary.original_inv_freq


def _rotate_both(kernel: str | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Llama's form: heads come before tokens, and the tables hold each angle twice."""
    return _rotate(kernel, q, cos, sin), _rotate(kernel, k, cos, sin)


def _rotate_both_by_halves(kernel: str | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """gpt-oss's form: the tables hold each angle once."""
    return _rotate_heads_first(kernel, q, cos, sin), _rotate_heads_first(kernel, k, cos, sin)


def _rotate(kernel: str | None, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Gemma 4's form: one array at a time, whose heads are on the axis `unsqueeze_dim`."""
    cos = cos[..., : cos.shape[-1] // 2]
    sin = sin[..., : sin.shape[-1] // 2]
    if unsqueeze_dim == 1:
        return _rotate_heads_first(kernel, x, cos, sin)
    rotated: Tensor = ops.rotary(x, cos, sin, implementation=kernel)
    return rotated


def _rotate_heads_first(kernel: str | None, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated: Tensor = ops.rotary(x.transpose(1, 2), cos, sin, implementation=kernel)
    return rotated.transpose(1, 2)


STAND_INS = [
    StandIn("apply_rotary_pos_emb", "rotary", form) for form in (_rotate_both, _rotate_both_by_halves, _rotate)
]
