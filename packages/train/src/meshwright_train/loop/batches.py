"""Goes through a loop's batches, epoch after epoch, and finds its place again after a resume."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from meshwright import UsageError
from meshwright_checkpoint.state import Parts, PerProcess
from meshwright_checkpoint.state.kinds import Holder, generators, kind_of

END = object()


class Batches:
    """The source is None, a function of the finished steps, a list, a loader with a state dict, or any iterable.

    The last is gone through again up to its place, with the random generators as they were when its epoch began.
    """

    def __init__(self, source: Any) -> None:
        if not (source is None or callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise UsageError(f"batches is a {type(source).__name__}. Pass an iterable, or a function of the step.")
        self._source = source
        self._iterator = None
        self._is_indexed = source is None or isinstance(source, list | tuple) or _is_function(source)
        self._has_state = not self._is_indexed and isinstance(kind_of(source), Holder)
        self._place = {"epoch": 0, "taken": 0}
        self._start = Parts({} if self._is_indexed else {name: PerProcess(None) for name in self._generators()})
        self.state = Parts() if self._is_indexed else Parts(place=self._place, random=self._start)
        if self._has_state:
            self.state = Parts(place=self._place, loader=PerProcess(source))
        try:
            self.length = len(source) if isinstance(source, Sized) else None
        except TypeError:  # A DataLoader of a data set that has none.
            self.length = None
        if self.length == 0:
            raise UsageError("There are no batches. Check the data, and the loader's drop_last.")

    def take(self, step: int) -> Any:
        """END if an iterator has run out."""
        source = self._source
        place = self._place
        if self._is_indexed:
            return step if source is None else source(step) if callable(source) else source[step % len(source)]
        if self._iterator is None:
            self._iterator = self._resumed()
        if (batch := next(self._iterator, END)) is END and not isinstance(source, Iterator):
            place.update(epoch=place["epoch"] + 1, taken=0)
            self._iterator = self._begun()
            batch = next(self._iterator, END)
        place["taken"] += batch is not END
        return batch

    def _begun(self) -> Any:
        for owner in (self._source, getattr(self._source, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(self._place["epoch"])  # type: ignore[union-attr]
        if not self._has_state:
            self._start.update({name: PerProcess(holder.get()) for name, holder in self._generators().items()})
        return iter(self._source)

    def _resumed(self) -> Any:
        if self._has_state or not self._place["taken"]:
            return self._begun()
        now = [(holder, holder.get()) for holder in generators().values()]
        for name, holder in self._generators().items():
            if name in self._start and self._start[name].value is not None:
                holder.set(self._start[name].value)
        for _ in islice(iterator := self._begun(), self._place["taken"]):
            pass
        for holder, state in now:
            holder.set(state)
        return iterator

    def _generators(self) -> dict[str, Holder]:
        owners = {"loader": self._source, "sampler": getattr(self._source, "sampler", None)}
        own = {name: kind_of(getattr(owner, "generator", None)) for name, owner in owners.items()}
        return generators() | {name: kind for name, kind in own.items() if isinstance(kind, Holder)}


def _is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)
