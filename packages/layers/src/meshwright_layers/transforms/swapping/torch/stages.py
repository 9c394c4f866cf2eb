"""Probes whether a pipeline can split a transformers model: whether each block needs only its predecessor's output."""

from typing import Any

import torch
from torch import Tensor

from meshwright.errors import summary
from meshwright.modules import main_blocks
from meshwright.modules.torch.stages import Gates, Passage, StageEnd, skip_embeddings
from meshwright_layers.models.torch.proxy import is_close


@torch.no_grad()
def probe(proxy: Any, input_ids: Tensor) -> str | None:
    """Why it cannot be split, or None. Each block runs as a stage of its own, and the proxy is of no use afterwards."""
    expected = proxy(input_ids=input_ids, use_cache=False).logits
    blocks = [proxy.get_submodule(path) for path in main_blocks(proxy)]
    gates = Gates(blocks)
    carried: list[Tensor] = []
    logits = None
    for number in range(len(blocks)):
        if number == 1:
            skip_embeddings(proxy.get_input_embeddings())
        gates.passage = Passage({number}, number + 1, lambda block, like: carried.pop().view(like.shape))
        try:
            logits = proxy(input_ids=input_ids, use_cache=False).logits
        except StageEnd as end:
            carried.append(end.hidden.contiguous())
        except Exception as error:
            return f"a block needs more of the earlier ones than their hidden states ({summary(error)})"
    if not is_close(logits, expected, 1e-5):
        return "a block needs more of the embeddings, or of the earlier blocks, than the hidden states"
    return None
