"""What a pipeline adds to a device's step: micro-batches that are under way, buffers between stages, and waiting."""

from dataclasses import dataclass

from meshwright_sharding.planner.shares import Shares
from meshwright_sharding.stages import idle_share, micro_batches_in_jax, padded_micro_batches


@dataclass(frozen=True)
class Pipelining:
    """One device's part in the schedule. The counts are in micro-batches of `data.micro_batch_size`.

    Attributes:
        idle_share: The part of the step in which it waits.
        in_flight: For how many it has saved all its blocks' activations, at the peak.
        buffered: How many hidden states it holds for and from the other stages.
        sent: How many it sends in a step.
        at_a_time: How many a block computes at once.
    """

    idle_share: float = 0
    in_flight: float = 1
    buffered: float = 0
    sent: float = 0
    at_a_time: float = 1

    @classmethod
    def of(cls, shares: Shares, sequences: int, micro_batches: int) -> "Pipelining":
        """For a step of `micro_batches` with so many `sequences` on a device."""
        pp = shares.sizes["pp"]
        if pp == 1:
            return cls()
        if shares.position is None:
            return cls._in_jax(shares, sequences, micro_batches)
        virtual_stages = shares.job.options.virtual_stages
        count = padded_micro_batches(micro_batches, pp, virtual_stages)
        later_devices = pp - 1 - shares.position
        per_round = count // max(1, count // pp)
        warm_up = later_devices if virtual_stages == 1 else (virtual_stages - 1) * per_round + 2 * later_devices
        borders = 2 * virtual_stages - (shares.position in (0, pp - 1))
        busy_share = (1 - idle_share(count, pp, virtual_stages)) * micro_batches / count
        in_flight = min(micro_batches, (warm_up + 1) / virtual_stages)
        # torch makes a buffer for all that a step receives.
        return cls(1 - busy_share, in_flight, buffered=count * borders, sent=count * borders)

    @classmethod
    def _in_jax(cls, shares: Shares, sequences: int, micro_batches: int) -> "Pipelining":
        """Each of the engine's micro-batches is a pipeline, of the sequences of all devices along pp."""
        pp = shares.sizes["pp"]
        count = micro_batches_in_jax(sequences * pp, pp)
        idle = idle_share(count, pp)
        in_flight = 1 / (1 - idle)
        # The pipeline's input is gathered, and its output scattered.
        sent = 2 * (pp * in_flight + 2 * (pp - 1)) * micro_batches
        copies_of_input = 3 if shares.head.part.trainable else 1  # With its gradient, and that before it is summed.
        return cls(idle, in_flight, buffered=copies_of_input * pp, sent=sent, at_a_time=pp / count)
