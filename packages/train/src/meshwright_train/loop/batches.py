"""Iterates over a loop's batches, epoch after epoch, and finds its position again after a resume."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from meshwright import UsageError
from meshwright_checkpoint.state import Parts, PerProcess
from meshwright_checkpoint.state.kinds import Holder, generators, kind_of

END = object()


class Batches:
    """A resumable stream of batches.

    Args:
        source: None, a function of the finished steps, a list, a loader with a state dict, or any iterable. The last
            is read again up to its position, with the random generators as they were when its epoch began.

    Attributes:
        state: What a snapshot holds of the stream.
        length: The batches in an epoch, or None if that is not known.
    """

    def __init__(self, source: Any) -> None:
        if not (source is None or callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise UsageError(f"batches is a {type(source).__name__}. Pass an iterable, or a function of the step.")
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._is_indexed = source is None or isinstance(source, list | tuple) or _is_function(source)
        self._has_state_dict = not self._is_indexed and isinstance(kind_of(source), Holder)
        self._position = {"epoch": 0, "taken": 0}
        if self._is_indexed:
            self.state = Parts()
        elif self._has_state_dict:
            self.state = Parts(place=self._position, loader=PerProcess(source))
        else:
            self._epoch_rng_states = Parts({name: PerProcess(None) for name in self._generators()})
            self.state = Parts(place=self._position, random=self._epoch_rng_states)
        self.length = _length_of(source)
        if self.length == 0:
            raise UsageError("There are no batches. Check the data, and the loader's drop_last.")

    def take(self, step: int) -> Any:
        """The batch that follows `step` finished steps, or `END` if an iterator has run out."""
        source = self._source
        if source is None:
            return step
        if self._is_indexed:
            return source(step) if callable(source) else source[step % len(source)]
        if self._iterator is None:
            self._iterator = self._resume_epoch()
        batch = next(self._iterator, END)
        if batch is END and not isinstance(source, Iterator):
            self._position["epoch"] += 1
            self._position["taken"] = 0
            self._iterator = self._begin_epoch()
            batch = next(self._iterator, END)
        if batch is not END:
            self._position["taken"] += 1
        return batch

    def _begin_epoch(self) -> Iterator[Any]:
        for owner in self._loader_and_sampler().values():
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(self._position["epoch"])
        if not self._has_state_dict:
            for name, generator in self._generators().items():
                self._epoch_rng_states[name] = PerProcess(generator.get())
        iterator: Iterator[Any] = iter(self._source)
        return iterator

    def _resume_epoch(self) -> Iterator[Any]:
        """Skip the batches that were taken, under the epoch's random state, and then put the present one back."""
        if self._has_state_dict or not self._position["taken"]:
            return self._begin_epoch()
        present_states = [(generator, generator.get()) for generator in generators().values()]
        for name, generator in self._generators().items():
            saved = self._epoch_rng_states.get(name)
            if saved is not None and saved.value is not None:
                generator.set(saved.value)
        iterator = self._begin_epoch()
        for _ in islice(iterator, self._position["taken"]):
            pass
        for generator, state in present_states:
            generator.set(state)
        return iterator

    def _loader_and_sampler(self) -> dict[str, Any]:
        return {"loader": self._source, "sampler": getattr(self._source, "sampler", None)}

    def _generators(self) -> dict[str, Holder]:
        """The global random generators, and those of the loader and its sampler."""
        kinds = {name: kind_of(getattr(owner, "generator", None)) for name, owner in self._loader_and_sampler().items()}
        return generators() | {name: kind for name, kind in kinds.items() if isinstance(kind, Holder)}


def _is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def _length_of(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A DataLoader of a data set that has no length.
        return None
