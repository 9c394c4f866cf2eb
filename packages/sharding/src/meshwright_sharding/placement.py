"""Decides, for a mesh, how each parameter is split. It needs only shapes, so the planner uses it too."""

import math
from dataclasses import dataclass
from functools import cached_property

from meshwright import UsageError
from meshwright.modules import join
from meshwright_sharding.inventory import Inventory, Part, Weight
from meshwright_sharding.mesh.sizes import choices, divisors, outside_axes
from meshwright_sharding.options import ShardingOptions
from meshwright_sharding.presets import WHERE_EVEN
from meshwright_sharding.specs import Axes, Sizes, Spec, automatic_spec, axes_in, describe, evened, ways

OUT = 0
IN = 1


@dataclass(frozen=True)
class Placed:
    """A weight's specs, one for each part. tp cuts its dimension `cut`, and `note` says why it does not.

    `split_in` and `split_out` say whether a layer is given, and must give, only this device's features.
    """

    specs: tuple[Spec, ...]
    cut: int | None
    split_in: bool
    split_out: bool
    note: str | None


class Placement:
    """`layers` is keyed by the paths of linear layers, and `specs` by those of parameters.

    tp and ep split the computing. The `storage` axis only splits what is kept, and is gathered for use.
    """

    def __init__(self, inventory: Inventory, sizes: Sizes, options: ShardingOptions) -> None:
        self.inventory = inventory
        self.sizes = sizes
        self._options = options
        self._axes = options.logical_axes()
        self.storage = "dp" if options.zero else "fsdp"
        self.placed = {weight: self._place(weight) for weight in inventory.kinds}

    def uses(self, axis: str) -> bool:
        return any(axis in axes_in(spec) for placed in self.placed.values() for spec in placed.specs)

    @cached_property
    def layers(self) -> dict[str, Placed]:
        return {weight.path: self.placed[weight] for weight in self.inventory.weights if weight.is_linear}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Asking for them also checks that weights which belong together agree."""
        specs: dict[str, Spec] = {}
        first: dict[int, str] = {}
        for weight in self.inventory.weights:
            for path, spec in zip(weight.paths, self.placed[weight].specs, strict=True):
                specs[path] = spec
                if specs[twin := first.setdefault(self.inventory.identities[path], path)] != spec:
                    raise UsageError(
                        f"{twin} and {path} are tied, but the partition rules make one {describe(specs[twin])} "
                        f"and the other {describe(spec)}. Give them the same spec."
                    )
        for path, names in self.inventory.experts.items():
            if [self.layers[join(path, name)].cut for name in names] not in ([OUT, OUT, IN], [None] * 3):
                raise UsageError(
                    f"In {path}, tp must split the outputs of {names[0]} and {names[1]} and the input of {names[2]}, "
                    "or none of them. Change sharding.rules."
                )
        return specs

    def _place(self, weight: Weight) -> Placed:
        asked = self._resolved(weight)
        cut = next((i for i, axes in enumerate(asked) if "tp" in axes), None)
        note = None
        stored = next((i for i, axes in enumerate(asked) if "fsdp" in axes), None)
        if cut is not None:
            cut, note = self._cut(weight, cut)
        specs = tuple(
            self._with_outside_axes(weight, part, asked, self._spec(weight, part, cut, stored)) for part in weight.parts
        )
        wanted = (
            stored is not None
            and self.sizes[self.storage] > 1
            and (weight.parts[0].trainable or not self._options.zero)
        )
        if wanted and self.storage not in axes_in(specs[0]):
            note = note or f"replicated over {self.storage}, which divides no dimension of {weight.parts[0].shape}"
        flow = self._axes.resolve(_without(weight.flow, WHERE_EVEN), self.sizes)
        for i in (i for i, axes in enumerate(flow) if "tp" in axes and weight.is_linear):
            self._check_even(weight, i)
        return Placed(specs, cut, "tp" in flow[IN], "tp" in flow[OUT], note)

    def _resolved(self, weight: Weight) -> Spec:
        """The rule's spec in mesh axes, where fsdp stands for the storage axis."""
        sizes = {**self.sizes, "fsdp": max(2, self.sizes[self.storage])}
        if weight.asked is None:
            return automatic_spec(weight.shape, {"fsdp": self.sizes[self.storage], "tp": self.sizes["tp"]})
        asked = tuple(
            tuple(name if name != WHERE_EVEN else "tp" * (size % sizes["tp"] == 0) for name in names)
            for names, size in zip(weight.asked, weight.shape, strict=True)
        )
        spec = self._axes.resolve(asked, sizes)
        if others := [axis for axis in axes_in(spec) if axis in ("dp", "ep", "sp")]:
            raise UsageError(
                f"The partition rules split {weight.name} over {others[0]}, but prepare splits a weight only over "
                "fsdp, tp and the axes of outside strategies, and stacks of experts over ep by itself. Change "
                "sharding.rules, or use meshwright_sharding.shard."
            )
        return spec

    def _with_outside_axes(self, weight: Weight, part: Part, asked: Spec, spec: Spec) -> Spec:
        """Adds the axes of outside strategies that the rule names, which must split the parameter evenly."""
        for dimension, axes in zip(part.dimensions, asked, strict=False):
            if dimension is None:
                continue
            for axis in outside_axes(axes):
                spec = _adding(list(spec), dimension, axis)
                if part.shape[dimension] % ways(spec[dimension], self.sizes):
                    raise UsageError(
                        f"mesh.{axis} = {self.sizes[axis]} does not divide {weight.name}, of shape {part.shape}, as "
                        "the partition rules ask. Change the size or sharding.rules."
                    )
        return spec

    def _cut(self, weight: Weight, cut: int) -> tuple[int | None, str | None]:
        tp = self.sizes["tp"]
        size = weight.shape[cut]
        if size % tp and weight.asked and "vocab" in weight.asked[cut]:
            if self.inventory.framework == "torch" and -(-size // tp) * (tp - 1) < size:
                return cut, None
            other = next((i for i, n in enumerate(weight.shape) if n % tp == 0), None)
            if other is None or self.inventory.framework == "torch":
                return None, f"replicated over tp, which does not divide {weight.shape}"
            return other, f"split along its width, since tp does not divide the vocabulary of {size}"
        self._check_even(weight, cut)
        if weight.is_linear and size // tp % weight.blocks[cut]:
            return None, f"replicated over tp, which would cut its quantization blocks of {weight.blocks[cut]}"
        if weight.is_linear and size // tp % weight.heads[cut]:
            return None, f"replicated over tp, which would cut its heads of {weight.heads[cut]}"
        return cut, None

    def _check_even(self, weight: Weight, dimension: int) -> None:
        if (size := weight.shape[dimension]) % self.sizes["tp"]:
            raise UsageError(
                f"mesh.tp = {self.sizes['tp']} does not divide the {size} features of {weight.name}. "
                f"Use {choices(divisors(size))}, or shard with mesh.fsdp."
            )

    def _spec(self, weight: Weight, part: Part, cut: int | None, stored: int | None) -> Spec:
        spec: list[Axes] = [()] * len(part.shape)
        if weight.grouped:
            spec[len(weight.stack) - 1] = self._axes.resolve(["expert"], self.sizes)[0]
        if cut is not None and (dimension := part.dimensions[cut]) is not None:
            spec[dimension] = ("tp",)
        own = part.shape[len(weight.stack) :]
        too_small = math.prod(own) < self._options.min_size or (
            weight.is_linear and (len(own) == 1 or part.role == "bias")
        )
        ways_stored = self.sizes[self.storage]
        if stored is None or too_small or ways_stored == 1 or (self._options.zero and not part.trainable):
            return tuple(spec)
        wanted = part.dimensions[stored]
        dimension = next(i for i in (wanted, *part.dimensions) if i is not None)
        even = [size - size % ways(axes, self.sizes) for size, axes in zip(part.shape, spec, strict=True)]
        result = evened(part.shape, _adding(spec, dimension, self.storage), self.sizes, len(weight.stack))
        if self.inventory.framework == "torch":
            # FSDP2 pads the first dimension, and copies least when it shards that one.
            roomy = dimension == 0 and part.shape[0] >= ways((*spec[0], self.storage), self.sizes)
            if roomy or even != list(part.shape) or self.storage not in axes_in(result):
                return _adding(spec, 0, self.storage)
        return result


def _adding(spec: list[Axes], dimension: int, axis: str) -> Spec:
    return tuple((*axes, axis) if i == dimension else axes for i, axes in enumerate(spec))


def _without(spec: Spec, axis: str) -> Spec:
    return tuple(tuple(name for name in axes if name != axis) for axes in spec)
