"""What the probes of a transformers language model showed."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.modules import output_head
from meshwright_layers.models.calls import REPLACED_HEAD
from meshwright_layers.models.torch.head_inputs import IS_SKIPPABLE
from meshwright_layers.transforms.lora.torch import LoraLinear
from meshwright_layers.transforms.swapping.torch.head import FusedHead


@dataclass(frozen=True)
class Findings:
    """What the probes showed. The prepared model keeps it under the key `FINDINGS`.

    Attributes:
        cannot_pack: Why documents cannot share a sequence. None if they can.
        cannot_share_prefix: Why answers cannot share a prompt. None if they can.
        plain_head: The head as a readout takes it, or why it is not that plain.
        sees_future: Whether a token's logits depend on later tokens.
        cannot_cache: Why our KV caches cannot serve. None if they can.
        has_window: Whether a layer has a sliding window.
        fused_head: How to fuse the head and the loss. None if they cannot be.
        head_module: The head that was probed.
        loss_kernel: The plan's `kernels.linear_cross_entropy`.
        loss_function: The model's loss function that was probed.
    """

    cannot_pack: str | None
    cannot_share_prefix: str | None
    plain_head: FusedHead | str
    sees_future: bool = False
    cannot_cache: str | None = None
    has_window: bool = False
    fused_head: FusedHead | None = None
    head_module: nn.Module | None = None
    loss_kernel: str | None = None
    loss_function: Any = None

    def cannot_read_out(self, model: Any) -> str | None:
        """Why the model, as it is now, has no plain head. None if it has."""
        if isinstance(self.plain_head, str):
            return self.plain_head
        head: Any = output_head(model)
        has_our_adapter = isinstance(head, LoraLinear) and IS_SKIPPABLE.own(head)
        if head is not self.head_module and not has_our_adapter:
            return REPLACED_HEAD
        return "a hook reads its head's output" if head._forward_hooks else None
