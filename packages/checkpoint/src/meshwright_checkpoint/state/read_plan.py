"""The tensors that a restore will read. They are compared with their targets first, and then read all together."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from meshwright import MeshwrightError
from meshwright.arrays import Array
from meshwright.files.host_arrays import Host, disk_of, uses_disk
from meshwright.state_map import Index, extent
from meshwright_checkpoint.arrays import aligned_empty, backend_of
from meshwright_checkpoint.manifest import DTYPES
from meshwright_checkpoint.reading import ReadRequest, Saved
from meshwright_checkpoint.state.places import Place

#: A function that gives a value once it is known: in a restore, once everything has been read.
Deferred = Callable[[], Any]


class Mismatches(list[str]):
    """The ways in which a checkpoint does not fit a state, as phrases for an error."""

    def report(self, description: str) -> Deferred:
        """Add one. The result stands in for the value that cannot be restored, and is never called."""
        self.append(description)
        return lambda: None


class ReadPlan:
    """Collects the reads from one saved step. A tensor that does not fit its target goes to `mismatches`."""

    def __init__(self, saved: Saved, mismatches: Mismatches) -> None:
        self._saved = saved
        self._mismatches = mismatches
        self._requests: list[ReadRequest] = []
        #: The names of the tensors that have found a target.
        self.used_names: set[str] = set()

    def has(self, place: Place, target: Array) -> bool:
        """Whether the checkpoint has this array's tensors, in its shape."""
        shape, _ = backend_of(target).describe(target)
        tensors = self._saved.manifest.tensors
        return all(name in tensors and tensors[name].shape == sizes for name, sizes in place.shapes(shape).items())

    def fill(self, place: Place, target: Array, *, any_dtype: bool = False) -> Deferred:
        """Plan to restore an array. The result gives `target`, filled, or a new array if it is immutable.

        Where it is cheap, the tensors are read twice: to verify them, and then straight into the target.
        """
        if place.is_absent:
            self.values_for(place, target, any_dtype=any_dtype)
            return lambda: target
        backend = backend_of(target)
        saved_dtype = getattr(self._saved.manifest.tensors.get(place.label), "dtype", None)
        keeps_dtype = not any_dtype or saved_dtype == backend.describe(target)[1]
        view = backend.writable_view(target) if self._saved.is_cached and keeps_dtype else None
        values = self.values_for(place, target, any_dtype=any_dtype, out=view)
        if view is not None:
            return lambda: target
        return lambda: backend.fill(target, values())

    def values_for(self, place: Place, target: Array, *, any_dtype: bool = False, out: Array = None) -> Deferred:
        """Plan to read the boxes that this process has of `target`. The result gives their values, in NumPy.

        With `any_dtype` they have the checkpoint's dtype. With `out`, the one box is read into that.
        """
        backend = backend_of(target)
        shape, dtype = place.describe(target)
        for name, expected_shape in place.shapes(shape).items():
            tensor = self._saved.manifest.tensors.get(name)
            if tensor is None:
                return self._mismatches.report(f"it lacks {name}")
            if tensor.shape != expected_shape and not _holds_part_of_a_tensor(place):
                return self._mismatches.report(f"{name} was {tensor.shape} and is {expected_shape}")
            if tensor.dtype != dtype and not any_dtype:
                return self._mismatches.report(f"{name} was {tensor.dtype} and is {dtype}")
            self.used_names.add(name)
            # The array's other tensors must have the first one's dtype.
            dtype = tensor.dtype
            any_dtype = False
        if place.is_absent:
            return list
        view = backend.writable_view(target) if uses_disk() else None
        disk = None if view is None else disk_of(view.ctypes.data)
        return self.request(place, backend.local_boxes(target), dtype, out, disk)

    def request(
        self, place: Place, boxes: list[Index], dtype: str, out: Array = None, disk: Host | None = None
    ) -> Deferred:
        """Plan to read these boxes, with no comparison. The result gives their values, in NumPy, on `disk` if given."""
        in_place = out is not None
        allocate = aligned_empty if disk is None else disk.zeros
        buffers = [out] if in_place else [allocate(extent(box), DTYPES[dtype]) for box in boxes]
        for box, buffer in zip(boxes, buffers, strict=True):
            for name, overlap in place.overlaps(box):
                self._requests.append(ReadRequest(name, overlap.index, overlap.of(buffer), verify_only=in_place))
        return lambda: [buffers.pop(0) for _ in boxes]  # Each is freed as soon as it has been used.

    def check_all_used(self, prefix: str, *, ignore: Callable[[str], bool]) -> None:
        """Report the checkpoint's tensors under `prefix` that have found no target."""
        for name in self._saved.manifest.tensors:
            if name.startswith(prefix) and name not in self.used_names and not ignore(name):
                self._mismatches.report(f"the state lacks {name}")

    def read_and_verify(self) -> None:
        """The first pass, which verifies every tensor and changes no target."""
        self._saved.read_all(self._requests)
        self._requests = [replace(request, verify_only=False) for request in self._requests if request.verify_only]

    def read_in_place(self) -> None:
        """The second pass, which reads straight into the targets that allow it."""
        try:
            self._saved.read_all(self._requests)
        except MeshwrightError as error:
            raise MeshwrightError(
                f"{error}, though it was whole a moment ago. The state is now only part restored."
            ) from None


def _holds_part_of_a_tensor(place: Place) -> bool:
    return any(piece.part for piece in place.layout.by_live[place.live])
