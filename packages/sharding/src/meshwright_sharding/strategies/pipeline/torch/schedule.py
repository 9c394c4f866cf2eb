"""A step's forward and backward passes, by the schedules of `torch.distributed.pipelining`.

Those take micro-batches of one shape, and ours differ in length. So they are given only each micro-batch's number, and
the hidden states travel flat, in a buffer for the largest.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from meshwright import UsageError
from meshwright.modules.torch.stages import Passage
from meshwright.runtime.run import loss_in
from meshwright.runtime.torch import detached, tensors_in
from meshwright_sharding.stages import padded_micro_batches
from meshwright_sharding.strategies.pipeline.torch.pipeline import PIPELINE
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE


class ScheduledPasses:
    """The passes of some micro-batches through this process's stages. The arguments are `Run.forward_backward`'s."""

    def __init__(self, model: nn.Module, micro_batches: Sequence[Any], loss: Callable[[Any, Any], Any]) -> None:
        self._model = model
        self._pipeline = PIPELINE.of(model)
        self._state = SHARDED_STATE.of(model)
        self._run = self._pipeline.run
        self._stages = self._pipeline.stages
        self._calls = [partial(loss, model, micro_batch) for micro_batch in micro_batches]
        self._results: list[Any] = []
        self._buffer = self._largest_hidden_states(micro_batches)

    def run(self) -> list[Any]:
        stages = [self._new_stage(number) for number in self._stages.stages_at(self._run.stage)]
        count = padded_micro_batches(len(self._calls), self._run.stages, len(stages))
        options: Any = {"n_microbatches": count, "loss_fn": lambda loss, target: loss, "scale_grads": False}
        schedule: Any
        if len(stages) > 1:
            schedule = ScheduleInterleaved1F1B(list(stages), **options)
        elif count >= self._run.stages:
            schedule = Schedule1F1B(stages[0], **options)
        else:  # 1F1B refuses so few, and would have the same idle share.
            schedule = ScheduleGPipe(stages[0], **options)
        numbers = torch.arange(count)
        first_inputs = [] if self._run.stage else [numbers]
        self._pipeline.forget_copied_gradients(self._model)
        try:
            schedule.step(*first_inputs, number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:  # torch wraps what a stage raises.
            raise error.__cause__ or error from None
        finally:
            self._state.defer_gradient_sync(False)
        self._state.has_unsynced_gradients = False
        self._pipeline.has_trained = True
        self._state.reshard()
        self._pipeline.add_shared_gradients(self._model)
        results: list[Any] = self._pipeline.from_last_stage(self._results)
        return results

    def forward(self, stage: int, received: Tensor, number: int) -> Tensor:
        """A stage's flat hidden states, or the last stage's loss."""
        is_last = stage == len(self._stages.blocks_by_stage) - 1
        if number >= len(self._calls):  # It only fills the schedule up.
            idle = received * 0 if stage else torch.zeros_like(self._buffer, requires_grad=True)
            return idle.sum().float() if is_last else idle

        def receive(block: int, like: Tensor) -> Tensor:
            return received[: like.numel()].view(like.shape).to(like.dtype, copy=True)

        blocks = self._stages.blocks_by_stage[stage]
        passage = Passage(blocks, None if is_last else blocks.stop, receive)
        result = self._pipeline.run_until(self._model, passage, self._calls[number])
        if stage and not self._pipeline.has_trained and number == 0:
            _check_not_blank(received, loss_in(result) if is_last else result)
        if is_last:
            self._results.append(detached(result))
            loss: Tensor = loss_in(result)
            return loss
        flat = passage.as_carried(result).flatten()
        if len(flat) > len(self._buffer):
            raise UsageError("Under mesh.pp, the shapes of a micro-batch must decide that of its hidden states.")
        return nn.functional.pad(flat, (0, len(self._buffer) - len(flat)))

    def before_backward(self, stage: int, number: int, until: ExitStack) -> None:
        """Gradients are reduced over the replicas in this process's last pass."""
        is_final = stage == self._run.stage and number == len(self._calls) - 1
        self._state.defer_gradient_sync(not is_final)
        if is_final:
            return
        for block in set(self._stages.blocks_at(self._run.stage)).difference(self._stages.blocks_by_stage[stage]):
            unit = self._model.get_submodule(self._stages.block_paths[block])
            if isinstance(unit, FSDPModule):  # It takes no part in this pass, and would reduce zeros.
                unit.set_requires_gradient_sync(False)
                until.callback(unit.set_requires_gradient_sync, True)

    def _new_stage(self, number: int) -> "_Stage":
        count = len(self._stages.blocks_by_stage)
        hidden = self._buffer.detach().requires_grad_()
        example_input = hidden if number else torch.zeros(1, dtype=torch.long)
        example_output = hidden if number < count - 1 else torch.zeros((), requires_grad=True)
        group = self._pipeline.group.process_group
        module = _StageModule(partial(self.forward, number))
        stage = _Stage(module, number, count, self._run.device, (example_input,), (example_output,), group=group)
        stage.before_backward = partial(self.before_backward, number)
        return stage

    def _largest_hidden_states(self, micro_batches: Sequence[Any]) -> Tensor:
        """A flat tensor for them. The model runs up to its first block, once for each shape of micro-batch."""
        by_shapes = {
            tuple(x.shape for x in tensors_in(micro_batch)): call
            for micro_batch, call in zip(micro_batches, self._calls, strict=True)
        }
        up_to_blocks = Passage((), 0, lambda block, like: like)
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for module in self._model.modules():  # So that it draws no dropout, and updates no statistics.
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            found = [self._pipeline.run_until(self._model, up_to_blocks, call) for call in by_shapes.values()]
        largest: Tensor = max(found, key=Tensor.numel)
        return largest.new_empty(largest.numel())


def _check_not_blank(received: Tensor, output: Tensor) -> None:
    """A skipped block gives NaN, which reaches the output if the model reads it."""
    if output.isnan().all() and received.isfinite().all():
        raise UsageError(
            "A stage of mesh.pp gave only NaN, as it does if the model goes round its blocks. Each must take the "
            "hidden states first, and return them with the residual sum included. Change that, or use mesh.fsdp."
        )


class _StageModule(nn.Module):
    """What torch takes for a stage. It lists no parameters, since our own strategies reduce their gradients."""

    def __init__(self, forward: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._run_stage = forward

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self._run_stage(received, int(number))


class _Stage(PipelineStage):
    before_backward: Callable[[int, ExitStack], None]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self.before_backward(bwd_chunk_id, stack)
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
