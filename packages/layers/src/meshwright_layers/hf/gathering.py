"""Hands a model's parameters, gathered from all processes, to the one that writes them."""

from collections.abc import Callable

from meshwright.arrays import Array
from meshwright.modules import Module, backend_of, named_state
from meshwright.runtime.run import active
from meshwright.state_map import Index, whole

#: From a parameter's path and a place in its stack, to its values.
Reader = Callable[[str, tuple[int, ...]], Array]
#: From a checkpoint's name for a tensor and a box of it, to its values.
ByName = Callable[[str, Index], Array]


def write_once(model: Module, write: Callable[[Reader], None], by_name: ByName | None = None) -> None:
    """Call `write(read)` in one process, where `read(path, at)` gathers `parameter[at]` from all, or asks `by_name`."""
    read = _live_reader(model) if by_name is None else _named_reader(model, by_name)
    if active.run is None:
        write(read)
    else:
        active.run.on_rank_zero(write, lambda path, at: read(path, tuple(at)))


def _live_reader(model: Module) -> Reader:
    """Reads `parameter[at]` by path, as a NumPy array."""
    backend = backend_of(model)
    parameters = backend.parameters(model)
    return lambda path, at: backend.to_numpy(parameters[path].value, at)


def _named_reader(model: Module, read: ByName) -> Reader:
    """The same, from a source that knows tensors by name, and tied ones by the first."""
    parameters = backend_of(model).parameters(model)
    state = named_state(model)
    first = {item.identity: path for path, item in reversed(parameters.items())}

    def read_path(path: str, at: tuple[int, ...]) -> Array:
        index = (*(slice(i, i + 1) for i in at), *whole(parameters[path].value.shape[len(at) :]))
        return state.read_live(first[parameters[path].identity], index, read)[(0,) * len(at)]

    return read_path
