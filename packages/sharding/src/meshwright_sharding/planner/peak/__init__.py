"""The memory that a micro-batch needs at its peak, beyond the state.

*Activations* grow with the tokens. *Buffers* are what the peak has beyond the most activations: gathered,
cast or dequantized weights, and gradients on their way.
"""

from meshwright_sharding.planner.peak import compiled, eager
from meshwright_sharding.planner.peak.step import Step


def working_bytes(step: Step, late_gradients: int) -> dict[str, int]:
    """`late_gradients` counts the bytes of the state that exist only at the last of a step's moments."""
    *early, last = moments = (eager if step.shares.is_torch else compiled).moments(step)
    totals = [moment.activations + moment.buffers - late_gradients for moment in early]
    peak = round(max(*totals, last.activations + last.buffers))
    activations = min(peak, round(max(moment.activations for moment in moments)))
    return {"activations": activations, "buffers": peak - activations}
