"""Compares the states that a proxy model gives some tokens with those that it gave them in a longer sequence.

The logits would not do alone, since a deep random model can forget its input before them. Another one amplifies
rounding, as Gemma 4 does with its sharp attention. So every block is compared, and on equal inputs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.modules import blocks
from meshwright_layers.models.torch.proxy import is_close

_BLOCK_TOLERANCE = 1e-4
# For the model's own outputs. Rounding adds up in those where a block's output has another shape than its tokens.
_OUTPUT_TOLERANCE = 1e-3


class RecordedPass:
    """A forward pass over one sequence.

    Args:
        proxy: A language model's proxy.
        sequence: The tokens, (1, length).
        run: Calls the proxy on them, with `output_hidden_states`.

    Attributes:
        output: What `run` returned.
    """

    def __init__(self, proxy: nn.Module, sequence: Tensor, run: Callable[[], Any]) -> None:
        self._proxy = proxy
        self._shape = sequence.shape
        self._block_states: dict[nn.Module, list[Tensor | None]] = defaultdict(list)
        with _on_each_block(proxy, self._record):
            self.output = run()

    @torch.no_grad()
    def agrees_with(self, run: Callable[[], Any], tokens: slice | Tensor) -> bool:
        """Whether another pass, over only these of the tokens, gives them the same states.

        Each of its blocks goes on from the recorded output of the one before.
        """
        recorded = {block: iter(states) for block, states in self._block_states.items()}
        agreements = []

        def compare_and_replace(block: nn.Module, args: Any, output: Any) -> Any:
            whole = next(recorded.get(block, iter(())), None)
            if whole is None:
                return None
            wanted = whole[:, tokens].clone()
            agreements.append(is_close(_hidden_states(output), wanted, _BLOCK_TOLERANCE))
            if not agreements[-1]:
                return None
            return (wanted, *output[1:]) if isinstance(output, tuple) else wanted

        with _on_each_block(self._proxy, compare_and_replace):
            output = run()
        for whole, part in zip(_returned_states(self.output), _returned_states(output), strict=True):
            if self._is_by_token(whole):
                agreements.append(is_close(part, whole[:, tokens], _OUTPUT_TOLERANCE))
        return all(agreements)

    def _record(self, block: nn.Module, args: Any, output: Any) -> None:
        states = _hidden_states(output)
        self._block_states[block].append(states.detach().clone() if self._is_by_token(states) else None)

    def _is_by_token(self, states: Any) -> bool:
        return isinstance(states, Tensor) and states.shape[:2] == self._shape


@contextmanager
def _on_each_block(proxy: nn.Module, hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for path in blocks(proxy):
            hooks.enter_context(proxy.get_submodule(path).register_forward_hook(hook))
        yield


def _hidden_states(block_output: Any) -> Any:
    return block_output[0] if isinstance(block_output, tuple) else block_output


def _returned_states(output: Any) -> list[Any]:
    hidden_states = getattr(output, "hidden_states", None) or ()
    return [output.logits, *hidden_states]
