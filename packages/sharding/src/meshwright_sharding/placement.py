"""Decides, for a mesh, how each parameter is sharded. It needs only shapes, so the planner uses it too."""

import math
from dataclasses import dataclass
from functools import cached_property

from meshwright import UsageError
from meshwright.modules import join
from meshwright_sharding.inventory import Inventory, Part, Weight
from meshwright_sharding.mesh.sizes import choices, divisors, outside_axes
from meshwright_sharding.options import ShardingOptions
from meshwright_sharding.presets import TP_WHERE_EVEN
from meshwright_sharding.specs import (
    Axes,
    Sizes,
    Spec,
    automatic_spec,
    axes_in,
    ceil_div,
    describe,
    dimension_of,
    even_spec,
    shard_count,
    with_axis,
    without_axis,
)

#: The dimensions of a linear layer's weight. Split by tp, they make it column-parallel and row-parallel.
OUT = 0
IN = 1


@dataclass(frozen=True)
class PlacedWeight:
    """How one weight is sharded.

    Attributes:
        specs: A spec for each of the weight's parts.
        tp_dim: The dimension of the weight that tp splits, if any.
        split_in: Whether a layer is given only this device's input features.
        split_out: Whether it must give only this device's output features.
        note: Why it is not sharded as the rules request.
    """

    specs: tuple[Spec, ...]
    tp_dim: int | None
    split_in: bool
    split_out: bool
    note: str | None


def is_pipelined(weight: Weight, sizes: Sizes) -> bool:
    """Whether, in JAX, pp splits this stack between its layers."""
    return sizes["pp"] > 1 and weight.stacked_layers > 0 and weight.stacked_layers % sizes["pp"] == 0


class Placement:
    """An inventory, fitted to the sizes of a mesh.

    Attributes:
        storage_axis: fsdp, or dp under ZeRO. It splits only what is stored, which is all-gathered for use. tp and ep
            split the computation too.
        placed: The decision for each kind of weight.
    """

    def __init__(self, inventory: Inventory, sizes: Sizes, options: ShardingOptions) -> None:
        self.inventory = inventory
        self.sizes = sizes
        self._options = options
        self._axes = options.logical_axes()
        self.storage_axis = "dp" if options.zero else "fsdp"
        self.placed = {weight: self._place(weight) for weight in inventory.kinds}

    def uses(self, axis: str) -> bool:
        """Whether the axis splits any parameter."""
        return any(axis in axes_in(spec) for placed in self.placed.values() for spec in placed.specs)

    @cached_property
    def layers(self) -> dict[str, PlacedWeight]:
        """The decision for each linear layer, by its path."""
        return {weight.path: self.placed[weight] for weight in self.inventory.weights if weight.is_linear}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Each parameter's spec, by its path. Reading it also checks that weights which belong together agree."""
        specs: dict[str, Spec] = {}
        for weight in self.inventory.weights:
            specs.update(zip(weight.paths, self.placed[weight].specs, strict=True))
        self._check_tied(specs)
        self._check_experts()
        return specs

    def _check_tied(self, specs: dict[str, Spec]) -> None:
        first_paths: dict[int, str] = {}
        for path, spec in specs.items():
            first = first_paths.setdefault(self.inventory.identities[path], path)
            if specs[first] != spec:
                raise UsageError(
                    f"{first} and {path} are tied, but the partition rules make one {describe(specs[first])} "
                    f"and the other {describe(spec)}. Give them the same spec."
                )

    def _check_experts(self) -> None:
        for path, names in self.inventory.experts.items():
            tp_dims = [self.layers[join(path, name)].tp_dim for name in names]
            if all(dimension is None for dimension in tp_dims):
                continue
            if len(names) == 2:
                raise UsageError(
                    f"In {path}, tp cannot split the experts, whose gate and up layers are one tensor. Change "
                    "sharding.rules, and split them with mesh.ep or mesh.fsdp."
                )
            gate, up, down = names
            if tp_dims != [OUT, OUT, IN]:
                raise UsageError(
                    f"In {path}, tp must split the outputs of {gate} and {up} and the input of {down}, "
                    "or none of them. Change sharding.rules."
                )

    def _place(self, weight: Weight) -> PlacedWeight:
        requested = self._in_mesh_axes(weight)
        storage_dim = dimension_of("fsdp", requested)
        tp_dim, note = self._fit_tp(weight, dimension_of("tp", requested))
        specs = []
        for part in weight.parts:
            spec = self._compute_spec(weight, part, tp_dim)
            if storage_dim is not None and self._is_worth_storing_in_shards(weight, part):
                spec = self._with_storage_axis(weight, part, spec, storage_dim)
            spec = self._with_pipeline_axis(weight, part, spec)
            specs.append(self._with_outside_axes(weight, part, spec, requested))

        main_part = weight.parts[0]
        wants_storage_axis = storage_dim is not None and self._storage_axis_applies(main_part)
        if wants_storage_axis and self.storage_axis not in axes_in(specs[0]):
            note = note or f"replicated over {self.storage_axis}, which divides no dimension of {main_part.shape}"

        activations = self._axes.resolve(without_axis(weight.activation_spec, TP_WHERE_EVEN), self.sizes)
        for dimension, axes in enumerate(activations):
            if "tp" in axes and weight.is_linear:
                self._check_tp_divides(weight, dimension)
        return PlacedWeight(tuple(specs), tp_dim, "tp" in activations[IN], "tp" in activations[OUT], note)

    def _in_mesh_axes(self, weight: Weight) -> Spec:
        """The requested spec in mesh axes, where fsdp stands for the storage axis."""
        storage_size = self.sizes[self.storage_axis]
        if weight.requested is None:
            return automatic_spec(weight.shape, {"fsdp": storage_size, "tp": self.sizes["tp"]})
        requested = [
            self._settle_tp_where_even(names, size) for names, size in zip(weight.requested, weight.shape, strict=True)
        ]
        spec = self._axes.resolve(requested, {**self.sizes, "fsdp": max(2, storage_size)})
        if forbidden := [axis for axis in axes_in(spec) if axis in ("pp", "dp", "ep", "sp")]:
            raise UsageError(
                f"The partition rules split {weight.name} over {forbidden[0]}, but prepare splits a weight only over "
                "fsdp, tp and the axes of outside strategies, and stacks of experts over ep by itself. Change "
                "sharding.rules, or use meshwright_sharding.shard."
            )
        return spec

    def _settle_tp_where_even(self, names: Axes, size: int) -> Axes:
        if size % self.sizes["tp"]:
            return tuple(name for name in names if name != TP_WHERE_EVEN)
        return tuple("tp" if name == TP_WHERE_EVEN else name for name in names)

    def _fit_tp(self, weight: Weight, dimension: int | None) -> tuple[int | None, str | None]:
        """The dimension that tp can split, given the requested one, and the reason if it is another."""
        if dimension is None:
            return None, None
        tp = self.sizes["tp"]
        size = weight.shape[dimension]
        if size % tp and weight.requested and "vocab" in weight.requested[dimension]:
            return self._fit_uneven_vocabulary(weight, dimension)
        self._check_tp_divides(weight, dimension)
        if weight.is_linear:
            shard_size = size // tp
            block_size = weight.block_sizes[dimension]
            head_size = weight.head_sizes[dimension]
            if shard_size % block_size:
                return None, f"replicated over tp, which would cut its quantization blocks of {block_size}"
            if shard_size % head_size:
                return None, f"replicated over tp, which would cut its heads of {head_size}"
        return dimension, None

    def _fit_uneven_vocabulary(self, weight: Weight, dimension: int) -> tuple[int | None, str | None]:
        """PyTorch takes uneven shards if none is empty. JAX takes only even ones."""
        tp = self.sizes["tp"]
        vocab = weight.shape[dimension]
        if self.inventory.framework == "torch":
            if ceil_div(vocab, tp) * (tp - 1) < vocab:
                return dimension, None
        else:
            for other, size in enumerate(weight.shape):
                if size % tp == 0:
                    return other, f"split along its width, since tp does not divide the vocabulary of {vocab}"
        return None, f"replicated over tp, which does not divide {weight.shape}"

    def _check_tp_divides(self, weight: Weight, dimension: int) -> None:
        size = weight.shape[dimension]
        if size % self.sizes["tp"]:
            raise UsageError(
                f"mesh.tp = {self.sizes['tp']} does not divide the {size} features of {weight.name}. "
                f"Use {choices(divisors(size))}, or shard with mesh.fsdp."
            )

    def _compute_spec(self, weight: Weight, part: Part, tp_dim: int | None) -> Spec:
        """The spec with only the axes that split the computation: ep and tp."""
        spec: list[Axes] = [()] * len(part.shape)
        if weight.grouped:
            spec[len(weight.stack) - 1] = self._axes.resolve(["expert"], self.sizes)[0]
        dimension = None if tp_dim is None else part.dimensions[tp_dim]
        if dimension is not None:
            spec[dimension] = ("tp",)
        return tuple(spec)

    def _storage_axis_applies(self, part: Part) -> bool:
        """ZeRO shards only what trains."""
        return self.sizes[self.storage_axis] > 1 and (part.trainable or not self._options.zero)

    def _is_worth_storing_in_shards(self, weight: Weight, part: Part) -> bool:
        shape = part.shape[len(weight.stack) :]
        is_vector_of_layer = weight.is_linear and (len(shape) == 1 or part.role == "bias")
        if is_vector_of_layer or math.prod(shape) < self._options.min_size:
            return False
        return self._storage_axis_applies(part)

    def _with_storage_axis(self, weight: Weight, part: Part, spec: Spec, storage_dim: int) -> Spec:
        axis = self.storage_axis
        candidates = (part.dimensions[storage_dim], *part.dimensions)
        dimension = next(candidate for candidate in candidates if candidate is not None)
        even = even_spec(part.shape, with_axis(spec, dimension, axis), self.sizes, first=len(weight.stack))
        if self.inventory.framework != "torch":
            return even
        # FSDP2 pads the first dimension, and copies least when it shards that one.
        first_has_room = dimension == 0 and part.shape[0] >= shard_count((*spec[0], axis), self.sizes)
        is_uneven = any(size % shard_count(axes, self.sizes) for size, axes in zip(part.shape, spec, strict=True))
        if first_has_room or is_uneven or axis not in axes_in(even):
            return with_axis(spec, 0, axis)
        return even

    def _with_pipeline_axis(self, weight: Weight, part: Part, spec: Spec) -> Spec:
        """In JAX, pp stores any matrix that is in no stage in shards, as fsdp does."""
        if self.inventory.framework == "torch" or self.sizes["pp"] == 1:
            return spec
        if is_pipelined(weight, self.sizes):
            return with_axis(spec, 0, "pp")
        first = len(weight.stack)
        shape = part.shape[first:]
        if len(shape) < 2 or math.prod(shape) < self._options.min_size:
            return spec
        return even_spec(part.shape, with_axis(spec, first, "pp"), self.sizes, first=first)

    def _with_outside_axes(self, weight: Weight, part: Part, spec: Spec, requested: Spec) -> Spec:
        """Add the axes of outside strategies that the rule names, which must split the parameter evenly."""
        for dimension, axes in zip(part.dimensions, requested, strict=False):
            if dimension is None:
                continue
            for axis in outside_axes(axes):
                spec = with_axis(spec, dimension, axis)
                if part.shape[dimension] % shard_count(spec[dimension], self.sizes):
                    raise UsageError(
                        f"mesh.{axis} = {self.sizes[axis]} does not divide {weight.name}, of shape {part.shape}, as "
                        "the partition rules ask. Change the size or sharding.rules."
                    )
        return spec
