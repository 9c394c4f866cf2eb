"""The state that the strategies keep on a sharded torch model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from meshwright import UsageError
from meshwright.modules.keys import Key


@dataclass
class ShardedState:
    """What the strategies have done to a model, and what its training loop still owes them.

    Attributes:
        sync_switches: Each is called with True to defer one strategy's reduction of gradients, and False to end that.
        reshards: Each puts FSDP2's shards back in the place of its gathered copies.
        gathered_copies: The ids of the gathered copies that users could have taken for parameters.
        defers_sync: Whether gradient accumulation is under way.
        has_unsynced_gradients: Whether it was under way in the last forward pass that trained.
    """

    sync_switches: list[Callable[[bool], None]] = field(default_factory=list)
    reshards: list[Callable[[], None]] = field(default_factory=list)
    gathered_copies: set[int] = field(default_factory=set)
    defers_sync: bool = False
    has_unsynced_gradients: bool = False

    def defer_gradient_sync(self, deferred: bool) -> None:
        self.defers_sync = deferred
        for switch in self.sync_switches:
            switch(deferred)

    def before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            self.has_unsynced_gradients = self.defers_sync

    def before_using_gradients(self) -> None:
        """Check that they are reduced, and reshard: a forward pass with no backward pass leaves weights gathered."""
        if self.has_unsynced_gradients:
            raise UsageError(
                "The last micro-batch ran inside run.accumulating, so the processes have not added up their "
                "gradients. Pass more=False for the last one."
            )
        self.reshard()

    def reshard(self) -> None:
        for reshard in self.reshards:
            reshard()


#: On the root of each sharded model.
SHARDED_STATE = Key[ShardedState]("spread")
