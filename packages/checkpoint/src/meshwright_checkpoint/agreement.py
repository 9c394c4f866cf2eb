"""What must agree: the processes on a failure that only some have seen, and a run with its checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from meshwright import MeshwrightError, UsageError
from meshwright.errors import listing
from meshwright.runtime.process_group import ProcessGroup
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.reading import Saved

__all__ = ["differences"]

_T = TypeVar("_T")
_KINDS = (UsageError, DamageError, MeshwrightError)


def together(peers: ProcessGroup, work: Callable[[], _T]) -> _T:
    """Do `work`, which has no collective, in every process. If it fails in any, all raise that error."""
    try:
        result = work()
        failure = None
    except MeshwrightError as error:
        if peers.size == 1:
            raise
        failure = [next(i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), str(error)]
    if failures := [each for each in peers.exchange(failure) if each]:
        kind, message = min(failures, key=lambda each: each[0])
        raise _KINDS[kind](message)
    return result


def check_identity(saved: Saved, identity: Mapping[str, Any]) -> None:
    if differing := differences(saved.manifest.identity, identity):
        raise UsageError(
            f"{saved.location} is of another run, which differs in {differing}. "
            "Change that back, or use another folder."
        )


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Of the keys that both have, so that a later version can add some. Empty if there are none.

    >>> differences({"rank": 4, "seed": 0}, {"rank": 8, "new": 1})
    'rank (was 4, is 8)'
    """

    def show(value: Any) -> str:
        return "not set" if value is None else str(value)

    return listing(f"{k} (was {show(then[k])}, is {show(now[k])})" for k in now if k in then and then[k] != now[k])
