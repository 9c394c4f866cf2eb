"""A recomputed block meets the state that its first pass met, and leaves no trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# A larger buffer that seems unchanged is taken for a constant. A batch norm's change without a new version.
_SMALL = 2**16
_PLAIN = bool, int, float


class BlockState:
    """A block's buffers and plain attributes before a pass: running statistics, power iterations, counters."""

    def __init__(self, block: nn.Module) -> None:
        self._plain = {
            module: {name: value for name, value in vars(module).items() if type(value) in _PLAIN}
            for module in block.modules()
        }
        self._buffers = {
            (module, name): (buffer, buffer._version, buffer.clone())
            for module in self._plain
            for name, buffer in module.named_buffers(recurse=False)
            # FP8 takes maxima, which a second pass leaves as they are.
            if buffer.numel() and not buffer.is_inference() and not name.startswith("fp8_")
        }

    def forget_large_constants(self) -> None:
        for (module, name), (buffer, version, _) in list(self._buffers.items()):
            if buffer.numel() > _SMALL and getattr(module, name) is buffer and buffer._version == version:
                del self._buffers[module, name]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        attributes = {module: dict(vars(module)) for module in self._plain}
        buffers = {(module, name): getattr(module, name) for module, name in self._buffers}
        for module, plain in self._plain.items():
            vars(module).update(plain)
        for (module, name), (_, _, copy) in self._buffers.items():
            setattr(module, name, copy.clone())
        try:
            yield
        finally:
            for (module, name), buffer in buffers.items():
                setattr(module, name, buffer)
            for module, own in attributes.items():
                vars(module).update(own)
