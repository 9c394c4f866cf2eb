"""The peak memory that a micro-batch needs, beyond the state.

*Activations* grow with the tokens. *Buffers* are what the peak has beyond the most activations: all-gathered,
cast or dequantized weights, and gradients on their way.
"""

from meshwright_sharding.planner.peak import compiled, eager
from meshwright_sharding.planner.peak.micro_batch import MicroBatch


def working_bytes(batch: MicroBatch, late_gradients: int) -> dict[str, int]:
    """The activations and buffers. `late_gradients` counts the bytes of the state that exist only at the end."""
    moments = eager.moments(batch) if batch.shares.is_torch else compiled.moments(batch)
    *earlier, last = [moment.activations + moment.buffers for moment in moments]
    peak = round(max([last, *(total - late_gradients for total in earlier)]))
    activations = min(peak, round(max(moment.activations for moment in moments)))
    between_stages = round(batch.pipelining.buffered * batch.tokens * batch.residual_bytes)
    return {"activations": activations, "buffers": peak - activations + between_stages}
