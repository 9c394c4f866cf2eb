"""A run on one device. A run on a mesh is a subclass, so callers need not know which they have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self, TypeVar

from meshwright.arrays import Array, namespace, widen
from meshwright.errors import MeshwrightError, UsageError, summary
from meshwright.runtime.process_group import current_group

__all__ = ["Run", "active", "clip_factor", "outside_run"]

_T = TypeVar("_T")


class Run(ABC):
    """What `start` returns: the processes and devices of a run, as a training loop sees them.

    `rank` and `size` count processes. `mesh` is None on one device, and `device` is this process's first.
    """

    framework: str
    device: Any
    rank: int = 0
    size: int = 1
    mesh: Any = None
    #: Into how many parts a batch's rows are split, and each row's length.
    batch_shards: int = 1
    length_shards: int = 1
    #: In PyTorch, equal in the processes that are given the same tokens.
    token_shard: int = 0

    @abstractmethod
    def shard_batch(self, batch: _T) -> _T:
        """Put a tree of arrays on the devices. Every process passes the whole batch.

        The first axis is split as "batch", and the second as "length". PyTorch gets this process's
        part, and JAX global arrays.
        """

    def mean(self, values: Array, where: Array | None = None) -> Array:
        """The mean over the whole batch of one value per sample or token, or of those that `where` marks.

        Differentiating it gives the gradient of that mean, however unevenly the batch was split.
        """
        xp = namespace(values)
        values = widen(values)
        if where is not None and (tuple(where.shape) != tuple(values.shape) or where.dtype != xp.bool):
            raise UsageError(f"where must be booleans of the values' shape, {tuple(values.shape)}.")
        marks = xp.ones_like(values) if where is None else xp.astype(where, values.dtype)
        total, count = self.all_reduce_sum(xp.stack([xp.sum(xp.where(marks > 0, values, 0)), xp.sum(marks)]))
        return total / xp.where(count > 0, count, 1)

    @abstractmethod
    def clip_gradients(self, holder: Any, most: float) -> Any:
        """Scale the gradients so that their norm, over all devices, is at most `most`.

        In PyTorch it takes the model, changes its gradients, and returns their norm before. In JAX it
        takes the tree of gradients, and returns the clipped tree and that norm.
        """

    @contextmanager
    def accumulating(self, model: Any, more: bool = True) -> Iterator[None]:
        """Around a micro-batch that `more` will follow. Gradients then travel as late as the strategy allows."""
        yield

    def constrain(self, x: Array, *axes: Any, mode: str | None = None) -> Array:
        """`x`, laid out along one logical or mesh axis, or None, for each of its dimensions."""
        return x

    def all_reduce_sum(self, local_sum: Array) -> Array:
        """A sum over this process's tokens, added up over all processes. It has a gradient."""
        return local_sum

    def all_reduce_max(self, x: Array, axis: str | None = None) -> Array:
        """The elementwise maximum of what the devices have, or those along one mesh axis. It has no gradient."""
        return x

    def gather_sequence(self, x: Array) -> tuple[Array, slice]:
        """The whole length of rows of which this process has a part, and where that part lies."""
        return x, slice(None)

    def own_features(self, x: Array, axis: int) -> Array:
        """For a module that tp hands a share of its features: that share of `x`. An axis of size 1 serves all."""
        return x

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Inside, rows are not split along their length: attention is given all the keys that it may see."""
        yield

    def cache_shards(self) -> tuple[int, int | None]:
        """Into how many parts a KV cache's slots are split, and which one this process has, if not all."""
        return 1, None

    def gather_cache_shards(self, x: Array) -> Array:
        """`x` of each process that has a part of the slots, along a new first axis."""
        return x[None]

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        """The function that computes an op over the mesh, given the one that computes it on one device."""
        return on_shard

    def broadcast(self, value: Any) -> Any:
        """Rank 0's JSON value, in every process."""
        return current_group(self.framework).broadcast(value) if self.size > 1 else value

    def on_rank_zero(self, work: Callable[..., _T], together: Callable[..., Any] | None = None) -> _T:
        """Do `work` on rank 0 alone. Every process returns its JSON result, or raises its error.

        If `together` is given, `work` is passed a function that makes all processes call it, with
        JSON arguments. That is how rank 0 writes a file whose tensors are gathered as it goes.
        """
        if self.rank:
            while "call" in (message := self.broadcast(None)):
                assert together is not None
                together(*message["call"])
            if "error" in message:
                raise (UsageError if message["usage"] else MeshwrightError)(message["error"])
            return message["result"]  # type: ignore[no-any-return]

        def call(*args: Any) -> Any:
            assert together is not None
            self.broadcast({"call": args})
            return together(*args)

        try:
            result = work() if together is None else work(call)
        except (MeshwrightError, OSError) as error:  # After any other, a collective may not be safe.
            text = str(error) if isinstance(error, MeshwrightError) else summary(error)
            self.broadcast({"error": text, "usage": isinstance(error, UsageError)})
            raise
        self.broadcast({"result": result})
        return result

    @cached_property
    def closing(self) -> ExitStack:
        """What must end with the run, such as a save in the background."""
        return ExitStack()

    def close(self) -> None:
        """End the run. The processes stay joined until they exit, so another run can follow."""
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


active = _Active()


@contextmanager
def outside_run() -> Iterator[None]:
    """Compute as if there were no run, so that ops stay within this process."""
    run = active.run
    active.run = None
    try:
        yield
    finally:
        active.run = run


def shard_op(op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
    return on_shard if active.run is None else active.run.shard_op(op, on_shard)


def clip_factor(norm: Array, most: float) -> Array:
    if not most > 0:
        raise UsageError(f"The largest gradient norm must be positive, not {most}. Pass math.inf for no clipping.")
    xp = namespace(norm)
    return xp.where(norm > most, most / norm, xp.ones_like(norm))
