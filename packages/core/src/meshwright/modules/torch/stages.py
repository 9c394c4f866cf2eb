"""Runs only some of a model's blocks, with no change to its code, and reads weights that another stage has.

A stage calls the whole model. A block that it skips gives NaN, so a model that reads more of that block than the next
one's input cannot give a wrong result in silence.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshwright.errors import UsageError
from meshwright.modules import join
from meshwright.modules.holders import HOLDERS, Holders
from meshwright.modules.keys import Key
from meshwright.modules.torch.dtensors import gathered

__all__ = ["Gates", "Passage", "StageEnd", "from_any_stage", "held_by", "holders_by_path", "skip_embeddings"]

_INTERCEPTOR = Key[Callable[..., Any]]("interceptor")


class StageEnd(BaseException):
    """Leaves a model's forward pass at the first block after a stage. It is no `Exception`, which a model may catch.

    Args:
        hidden: That block's input.
    """

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


@dataclass
class Passage:
    """What one call of a model does at its blocks.

    Attributes:
        runs: The numbers of the blocks that are computed.
        stop: The number of the block at which `StageEnd` is raised, if there is one.
        receive: Gives the input of a computed block after a skipped one, from its number and a tensor of that shape.
        send: Takes the number and the input of a skipped block after a computed one.
    """

    runs: Container[int]
    stop: int | None
    receive: Callable[[int, Tensor], Tensor]
    send: Callable[[int, Tensor], None] = lambda number, hidden: None
    _blank: Tensor = field(init=False, repr=False)

    def as_carried(self, hidden: Tensor) -> Tensor:
        """Hidden states in the dtype that the next stage expects, which is that of the first block's input.

        Args:
            hidden: A block's input. It must have the shape of the first block's.
        """
        if hidden.shape != self._blank.shape:
            raise UsageError(
                f"Under mesh.pp, all blocks must take one shape, and not {tuple(self._blank.shape)} and "
                f"{tuple(hidden.shape)}. Use mesh.fsdp."
            )
        return hidden.to(self._blank.dtype)

    def _call_block(self, number: int, call: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        if number == self.stop:
            raise StageEnd(hidden)
        if number == 0:
            self._blank = torch.full_like(hidden, torch.nan)
        follows_computed = number - 1 in self.runs
        if number not in self.runs:
            if follows_computed:
                self.send(number, hidden)
            return self._blank
        if number and not follows_computed:
            hidden = self.receive(number, self._blank)
        return call(hidden)


class Gates:
    """Puts a gate before each block, outside its hooks and its gradient checkpointing.

    Args:
        blocks: A model's blocks, in the order in which it calls them. Each takes the hidden states first.

    Attributes:
        passage: What the gates do. With None, every block is computed.
    """

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.passage: Passage | None = None
        for number, block in enumerate(blocks):
            _intercept(block, partial(self._gate, number))

    def _gate(self, number: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.passage is None:
            return call(*args, **kwargs)
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not (isinstance(hidden, Tensor) and hidden.is_floating_point()):
            raise UsageError("Under mesh.pp, a block must take a tensor of floats first. Pass that, or use mesh.fsdp.")

        def call_on(hidden: Tensor) -> Any:
            return call(hidden, *args[1:], **kwargs) if args else call(**kwargs | {"hidden_states": hidden})

        return self.passage._call_block(number, call_on, hidden)


def skip_embeddings(table: nn.Module) -> None:
    """Make a table of embeddings give NaN, in the shape of its result, and read no weight.

    Args:
        table: A module whose `weight` has a row for each token.
    """
    weight: Any = table.weight
    _intercept(table, partial(_blank_embeddings, weight.shape[-1], weight.dtype))


def _blank_embeddings(width: int, dtype: torch.dtype, call: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    ids, *_ = *args, *kwargs.values()
    return torch.full((*ids.shape, width), torch.nan, dtype=dtype, device=ids.device)


def _intercept(module: nn.Module, interceptor: Callable[..., Any]) -> None:
    _INTERCEPTOR.set(module, interceptor)
    base: Any = type(module)
    module.__class__ = _intercepted_class(base)


@cache
def _intercepted_class(base: Any) -> Any:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _INTERCEPTOR.of(self)(partial(base.__call__, self), *args, **kwargs)

    return type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def holders_by_path(model: nn.Module) -> dict[str, Holders]:
    """The holders of each parameter and buffer that only some stages have.

    Args:
        model: A torch module.
    """
    by_path = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if (holders := HOLDERS.own(module)) is not None:
            for name in (*vars(module)["_parameters"], *vars(module)["_buffers"]):
                by_path[join(prefix, name)] = holders
    return by_path


def held_by(value: Tensor, holders: Holders | None) -> Tensor:
    """A tensor, detached, by which `from_any_stage` can find its values.

    Args:
        value: A parameter or buffer.
        holders: The processes that have it. None if all do.
    """
    view = value.detach()
    if holders is not None:
        HOLDERS.set(view, holders)
    return view


def from_any_stage(value: Tensor) -> Tensor:
    """The full, plain tensor, detached. If it is sharded, or only some stages have it, every rank must call this.

    Args:
        value: A tensor, or what `held_by` has returned.
    """
    holders = HOLDERS.get(value)
    if holders is None:
        return gathered(value.detach())
    device = torch.accelerator.current_accelerator() if dist.get_backend() != "gloo" else None
    if holders.is_here:
        whole = gathered(value.detach()).to(device, memory_format=torch.contiguous_format, copy=True)
    else:
        whole = torch.empty(value.shape, dtype=value.dtype, device=device)
    dist.broadcast(whole.view(-1).view(torch.uint8), holders.ranks[0])
    return whole
