"""Learning-rate schedules."""

from typing import Literal

from meshwright.interfaces import Schedule


class Constant(Schedule):
    """Rises linearly to the full rate at step `warmup_steps`, and stays there."""

    name: Literal["constant"] = "constant"

    def factor(self, step: int, steps: int) -> float:
        return min(1.0, step / max(1, self.warmup_steps))
