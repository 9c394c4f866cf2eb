"""Makes sure that a stock optimizer steps on the right tensors, with gradients that all processes agree on."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from meshwright import UsageError
from meshwright.modules.torch import is_sharded

_log = logging.getLogger("meshwright.sharding")


@dataclass
class Spread:
    """What the strategies have done to a model. Each of `deferrals` switches a reduction off and on."""

    deferrals: list[Callable[[bool], None]] = field(default_factory=list)
    #: Put FSDP2's shares back in the place of its gathered copies.
    reshards: list[Callable[[], None]] = field(default_factory=list)
    #: The ids of the gathered copies that users could have taken for parameters.
    copies: set[int] = field(default_factory=set)
    deferring: bool = False
    is_unsummed: bool = False

    def defer(self, deferring: bool) -> None:
        self.deferring = deferring
        for switch in self.deferrals:
            switch(deferring)

    def before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            self.is_unsummed = self.deferring

    def settle(self) -> None:
        """Before the gradients are used. A forward pass with no backward pass leaves the weights gathered."""
        if self.is_unsummed:
            raise UsageError(
                "The last micro-batch ran inside run.accumulating, so the processes have not added up their "
                "gradients. Pass more=False for the last one."
            )
        for reshard in self.reshards:
            reshard()


class Stepping:
    """Hooks on every optimizer, until `close`."""

    def __init__(self, *, splits_tokens: bool) -> None:
        self.models: WeakSet[nn.Module] = WeakSet()
        self._splits_tokens, self._checked, self._mixing = splits_tokens, WeakSet[Any](), ExitStack()
        self._hooks = [
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(lambda *_: self._mixing.close()),
        ]

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._mixing.close()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        held = set(map(id, parameters))
        for model in self.models:
            spread: Any = model.meshwright_spread
            if held & spread.copies:
                raise UsageError(
                    "This optimizer holds gathered copies of the weights, since it was made between a forward pass "
                    "and its backward pass. Make it right after prepare, or run that pass under torch.no_grad()."
                )
            if spread.is_unsummed and held.isdisjoint(map(id, model.parameters())):
                continue  # It is another model's optimizer.
            spread.settle()
        if self._splits_tokens and self.models and optimizer not in self._checked:
            self._checked.add(optimizer)
            known = {id(parameter) for model in self.models for parameter in model.parameters()}
            if any(id(p) not in known and p.grad is not None and not is_sharded(p) for p in parameters):
                _log.warning(
                    "An optimizer has parameters of no prepared model. Their gradients are not averaged, so they "
                    "will differ between the processes. Put them into the model before prepare."
                )
        # An optimizer that works on lists of tensors refuses one that mixes DTensors with replicated ones.
        self._mixing.enter_context(implicit_replication())

    def close(self) -> None:
        self._mixing.close()
        for hook in self._hooks:
            hook.remove()
