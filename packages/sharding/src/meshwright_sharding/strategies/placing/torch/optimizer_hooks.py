"""Makes sure that a stock optimizer steps on the right tensors, with gradients that all processes agree on."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from meshwright import UsageError
from meshwright.files.host_arrays import Host
from meshwright.modules.torch import is_sharded
from meshwright_sharding.offload import torch as offload
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE

_log = logging.getLogger("meshwright.sharding")


class OptimizerHooks:
    """Hooks around the step of every optimizer, until `close`.

    Args:
        disk: Where the state of offloaded parameters goes, if they are on a disk.
        splits_tokens: Whether the processes see different tokens, and so find different gradients.
    """

    def __init__(self, disk: Host | None, *, splits_tokens: bool) -> None:
        self._disk = disk
        self.models: WeakSet[nn.Module] = WeakSet()
        self._splits_tokens = splits_tokens
        self._checked: WeakSet[Any] = WeakSet()
        self._during_step = ExitStack()
        self._handles = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def close(self) -> None:
        self._during_step.close()
        for handle in self._handles:
            handle.remove()

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._during_step.close()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        parameter_ids = set(map(id, parameters))
        for model in self.models:
            state = SHARDED_STATE.of(model)
            if parameter_ids & state.gathered_copies:
                raise UsageError(
                    "This optimizer holds gathered copies of the weights, since it was made between a forward pass "
                    "and its backward pass. Make it right after prepare, or run that pass under torch.no_grad()."
                )
            if state.has_unsynced_gradients and parameter_ids.isdisjoint(map(id, model.parameters())):
                continue  # It is another model's optimizer.
            state.before_using_gradients()
        if self._splits_tokens and self.models and optimizer not in self._checked:
            self._check_outside_parameters(optimizer, parameters)
        # An optimizer that works on lists of tensors refuses one that mixes DTensors with replicated ones.
        self._during_step.enter_context(implicit_replication())
        has_closure = args[1:] or kwargs
        if self._disk is None or has_closure or not offload.can_step_in_parts(optimizer):
            return None
        closure = partial(offload.step_in_parts, self._disk, optimizer, parameters, self._during_step.callback)
        return args, {"closure": closure}

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._during_step.close()
        if self._disk is not None:
            offload.store_state(self._disk, optimizer, list(optimizer.state))

    def _check_outside_parameters(self, optimizer: Any, parameters: list[nn.Parameter]) -> None:
        """The gradients of parameters outside the prepared models are the user's to average."""
        in_models = {id(parameter) for model in self.models for parameter in model.parameters()}
        outside = [p for p in parameters if id(p) not in in_models and p.requires_grad and not is_sharded(p)]
        all_processes_step = not in_models.isdisjoint(map(id, parameters))
        if outside and all_processes_step:
            local_norms = [0.0 if p.grad is None else float(p.grad.norm()) for p in outside]
            norms: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(norms, local_norms)
            if not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True):
                raise UsageError(
                    "This optimizer has parameters of no prepared model, whose gradients differ between the "
                    "processes. Put them into the model before prepare, or average their gradients yourself."
                )
            if not any(norms[0]):  # Zeros show nothing yet.
                return
        elif any(p.grad is not None for p in outside):
            _log.warning("An optimizer has no parameter of a prepared model, so its gradients are not averaged.")
        self._checked.add(optimizer)
