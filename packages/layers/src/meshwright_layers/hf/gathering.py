"""Gathers a model's parameters from all processes, for the one that writes them."""

from collections.abc import Callable

from meshwright.arrays import Array
from meshwright.files.host_arrays import release_pages
from meshwright.modules import Module, backend_of, named_state
from meshwright.runtime.run import active
from meshwright.state_map import Index, full_index

#: `read(path, at)` gives `parameter[at]`, where `at` is a position in a stack of layers.
Reader = Callable[[str, tuple[int, ...]], Array]
#: `read(name, slices)` gives a slice of the tensor that a checkpoint has under that name.
ByName = Callable[[str, Index], Array]


def write_once(model: Module, write: Callable[[Reader], None], by_name: ByName | None = None) -> None:
    """Call `write(read)` on rank 0 alone. `read` gathers a parameter from all processes, or asks `by_name` for it."""
    read = reader_of(model, by_name)
    if active.run is None:
        write(read)
    else:
        active.run.on_rank_zero(write, lambda path, at: read(path, tuple(at)))


def reader_of(model: Module, by_name: ByName | None) -> Reader:
    """Reads the model's own parameters, or those that `by_name` has."""
    return _live_reader(model) if by_name is None else _named_reader(model, by_name)


def stacked_index(at: tuple[int, ...], index: Index) -> Index:
    """The slices of a stack that select `index` of its layer `at`.

    >>> stacked_index((2,), (slice(0, 8),))
    (slice(2, 3, None), slice(0, 8, None))
    """
    return (*(slice(position, position + 1) for position in at), *index)


def unstacked(values: Array, at: tuple[int, ...]) -> Array:
    """Drop the axes of length 1 that `stacked_index` leaves."""
    return values[(0,) * len(at)]


def _live_reader(model: Module) -> Reader:
    """Reads the model's own parameters, as NumPy arrays."""
    backend = backend_of(model)
    parameters = backend.parameters(model)

    def read(path: str, at: tuple[int, ...]) -> Array:
        release_pages()
        return backend.to_numpy(parameters[path].value, at)

    return read


def _named_reader(model: Module, read: ByName) -> Reader:
    """Reads from a source that knows tensors by name, and tied ones by their first name."""
    parameters = backend_of(model).parameters(model)
    state = named_state(model)
    first_paths = {parameter.identity: path for path, parameter in reversed(parameters.items())}

    def read_path(path: str, at: tuple[int, ...]) -> Array:
        parameter = parameters[path]
        index = stacked_index(at, full_index(parameter.value.shape[len(at) :]))
        return unstacked(state.read_live(first_paths[parameter.identity], index, read), at)

    return read_path
