"""Gang scheduling: reserves a whole group's resources as a placement group, or none."""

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
from meshwright_cluster.ray.connecting import live_nodes
from meshwright_cluster.ray.settings import POD_TYPE_LABEL, SLICE_LABEL, Slice

# How long Ray may take to grant resources that are free.
_GRANT_TIMEOUT_SECONDS = 2.0
_WARN_AFTER_SECONDS = 5.0
_SLICE_POLL_SECONDS = 1.0
_log = logging.getLogger("meshwright.cluster")


class Reservations:
    """Makes the placement groups of a run. `sizes` are the numbers of workers that will do, largest first."""

    def __init__(self, options: RayExecutor, sizes: list[int]) -> None:
        self.sizes = sizes
        self._timeout_seconds = options.wait_seconds
        self.slice = Slice(options.tpu) if options.tpu else None
        gpus = options.gpus
        if gpus is None:
            gpus = 1 if "GPU" in ray.cluster_resources() else 0
        resources = {"CPU": options.cpus, "GPU": gpus, "TPU": self.slice.chips_per_host if self.slice else 0}
        resources |= options.resources
        #: One worker's resources.
        self.bundle: dict[str, float] = {name: amount for name, amount in resources.items() if amount}
        if not self.bundle:
            raise UsageError("A worker must reserve something. Set executor.cpus above 0.")

    @contextmanager
    def reserve(self, pause: Callable[[float], None]) -> Iterator[Any]:
        """Hold a placement group of the largest size that can be had. `pause` may raise, to end the wait."""
        began_at = time.monotonic()
        has_warned = False
        while True:
            for size in self._sizes_to_try():
                with ExitStack() as stack:
                    group = self._request(size, stack)
                    # A node that is gone may still be counted, so each try is short.
                    if group is not None and _await_grant(group, pause):
                        yield group
                        return
            pause(0)
            waited = time.monotonic() - began_at
            if waited > self._timeout_seconds:
                raise ResourceError(
                    f"Ray did not give {self._describe_need()} within {self._timeout_seconds:g} s. "
                    f"{self._describe_cluster()} Add machines, ask for less, or raise executor.wait_seconds."
                )
            if waited > _WARN_AFTER_SECONDS and not has_warned:
                need = self._describe_need()
                _log.warning("Waiting up to %g s for %s. %s", self._timeout_seconds, need, self._describe_cluster())
                has_warned = True

    @contextmanager
    def watch_for_growth(self, size: int) -> Iterator[Callable[[], bool]]:
        """Give a function that tells whether a group of that size could now be larger."""
        extra_workers = min((larger - size for larger in self.sizes if larger > size), default=0)
        if not extra_workers:
            yield lambda: False
        elif self.slice is not None:
            yield _free_slices_check(self.slice, extra_workers)
        else:
            with ExitStack() as stack:
                # The request stays pending, so an autoscaler sees it.
                ready = _hold_placement_group(stack, [self.bundle] * extra_workers).ready()
                yield lambda: _is_ready(ready, timeout=0)

    def check_possible(self) -> None:
        """Refuse at once what a cluster that will not grow can never give."""
        if self._capacity() < self.sizes[-1]:
            raise ResourceError(
                f"This machine cannot give {self._describe_need()}. {self._describe_cluster()} Set executor.address."
            )

    def _capacity(self) -> int:
        """How many workers the nodes could take if nothing else ran."""
        return sum(_bundles_that_fit(self.bundle, node["Resources"]) for node in live_nodes())

    def _sizes_to_try(self) -> Iterator[int]:
        """The smallest is tried even where there is no room, so that an autoscaler sees the demand."""
        for i, size in enumerate(self.sizes):
            room = self._capacity()
            # What has just been released is not yet counted as free, so the first try goes by the nodes alone.
            is_first_try = i == 0 or self.sizes[i - 1] > room
            if not is_first_try:
                room = min(room, _bundles_that_fit(self.bundle, ray.available_resources()))
            if size <= room or size == self.sizes[-1]:
                yield size

    def _request(self, size: int, stack: ExitStack) -> Any:
        """A placement group that lasts as long as `stack`, and may still be pending. None if no slice is free."""
        tpu_slice = self.slice
        if tpu_slice is None:
            return _hold_placement_group(stack, [self.bundle] * size)
        with _blocking_incomplete_slices(tpu_slice):
            try:
                slices = tpu.slice_placement_group(
                    tpu_slice.shape,
                    tpu_slice.version,
                    self.bundle,
                    num_slices=size // tpu_slice.hosts,
                    head_reservation_timeout_s=_GRANT_TIMEOUT_SECONDS,
                )
            except (TimeoutError, ray.exceptions.RayError):
                return None
            except ValueError as error:
                raise UsageError(f"Ray refuses executor.tpu ({summary(error)}). Name another topology.") from error
        stack.callback(slices.shutdown)
        return slices.placement_group

    def _describe_need(self) -> str:
        if self.slice is not None:
            return f"{self.sizes[-1] // self.slice.hosts} whole slice(s) of {self.slice.pod_type}"
        return f"{self.sizes[-1]} worker(s) of {self._format_amounts(self.bundle)} each"

    def _describe_cluster(self) -> str:
        total = self._format_amounts(ray.cluster_resources())
        free = self._format_amounts(ray.available_resources())
        return (
            f"Its {len(live_nodes())} node(s) have {total}, which is room for {self._capacity()} worker(s), "
            f"and {free} are free."
        )

    def _format_amounts(self, resources: dict[str, float]) -> str:
        """Only of the resources that a worker needs."""
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in self.bundle)


def _hold_placement_group(stack: ExitStack, bundles: list[dict[str, float]], **options: Any) -> Any:
    group = placement_group(bundles, strategy="PACK", **options)
    stack.callback(remove_placement_group, group)
    return group


@contextmanager
def _blocking_incomplete_slices(tpu_slice: Slice) -> Iterator[None]:
    """Ray picks a slice by its first host, whether or not the others are alive. This holds the first hosts of those."""
    labels = [node["Labels"] for node in live_nodes() if node["Labels"].get(POD_TYPE_LABEL) == tpu_slice.pod_type]
    live_hosts_by_slice = Counter(node_labels.get(SLICE_LABEL) for node_labels in labels)
    with ExitStack() as stack:
        for name, live_hosts in live_hosts_by_slice.items():
            if name and live_hosts < tpu_slice.hosts:
                head_bundle: dict[str, float] = {f"TPU-{tpu_slice.pod_type}-head": 1}
                blocker = _hold_placement_group(stack, [head_bundle], bundle_label_selector=[{SLICE_LABEL: name}])
                blocker.wait(0.2)
        yield


def _free_slices_check(tpu_slice: Slice, workers: int) -> Callable[[], bool]:
    """A function that tells whether free slices have that many hosts. Between its polls of Ray it says no."""
    polled_at = time.monotonic()

    def has_free_slices() -> bool:
        nonlocal polled_at
        if time.monotonic() - polled_at < _SLICE_POLL_SECONDS:
            return False
        polled_at = time.monotonic()
        free_slices = tpu.get_num_ready_tpu_slices(tpu_slice.shape, tpu_slice.version)
        return bool(free_slices * tpu_slice.hosts >= workers)

    return has_free_slices


def _await_grant(group: Any, pause: Callable[[float], None]) -> bool:
    """Return whether Ray has granted the placement group in time."""
    ready = group.ready()
    deadline = time.monotonic() + _GRANT_TIMEOUT_SECONDS
    while not _is_ready(ready, timeout=0.1):
        pause(0)
        if time.monotonic() > deadline:
            return False
    return True


def _is_ready(reference: Any, timeout: float) -> bool:
    ready, _ = ray.wait([reference], timeout=timeout)
    return bool(ready)


def _bundles_that_fit(bundle: dict[str, float], resources: dict[str, float]) -> int:
    return min(math.floor(resources.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
