"""One process's part of a pipelined model: how a call of the model runs only its blocks."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshwright import UsageError
from meshwright.modules.keys import Key
from meshwright.modules.torch import local, wrap_forward
from meshwright.modules.torch.stages import Gates, Passage, StageEnd
from meshwright_sharding.stages import Stages

if TYPE_CHECKING:
    from meshwright_sharding.runtime.torch import TorchMeshRun

# With these, a transformers model returns something of every layer.
_OF_EVERY_LAYER = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")


class Pipeline:
    """A schedule calls the model through `run_until`. Any other call is *relayed*: the stages take their turns without
    a gradient, and all return the last one's result.

    Attributes:
        group: The processes that have the other stages, and the same tokens.
        has_trained: Whether a schedule has run to its end.
    """

    def __init__(self, model: nn.Module, run: "TorchMeshRun", stages: Stages) -> None:
        self.run = run
        self.stages = stages
        self.group = run.group(("pp",))
        self.has_trained = False
        self._gates = Gates([model.get_submodule(path) for path in stages.block_paths])
        self._positions = {block: position for position in range(run.stages) for block in stages.blocks_at(position)}
        self._takes_use_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._calls = 0
        self._has_stopped = False
        holding = {path: stages.positions_of(path) for path, _ in model.named_parameters()}
        #: By path, the processes of this pipeline that have a parameter, if they are several and this is one.
        self._sharing = {
            path: group
            for path, positions in holding.items()
            if len(positions) > 1 and (group := run.grid.process_group(("pp",), "shared", positions)) is not None
        }
        wrap_forward(model, self._forward)

    def __deepcopy__(self, memo: Any) -> "Pipeline":
        raise UsageError("A model under mesh.pp cannot be copied. Prepare another one.")

    def run_until(self, model: nn.Module, passage: Passage, call: Callable[[], Any]) -> Any:
        """The input of the block at which the passage stops, or if it has none the result of `call`."""
        self._gates.passage = passage
        self._calls = 0
        self.run.is_in_stage = True
        self._has_stopped = False
        try:
            # FSDP and DP must first see the hidden states as the model's output, to hook the backward pass there.
            with model.register_forward_hook(self._leave_if_stopped):
                result = call()
        except StageEnd as end:
            return end.hidden
        finally:
            self._gates.passage = None
            self.run.is_in_stage = False
        if self._calls != 1 or passage.stop is not None:
            raise UsageError("Under mesh.pp, the loss must call the model once, and that all of its blocks in order.")
        return result

    def from_last_stage(self, tree: Any) -> Any:
        return self.group.broadcast(tree, self.group.size - 1, self.run.device)

    def copies_by_gradient(self, model: nn.Module) -> dict[int, int]:
        """By the `id` of each of the model's gradients, how many stages have it."""
        return {
            id(parameter.grad): dist.get_world_size(self._sharing[path]) if path in self._sharing else 1
            for path, parameter in model.named_parameters()
            if parameter.grad is not None
        }

    def forget_copied_gradients(self, model: nn.Module) -> None:
        """Of an earlier sum over the stages, only one copy may enter the next."""
        for path, group in self._sharing.items():
            if dist.get_rank(group):
                model.get_parameter(path).grad = None

    @torch.no_grad()
    def add_shared_gradients(self, model: nn.Module) -> None:
        """Sum the gradient of each parameter that several stages have, such as tied embeddings."""
        for path, group in self._sharing.items():
            parameter = model.get_parameter(path)
            if not parameter.requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            total = local(parameter.grad).to(self.run.device).contiguous()
            dist.all_reduce(total, group=group)
            local(parameter.grad).copy_(total)

    def _forward(self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if asked := [name for name in _OF_EVERY_LAYER if kwargs.get(name)]:
            raise UsageError(f"Under mesh.pp a process has only some layers, so {asked[0]} must be False.")
        if self._takes_use_cache:
            kwargs["use_cache"] = False
        if self._gates.passage is None:
            return self._relay(model, lambda: forward(*args, **kwargs))
        self._calls += 1
        try:
            return forward(*args, **kwargs)
        except StageEnd as end:
            self._has_stopped = True
            return end.hidden

    def _leave_if_stopped(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._has_stopped:
            raise StageEnd(output)

    def _relay(self, model: nn.Module, call: Callable[[], Any]) -> Any:
        if self.run.is_in_stage:
            raise UsageError("Under mesh.pp, the loss can call only the model that trains. Call the others beforehand.")
        if torch.is_grad_enabled() and model.training:
            raise UsageError(
                "Under mesh.pp, a schedule decides when each pass runs. Train with run.forward_backward or a Step, "
                "and call the model otherwise under torch.no_grad()."
            )
        own = self.stages.blocks_at(self.run.stage)
        is_last = self.run.stage == self.run.stages - 1
        self._gates.passage = Passage(set(own), None if is_last else own[-1] + 1, self._receive, self._send)
        result = None
        try:
            with torch.no_grad():
                result = call()
        except StageEnd as end:
            self._send(own[-1] + 1, end.hidden)
        finally:
            self._gates.passage = None
        return self.from_last_stage(result)

    def _receive(self, block: int, like: Tensor) -> Tensor:
        hidden = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(hidden, group=self.group.process_group, group_src=self._positions[block - 1])
        return hidden

    def _send(self, block: int, hidden: Tensor) -> None:
        assert self._gates.passage is not None
        sent = self._gates.passage.as_carried(hidden).contiguous()
        dist.send(sent, group=self.group.process_group, group_dst=self._positions[block])


#: On the root of a model under pp.
PIPELINE = Key[Pipeline]("pipeline")
