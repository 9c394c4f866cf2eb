"""Makes sure that a stock optimizer steps on the right tensors, with gradients that all processes agree on."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist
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
        self._splits_tokens = splits_tokens
        self._checked = WeakSet[Any]()
        self._mixing = ExitStack()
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
            self._check_strays(optimizer, parameters)
        # An optimizer that works on lists of tensors refuses one that mixes DTensors with replicated ones.
        self._mixing.enter_context(implicit_replication())

    def _check_strays(self, optimizer: Any, parameters: list[nn.Parameter]) -> None:
        """The gradients of parameters outside the prepared models are the user's to average."""
        known = {id(parameter) for model in self.models for parameter in model.parameters()}
        strays = [p for p in parameters if id(p) not in known and p.requires_grad and not is_sharded(p)]
        if strays and not known.isdisjoint(map(id, parameters)):  # Then every process takes this step.
            norms: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(norms, [0.0 if p.grad is None else float(p.grad.norm()) for p in strays])
            if not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True):
                raise UsageError(
                    "This optimizer has parameters of no prepared model, whose gradients differ between the "
                    "processes. Put them into the model before prepare, or average their gradients yourself."
                )
            if not any(norms[0]):  # Zeros show nothing yet.
                return
        elif any(p.grad is not None for p in strays):
            _log.warning("An optimizer has no parameter of a prepared model, so its gradients are not averaged.")
        self._checked.add(optimizer)

    def close(self) -> None:
        self._mixing.close()
        for hook in self._hooks:
            hook.remove()
