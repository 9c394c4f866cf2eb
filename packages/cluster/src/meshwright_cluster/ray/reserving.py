"""Reserves a whole group's resources, or none."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group, tpu

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_cluster.errors import ResourceError
from meshwright_cluster.ray import RayExecutor
from meshwright_cluster.ray.settings import POD_TYPE, SLICE, Slice

# Seconds: for free resources to be granted, until a wait is mentioned, and between two looks for a free slice.
_GRANTING = 2.0
_QUIET = 5.0
_LOOK = 1.0
_log = logging.getLogger("meshwright.cluster")


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


class Reservations:
    """`sizes` are the numbers of workers that will do, largest first."""

    def __init__(self, options: RayExecutor, sizes: list[int]) -> None:
        self.sizes = sizes
        self._seconds = options.wait_seconds
        self.slice = Slice(options.tpu) if options.tpu else None
        gpus = int("GPU" in ray.cluster_resources()) if options.gpus is None else options.gpus
        wanted = {"CPU": options.cpus, "GPU": gpus, "TPU": self.slice.chips_each if self.slice else 0}
        #: One worker's.
        self.bundle: dict[str, float] = {key: x for key, x in (wanted | options.resources).items() if x}
        if not self.bundle:
            raise UsageError("A worker must reserve something. Set executor.cpus above 0.")

    @contextmanager
    def reserve(self, pause: Callable[[float], None]) -> Iterator[Any]:
        """A placement group of the largest size that can be had."""
        began = time.monotonic()
        has_told = False
        while True:
            for size in self._worth_trying():
                with ExitStack() as stack:
                    # A node that is gone may still be counted, so each try is short.
                    if (group := self._ask(size, stack)) is not None and _is_granted(group, _GRANTING, pause):
                        yield group
                        return
            pause(0)
            if (waited := time.monotonic() - began) > self._seconds:
                raise ResourceError(
                    f"Ray did not give {self._wish()} within {self._seconds:g} s. {self._offer()} "
                    "Add machines, ask for less, or raise executor.wait_seconds."
                )
            if waited > _QUIET and not has_told:
                _log.warning("Waiting up to %g s for %s. %s", self._seconds, self._wish(), self._offer())
                has_told = True

    @contextmanager
    def growth(self, size: int) -> Iterator[Callable[[], bool]]:
        """What tells whether a group of that size could be larger. The request stands, so an autoscaler sees it."""
        more = min((each - size for each in self.sizes if each > size), default=0)
        if not more:
            yield lambda: False
        elif (kind := self.slice) is not None:
            looked = [time.monotonic()]

            def has_slices() -> bool:
                if time.monotonic() - looked[0] < _LOOK:
                    return False
                looked[0] = time.monotonic()
                return bool(tpu.get_num_ready_tpu_slices(kind.shape, kind.version) * kind.hosts >= more)

            yield has_slices
        else:
            with ExitStack() as stack:
                ready = _held(stack, [self.bundle] * more).ready()
                yield lambda: bool(ray.wait([ready], timeout=0)[0])

    def check_possible(self) -> None:
        """For a cluster that will not grow."""
        if self._room() < self.sizes[-1]:
            raise ResourceError(f"This machine cannot give {self._wish()}. {self._offer()} Set executor.address.")

    def _room(self) -> int:
        """How many workers the nodes could take if nothing else ran."""
        return sum(_times(self.bundle, node["Resources"]) for node in _live_nodes())

    def _worth_trying(self) -> Iterator[int]:
        """The least is asked for even where there is no room, so that an autoscaler sees the demand."""
        for i, size in enumerate(self.sizes):
            # What has just been released is not yet counted as free, so the first try goes by the nodes alone.
            is_first = i == 0 or self.sizes[i - 1] > (room := self._room())
            room = self._room() if is_first else min(room, _times(self.bundle, ray.available_resources()))
            if size <= room or size == self.sizes[-1]:
                yield size

    def _ask(self, size: int, stack: ExitStack) -> Any:
        if (kind := self.slice) is None:
            return _held(stack, [self.bundle] * size)
        with ExitStack() as aside:
            # Ray picks a slice by its first host, whether or not the others are alive.
            labels = [node["Labels"] for node in _live_nodes() if node["Labels"].get(POD_TYPE) == kind.pod_type]
            for name, count in Counter(each.get(SLICE) for each in labels).items():
                if name and count < kind.hosts:
                    _held(aside, [{f"TPU-{kind.pod_type}-head": 1}], bundle_label_selector=[{SLICE: name}]).wait(0.2)
            try:
                slices = tpu.slice_placement_group(
                    kind.shape,
                    kind.version,
                    self.bundle,
                    num_slices=size // kind.hosts,
                    head_reservation_timeout_s=_GRANTING,
                )
            except (TimeoutError, ray.exceptions.RayError):
                return None
            except ValueError as error:
                raise UsageError(f"Ray refuses executor.tpu ({summary(error)}). Name another topology.") from error
        stack.callback(slices.shutdown)
        return slices.placement_group

    def _wish(self) -> str:
        if self.slice is not None:
            return f"{self.sizes[-1] // self.slice.hosts} whole slice(s) of {self.slice.pod_type}"
        return f"{self.sizes[-1]} worker(s) of {_amounts(self.bundle)} each"

    def _offer(self) -> str:
        total, free = (
            {key: found.get(key, 0) for key in self.bundle}
            for found in (ray.cluster_resources(), ray.available_resources())
        )
        nodes = f"Its {len(_live_nodes())} node(s) have {_amounts(total)}, which is room for {self._room()} worker(s)"
        return f"{nodes}, and {_amounts(free)} are free."


def _held(stack: ExitStack, bundles: list[dict[str, float]], **options: Any) -> Any:
    stack.callback(remove_placement_group, group := placement_group(bundles, strategy="PACK", **options))
    return group


def _is_granted(group: Any, seconds: float, pause: Callable[[float], None]) -> bool:
    ready = group.ready()
    deadline = time.monotonic() + seconds
    while not ray.wait([ready], timeout=0.1)[0]:
        pause(0)
        if time.monotonic() > deadline:
            return False
    return True


def _times(bundle: dict[str, float], resources: dict[str, float]) -> int:
    return min(math.floor(resources.get(key, 0) / amount + 1e-6) for key, amount in bundle.items())


def _amounts(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {key}" for key, amount in resources.items())
