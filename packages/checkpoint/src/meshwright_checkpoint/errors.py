"""The errors of checkpoints, other than mistakes of the caller's."""

from meshwright.errors import MeshwrightError, StoppedError


class DamageError(MeshwrightError):
    """A checkpoint is corrupt: one of its files is missing, or is not what was written. The message names the file."""


class SaveError(MeshwrightError):
    """A checkpoint could not be saved. The earlier ones are unchanged."""


class SignalError(StoppedError):
    """SIGTERM or SIGINT asked the run to stop, and its last finished step has been saved."""
