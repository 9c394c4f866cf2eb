"""Logical axes: what a dimension means, and so which mesh axes split it."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_sharding.mesh.sizes import AXES
from meshwright_sharding.specs import Axes, Sizes, Spec, as_axes, as_spec, dividing_axes

#: The mesh axes of each logical axis.
DEFAULT_AXES: dict[str, Axes] = {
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
_INHERIT = "inherit"


class LogicalAxes:
    """Logical axis rules: the mesh axes that split "batch", "heads", "mlp" and so on, in training and in decoding.

    As a value, None, "" and [] mean unsharded, and "inherit" changes nothing.

    Args:
        overrides: By logical axis, the mesh axes that replace its default ones.
        decode: The same, while decoding. Decoding inherits from training, except that the query's "length" is
            unsharded.

    >>> axes = LogicalAxes({"mlp": None}, decode={"heads": ["tp", "sp"]})
    >>> axes.of("mlp"), axes.of("heads"), axes.of("heads", "decode"), axes.of("length", "decode")
    ((), ('tp',), ('tp', 'sp'), ())
    """

    def __init__(self, overrides: Mapping[str, Any] | None = None, *, decode: Mapping[str, Any] | None = None) -> None:
        training = _overridden(DEFAULT_AXES, overrides, inherited=DEFAULT_AXES)
        decoding = _overridden(training | {"length": ()}, decode, inherited=training)
        self._modes = {"train": training, "decode": decoding}

    def of(self, name: str, mode: str = "train") -> Axes:
        """The mesh axes of a logical axis.

        Args:
            name: A logical axis. A mesh axis stands for itself.
            mode: "train" or "decode".
        """
        if mode not in self._modes:
            raise UsageError(f'The mode is "train" or "decode", not {mode!r}.')
        return self._modes[mode].get(name, (name,))

    def resolve(self, spec: Any, sizes: Sizes, mode: str = "train") -> Spec:
        """Translate a spec into mesh axes, without those of size 1.

        An axis that two dimensions ask for goes to the first.

        Args:
            spec: For each dimension a logical axis, a mesh axis, a list of them, or None.
            sizes: The sizes of the mesh's axes by name.
            mode: "train" or "decode".

        >>> LogicalAxes().resolve(["batch", None, "mlp"], {"dp": 1, "fsdp": 4, "tp": 2})
        (('fsdp',), (), ('tp',))
        """
        used: set[str] = set()
        resolved = []
        for names in as_spec(spec):
            axes = tuple(dict.fromkeys(axis for name in names for axis in self.of(name, mode)))
            _check_against_mesh(names, axes, sizes)
            resolved.append(tuple(axis for axis in axes if sizes.get(axis, 1) > 1 and axis not in used))
            used.update(axes)
        return tuple(resolved)

    def fit(self, spec: Any, shape: Sequence[int], sizes: Sizes, mode: str | None = None) -> Spec:
        """As `resolve`, for an activation of this shape: axes that do not divide their dimension are left out.

        Args:
            spec: As for `resolve`, with an entry for every dimension.
            shape: The activation's shape.
            sizes: The sizes of the mesh's axes by name.
            mode: "train" or "decode". By default it is "decode" if the "length" is 1.
        """
        names = as_spec(spec)
        if len(names) != len(shape):
            raise UsageError(
                f"An array of shape {tuple(shape)} needs {len(shape)} axes, not {len(names)}. Use None for unsharded."
            )
        if not mode:
            is_one_token = any(name == ("length",) and size == 1 for name, size in zip(names, shape, strict=True))
            mode = "decode" if is_one_token else "train"
        resolved = self.resolve(names, sizes, mode)
        return tuple(dividing_axes(axes, size, sizes) for axes, size in zip(resolved, shape, strict=True))


def is_known_axis(name: str) -> bool:
    """Whether it is one of our mesh axes, or a logical one."""
    return name in AXES or name in DEFAULT_AXES


def _check_against_mesh(names: Axes, axes: Axes, sizes: Sizes) -> None:
    """`axes` are the mesh axes that one dimension's `names` stand for."""
    for axis in axes:
        if axis not in sizes and axis not in AXES:
            raise UsageError(
                f"{axis!r} is no axis of the mesh, and no logical one. {suggest(axis, [*sizes, *DEFAULT_AXES])}"
            )
    if axes and set(sizes).isdisjoint((*axes, *AXES)):
        raise UsageError(
            f"{' and '.join(names)} would split nothing on a mesh of {', '.join(sizes)}. Name those axes, "
            "or map logical ones to them with LogicalAxes."
        )


def _overridden(
    base: dict[str, Axes], overrides: Mapping[str, Any] | None, *, inherited: dict[str, Axes]
) -> dict[str, Axes]:
    result = dict(base)
    for name, value in (overrides or {}).items():
        if name not in DEFAULT_AXES:
            raise UsageError(f"{name!r} is no logical axis. {suggest(name, DEFAULT_AXES)}")
        result[name] = inherited[name] if value == _INHERIT else as_axes(value)
    return result
