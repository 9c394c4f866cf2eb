"""`Run`, as it is on one device. A run on a mesh is a subclass, so callers need not know which they have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from meshwright.arrays import Array, is_array, namespace, widen
from meshwright.errors import MeshwrightError, UsageError, summary
from meshwright.runtime.process_group import current_group

__all__ = ["Run", "active", "clip_factor", "loss_in", "outside_run"]

_T = TypeVar("_T")


class Run(ABC):
    """The processes and devices of a run, as a training loop sees them. `start` returns it.

    `rank` and `size` count processes. `mesh` is None on one device, and `device` is this process's first.
    """

    framework: str
    device: Any
    rank: int = 0
    size: int = 1
    mesh: Any = None
    #: Into how many shards a batch's sequences are split, by data parallelism.
    batch_shards: int = 1
    #: Into how many shards each sequence's length is split, by sequence parallelism.
    length_shards: int = 1
    #: Over how many devices the blocks are split, by pipeline parallelism.
    stages: int = 1
    #: In PyTorch, which of those this process has.
    stage: int = 0
    #: In PyTorch, equal in the processes that are given the same tokens.
    token_shard: int = 0

    @abstractmethod
    def shard_batch(self, batch: _T) -> _T:
        """Shard a global batch over the devices. Every process passes all of it.

        Args:
            batch: A tree of arrays. Their first axis is sharded as "batch", and their second as "length".

        Returns:
            That tree on the devices. PyTorch gets this process's shard, and JAX global arrays.
        """

    @abstractmethod
    def replicate(self, tree: _T) -> _T:
        """Put arrays on the devices whole, such as a batch's values for each example of packed sequences.

        Args:
            tree: A tree of arrays, which every process passes.
        """

    def mean(self, values: Array, where: Array | None = None) -> Array:
        """The mean over the global batch, such as that of the tokens' losses.

        Differentiating it gives the gradient of that mean, however unevenly the batch was split.

        Args:
            values: One value for each example or token, sharded as the batch is.
            where: A loss mask: booleans of that shape, which mark the values that count. The mean of no values is 0.
        """
        xp = namespace(values)
        values = widen(values)
        if where is not None and (tuple(where.shape) != tuple(values.shape) or where.dtype != xp.bool):
            raise UsageError(f"where must be booleans of the values' shape, {tuple(values.shape)}.")
        mask = xp.ones_like(values) if where is None else xp.astype(where, values.dtype)
        local_total = xp.sum(xp.where(mask > 0, values, 0))
        total, count = self.all_reduce_sum(xp.stack([local_total, xp.sum(mask)]))
        return total / xp.where(count > 0, count, 1)

    @abstractmethod
    def clip_gradients(self, holder: Any, most: float) -> Any:
        """Gradient clipping by the global norm, over all devices.

        Args:
            holder: In PyTorch the model, whose gradients are changed in place. In JAX the tree of gradients.
            most: The largest norm. With `math.inf`, the norm is only measured.

        Returns:
            In PyTorch, the norm before clipping. In JAX, the clipped tree and that norm.
        """

    @abstractmethod
    def forward_backward(self, model: Any, micro_batches: Sequence[Any], loss: Callable[[Any, Any], Any]) -> Any:
        """Gradient accumulation: the forward and backward passes of a step, in the order that suits the mesh.

        Args:
            model: The prepared model. Without `mesh.pp`, it may be a dict of models.
            micro_batches: At least one, each from `shard_batch`.
            loss: `loss(model, micro_batch)` returns a scalar, or a dict that has one under "loss". The gradients of
                those are summed. Under `mesh.pp` it must call the model once.

        Returns:
            In PyTorch, what `loss` returned for each micro-batch, detached. The parameters' gradients are added to.
            In JAX, the gradients and that list.
        """

    @contextmanager
    def accumulating(self, model: Any, more: bool = True) -> Iterator[None]:
        """A context for a micro-batch of gradient accumulation, like DDP's `no_sync`.

        Gradients are then reduced as late as the strategy allows.

        Args:
            model: The prepared model.
            more: Whether another micro-batch will follow this one before the optimizer's step.
        """
        yield

    def constrain(self, x: Array, *axes: Any, mode: str | None = None) -> Array:
        """Apply a sharding constraint to an activation. On one device it does nothing.

        Args:
            x: The array.
            *axes: For each of its dimensions, a logical axis, a mesh axis, or None.
            mode: Whose rules map the logical axes: "train" or "decode". By default, "decode" if the "length" is 1.
        """
        return x

    def all_reduce_sum(self, local_sum: Array) -> Array:
        """Differentiable all-reduce over the ranks that hold different tokens.

        Args:
            local_sum: A sum over this rank's tokens. A JAX array is global already, and is returned as it is.
        """
        return local_sum

    def all_reduce_max(self, x: Array, axis: str | None = None) -> Array:
        """All-reduce with the elementwise maximum. It has no gradient.

        Args:
            x: This device's values.
            axis: The mesh axis to reduce along. By default, all devices.
        """
        return x

    def gather_sequence(self, x: Array) -> tuple[Array, slice]:
        """All-gather sequences that are sharded along their length, and say where this rank's shard lies in them."""
        return x, slice(None)

    def feature_shard(self, x: Array, axis: int) -> Array:
        """This rank's shard of `x` along an axis, in a module whose features tp shards.

        An axis of size 1 serves all ranks.
        """
        return x

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A context for generation, without sequence parallelism: attention is given all the keys that it may see."""
        yield

    def cache_shards(self) -> tuple[int, int | None]:
        """Into how many shards a KV cache's slots are split, and which one this process has, if not all."""
        return 1, None

    def gather_cache_shards(self, x: Array) -> Array:
        """All-gather `x` from the processes that each have a shard of the KV cache, along a new first axis."""
        return x[None]

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        """The function that computes an op over the mesh, given the one that computes it on one device."""
        return on_shard

    def broadcast(self, value: Any) -> Any:
        """Broadcast rank 0's JSON value to every process.

        Args:
            value: The value. In other ranks it is ignored.
        """
        return current_group(self.framework).broadcast(value) if self.size > 1 else value

    def on_rank_zero(self, work: Callable[..., _T], together: Callable[..., Any] | None = None) -> _T:
        """Call a function on rank 0 alone. Every process returns its JSON result, or raises its error.

        Args:
            work: The function.
            together: A collective function. If it is given, `work` is passed a function that makes all processes call
                it, with JSON arguments. That is how rank 0 writes a file whose tensors are gathered as it goes.
        """
        if self.rank:
            return cast(_T, self._follow_rank_zero(together))

        def call_together(*args: Any) -> Any:
            assert together is not None
            self.broadcast({"call": args})
            return together(*args)

        try:
            result = work() if together is None else work(call_together)
        except (MeshwrightError, OSError) as error:  # After any other, a collective may not be safe.
            text = str(error) if isinstance(error, MeshwrightError) else summary(error)
            self.broadcast({"error": text, "usage": isinstance(error, UsageError)})
            raise
        self.broadcast({"result": result})
        return result

    def _follow_rank_zero(self, together: Callable[..., Any] | None) -> Any:
        """Make the calls that rank 0 asks for, until it sends its result or its error."""
        message = self.broadcast(None)
        while "call" in message:
            assert together is not None
            together(*message["call"])
            message = self.broadcast(None)
        if "error" in message:
            kind = UsageError if message["usage"] else MeshwrightError
            raise kind(message["error"])
        return message["result"]

    @cached_property
    def closing(self) -> ExitStack:
        """What must end with the run, such as a save in the background."""
        return ExitStack()

    def close(self) -> None:
        """End the run. The process group stays until the processes exit, so another run can follow."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if active.run is self:
            active.run = None
        self.closing.__exit__(*error)


class _Active:
    """Not a context variable: backward passes, which recompute blocks, run on other threads."""

    def __init__(self) -> None:
        # Not a default of the class: torch.compile would guard on the instance's lacking it.
        self.run: Run | None = None


#: Its `run` is the `Run` that has been started, or None.
active = _Active()


@contextmanager
def outside_run() -> Iterator[None]:
    """A context in which no run is active, so that ops are not sharded and stay within this process."""
    run = active.run
    active.run = None
    try:
        yield
    finally:
        active.run = run


def loss_in(result: Any) -> Array:
    """The scalar to differentiate, in what the `loss` of `Run.forward_backward` has returned.

    Args:
        result: That scalar, or a dict that has it under "loss".
    """
    loss: Any = result.get("loss") if isinstance(result, Mapping) else result
    if not is_array(loss) or loss.ndim:
        raise UsageError('The loss must return a scalar array, or a dict that has one under "loss". Use run.mean.')
    return loss


def shard_op(op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
    """`Run.shard_op` of the active run, if there is one."""
    return on_shard if active.run is None else active.run.shard_op(op, on_shard)


def clip_factor(norm: Array, max_norm: float) -> Array:
    """The factor by which gradient clipping scales the gradients: at most 1, and computed on the device.

    Args:
        norm: The global gradient norm, a scalar array.
        max_norm: The largest norm. It must be positive, and may be `math.inf`.
    """
    if not max_norm > 0:
        raise UsageError(f"The largest gradient norm must be positive, not {max_norm}. Pass math.inf for no clipping.")
    xp = namespace(norm)
    return xp.where(norm > max_norm, max_norm / norm, xp.ones_like(norm))
