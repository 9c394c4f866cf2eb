"""Rewinds a block's state, so that recomputing it meets what its first pass met, and leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# A larger buffer that seems unchanged is taken for a constant. A small one may be a batch norm's statistics, which
# change without a new version.
_SMALL_BUFFER_SIZE = 2**16
_PLAIN_TYPES = bool, int, float


class BlockState:
    """A block's buffers and plain attributes before a pass: running statistics, power iterations, counters."""

    def __init__(self, block: nn.Module) -> None:
        self._attributes = {
            module: {name: value for name, value in vars(module).items() if type(value) in _PLAIN_TYPES}
            for module in block.modules()
        }
        self._buffers = {
            (module, name): (buffer, buffer._version, buffer.clone())
            for module in self._attributes
            for name, buffer in module.named_buffers(recurse=False)
            # FP8 takes maxima, which a second pass leaves as they are.
            if buffer.numel() and not buffer.is_inference() and not name.startswith("fp8_")
        }

    def forget_large_constants(self) -> None:
        """After the pass, free the copies of large buffers that it has not changed."""
        for (module, name), (buffer, version, _) in list(self._buffers.items()):
            if buffer.numel() > _SMALL_BUFFER_SIZE and getattr(module, name) is buffer and buffer._version == version:
                del self._buffers[module, name]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, the block has its state from before the pass. Afterwards it has its current state again."""
        current_attributes = {module: dict(vars(module)) for module in self._attributes}
        current_buffers = {(module, name): getattr(module, name) for module, name in self._buffers}
        for module, attributes in self._attributes.items():
            vars(module).update(attributes)
        for (module, name), (_, _, copy) in self._buffers.items():
            setattr(module, name, copy.clone())
        try:
            yield
        finally:
            for (module, name), buffer in current_buffers.items():
                setattr(module, name, buffer)
            for module, attributes in current_attributes.items():
                vars(module).update(attributes)
