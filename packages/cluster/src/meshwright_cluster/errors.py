"""The errors of executors: how a distributed run can end, other than by an exception of its own."""

from meshwright import MeshwrightError


class PreemptionError(MeshwrightError):
    """A worker was preempted, lost or hung, and no restart is left in `executor.preemptions`."""


class ResourceError(MeshwrightError):
    """The cluster did not grant the requested resources in time."""
