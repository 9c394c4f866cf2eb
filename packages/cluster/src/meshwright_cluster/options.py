"""The keys of [executor] that all of this package's executors have."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any, Literal, ParamSpec, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from meshwright import Plan, UsageError
from meshwright.interfaces import Executor
from meshwright.options import explain
from meshwright_cluster.plugin import meshwright_executors

_P = ParamSpec("_P")
_T = TypeVar("_T")
_log = logging.getLogger("meshwright.cluster")


class Supervised(Executor):
    """A fault-tolerant executor, which monitors its workers and restarts them within two budgets. Also a decorator."""

    preemptions: int = Field(0, ge=0)
    """The most restarts after a worker is preempted, lost or hung."""
    failures: int = Field(0, ge=0)
    """The most restarts after an exception."""
    backoff_seconds: float = Field(1.0, ge=0)
    """The wait before the first restart. It doubles while the attempts fail in a row."""
    hang_seconds: float = Field(0.0, ge=0)
    """The hang timeout: after this long without a step, the workers count as lost. 0 is no limit."""
    join: Literal["torch", "jax"] | None = None
    """Initialize this framework's process group before the function is called. `meshwright.start` and the commands do
    that themselves.
    """
    environment: dict[str, str] = Field({}, exclude=True)
    """Environment variables for the workers. They may hold secrets, and so are left out of a run's `plan.json`."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise explain(error, type(self), "executor") from None

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, list[_T]]:
        """Decorate a function, so that calling it runs it in every worker and gives the results by rank.

        Args:
            function: What each worker runs.
        """

        @wraps(function)
        def on_workers(*args: _P.args, **kwargs: _P.kwargs) -> list[_T]:
            return self.run(partial(function, *args, **kwargs))

        return on_workers

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_of_other_executors(cls, values: Any) -> Any:
        """With a warning, so that one plan serves all three executors."""
        if not isinstance(values, Mapping):
            return values
        for key in sorted(values.keys() - cls.model_fields.keys()):
            if owners := _executors_with_key(key):
                _log.warning("executor.%s has no effect here: it is for %s.", key, " and ".join(owners))
                values = {name: value for name, value in values.items() if name != key}
        return values

    @field_validator("hang_seconds")
    @classmethod
    def _check_hang_seconds(cls, seconds: float) -> float:
        if 0 < seconds < 3:
            raise ValueError("workers report once a second, so it should be 3 or more, or 0 for no limit")
        return seconds

    @field_validator("environment", mode="before")
    @classmethod
    def _check_variables(cls, variables: Any) -> Any:
        if not isinstance(variables, Mapping):
            return variables
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
                raise ValueError(f"{name!r} is not the name of a variable")
            if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
                raise ValueError(f"{name} should be text, in quotes")
        return {name: str(value) for name, value in variables.items()}

    def _framework(self, plan: Plan | None) -> str | None:
        """The framework that the workers will use, if it is known."""
        if self.join or plan is None:
            return self.join
        return plan.framework

    def _derive_workers(self, count: int, source: str) -> None:
        """Set `workers` without marking it as given, so that it follows when the plan is changed."""
        if "workers" in self.model_fields_set and self.workers != count:
            raise ValueError(f"executor.workers = {self.workers}, but there are {count} for {source}. Remove the key.")
        self.__dict__["workers"] = count


def group_sizes(
    workers: int, min_workers: int | None, multiple: int, plan: Plan | None, devices_per_worker: int
) -> list[int]:
    """The numbers of workers with which an elastic run may go on, largest first.

    They go down in steps of `multiple`, which is a node's or a slice's workers, and the plan's mesh must fit each.
    """

    def fits_mesh(size: int) -> bool:
        if plan is None:
            return True
        try:
            if (mesh := plan.section("mesh")) is not None:
                mesh.lay_out(plan, size * devices_per_worker)
        except UsageError:
            return False
        return True

    fewest = min_workers or workers
    smaller = [size for size in range(workers - multiple, fewest - 1, -multiple) if fits_mesh(size)]
    if fewest < workers and not smaller:
        raise UsageError(
            f"executor.min_workers = {min_workers}, but this run fits no group from there to {workers - 1} workers. "
            "Lower it, or leave an axis of the mesh at -1."
        )
    return [workers, *smaller]


def _executors_with_key(key: str) -> list[str]:
    return [choice.name for choice in meshwright_executors() if key in resolve_name(choice.target).model_fields]
