"""Consistency checks: that all ranks raise an error that only some have seen, and that a checkpoint is this run's."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from meshwright import MeshwrightError, UsageError
from meshwright.errors import listing
from meshwright.runtime.process_group import ProcessGroup
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.reading import Saved

__all__ = ["differences"]

_T = TypeVar("_T")
# If ranks fail in different ways, all raise the type that comes first here.
_ERROR_TYPES = (UsageError, DamageError, MeshwrightError)


def run_on_all_ranks(process_group: ProcessGroup, work: Callable[[], _T]) -> _T:
    """Call `work`, which must have no collective. If it fails on any rank, all ranks raise that error."""
    local_failure = None
    try:
        result = work()
    except MeshwrightError as error:
        if process_group.size == 1:
            raise
        type_index = next(index for index, error_type in enumerate(_ERROR_TYPES) if isinstance(error, error_type))
        local_failure = [type_index, str(error)]
    failures = [failure for failure in process_group.exchange(local_failure) if failure]
    if failures:
        type_index, message = min(failures, key=lambda failure: failure[0])
        raise _ERROR_TYPES[type_index](message)
    return result


def check_identity(saved: Saved, identity: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that another run has written."""
    if differing := differences(saved.manifest.identity, identity):
        raise UsageError(
            f"{saved.location} is of another run, which differs in {differing}. "
            "Change that back, or use another folder."
        )


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Compare a saved run's settings with the current ones, and describe those that have changed.

    Only the keys that both have are compared, so that a later version can add some.

    Args:
        then: The settings that were saved.
        now: The current settings.

    Returns:
        A phrase for an error message, which is empty if nothing differs.

    >>> differences({"rank": 4, "seed": 0}, {"rank": 8, "new": 1})
    'rank (was 4, is 8)'
    """

    def show(value: Any) -> str:
        return "not set" if value is None else str(value)

    changed = [key for key in now if key in then and then[key] != now[key]]
    return listing(f"{key} (was {show(then[key])}, is {show(now[key])})" for key in changed)
