"""Logical axes: what a dimension means, and so which mesh axes split it."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_sharding.mesh.sizes import AXES
from meshwright_sharding.specs import Axes, Sizes, Spec, as_axes, as_spec, dividing

DEFAULTS: dict[str, Axes] = {
    "batch": ("dp", "fsdp", "ep"),
    "length": ("sp",),
    "kv_length": ("sp",),
    "heads": ("tp",),
    "kv_heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "expert": ("ep",),
    "embed": (),
    "head_dim": (),
}
INHERIT = "inherit"


class LogicalAxes:
    """The defaults with overrides. None, "" and [] mean unsharded, and "inherit" changes nothing.

    Decoding inherits from training, except that the query's length is unsharded.

    >>> axes = LogicalAxes({"mlp": None}, decode={"heads": ["tp", "sp"]})
    >>> axes.of("mlp"), axes.of("heads"), axes.of("heads", "decode"), axes.of("length", "decode")
    ((), ('tp',), ('tp', 'sp'), ())
    """

    def __init__(self, overrides: Mapping[str, Any] | None = None, *, decode: Mapping[str, Any] | None = None) -> None:
        train = _overridden(DEFAULTS, DEFAULTS, overrides)
        self._modes = {"train": train, "decode": _overridden(train | {"length": ()}, train, decode)}

    def of(self, name: str, mode: str = "train") -> Axes:
        """The mesh axes of a logical axis. A mesh axis stands for itself."""
        if mode not in self._modes:
            raise UsageError(f'The mode is "train" or "decode", not {mode!r}.')
        return self._modes[mode].get(name, (name,))

    def resolve(self, spec: Any, sizes: Sizes, mode: str = "train") -> Spec:
        """The spec in mesh axes, without those of size 1. An axis that two dimensions ask for goes to the first."""
        used: set[str] = set()
        resolved = []
        for names in as_spec(spec):
            axes = dict.fromkeys(axis for name in names for axis in self.of(name, mode))
            for axis in axes.keys() - {*sizes, *AXES}:
                raise UsageError(
                    f"{axis!r} is no axis of the mesh, and no logical one. {suggest(axis, [*sizes, *DEFAULTS])}"
                )
            if axes and axes.keys().isdisjoint(sizes) and {*sizes}.isdisjoint(AXES):
                raise UsageError(
                    f"{' and '.join(names)} would split nothing on a mesh of {', '.join(sizes)}. Name those axes, "
                    "or map logical ones to them with LogicalAxes."
                )
            resolved.append(tuple(axis for axis in axes if sizes.get(axis, 1) > 1 and axis not in used))
            used.update(axes)
        return tuple(resolved)

    def fit(self, spec: Any, shape: Sequence[int], sizes: Sizes, mode: str | None = None) -> Spec:
        """For an activation of this shape, without the axes that do not divide it. A length of 1 means decoding."""
        names = as_spec(spec)
        if len(names) != len(shape):
            raise UsageError(
                f"An array of shape {tuple(shape)} needs {len(shape)} axes, not {len(names)}. Use None for unsharded."
            )
        mode = mode or ("decode" if (("length",), 1) in zip(names, shape, strict=True) else "train")
        return tuple(
            dividing(axes, size, sizes) for axes, size in zip(self.resolve(names, sizes, mode), shape, strict=True)
        )


def is_known(name: str) -> bool:
    """Whether it is one of our mesh axes, or a logical one."""
    return name in AXES or name in DEFAULTS


def _overridden(base: dict[str, Axes], parent: dict[str, Axes], changes: Mapping[str, Any] | None) -> dict[str, Axes]:
    result = dict(base)
    for name, value in (changes or {}).items():
        if name not in DEFAULTS:
            raise UsageError(f"{name!r} is no logical axis. {suggest(name, DEFAULTS)}")
        result[name] = parent[name] if value == INHERIT else as_axes(value)
    return result
