"""The plan's [lora]."""

import math

from pydantic import Field

from meshwright.options import Names, Options
from meshwright_layers.options.values import TokenIds


class LoraOptions(Options):
    """LoRA: low-rank adapters that train beside frozen weights. Without this section, it is full fine-tuning."""

    rank: int = Field(16, gt=0)
    """The LoRA rank of each adapter (PEFT's `r`)."""
    alpha: float | None = Field(None, gt=0)
    """LoRA's alpha: the update is scaled by alpha / rank. Left out, it is twice the rank."""
    targets: Names | None = Field(None, min_length=1)
    """The linear layers to adapt (PEFT's `target_modules`), by their names or the last parts of those: `q_proj`,
    `attn.c_proj`, `*_proj`. Left out, it is every linear layer but the head. A head that is tied to the embeddings
    cannot be a target.
    """
    dropout: float = Field(0.0, ge=0, lt=1)
    """LoRA dropout: the dropout rate on the adapter's input."""
    rank_stabilized: bool = False
    """Rank-stabilized LoRA (rsLoRA): scale by alpha / sqrt(rank) instead."""
    train_modules: Names = ()
    """Modules to train in full (PEFT's `modules_to_save`), with the weights that are tied to them. They are not
    quantized or adapted.
    """
    train_tokens: TokenIds = ()
    """The ids of tokens whose rows of the embeddings and of the head train (PEFT's `trainable_token_indices`). The
    other rows stay frozen.
    """

    @property
    def effective_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        """alpha / rank, or alpha / sqrt(rank) (Kalajdzievski, 2023, arXiv:2312.03732)."""
        divisor = math.sqrt(self.rank) if self.rank_stabilized else self.rank
        return self.effective_alpha / divisor
