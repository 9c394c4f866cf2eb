"""What one device holds of a model under a mesh: shards of its parameters, and parts of its layers."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes  # noqa: F401 - it gives NumPy the name bfloat16
import numpy as np

from meshwright_sharding.inventory import Part, Weight
from meshwright_sharding.offload import is_offloaded_in_jax
from meshwright_sharding.placement import IN, OUT, PlacedWeight
from meshwright_sharding.specs import Spec, axes_in, shard_count, shard_shape
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.fully_sharded import is_managed_by_fsdp

_DORA_ROLE = "lora_magnitude_vector"


@dataclass(frozen=True)
class ParameterShard:
    """A device's shard of each of some like parameters.

    Attributes:
        count: How many such parameters the model has.
        shape: The shape that a device stores.
        compute_numel: The elements that it computes with, once FSDP or ZeRO has all-gathered them.
        in_block: Whether they are in the transformer's blocks.
    """

    weight: Weight
    part: Part
    spec: Spec
    count: int
    shape: tuple[int, ...]
    compute_numel: int
    in_block: bool

    @cached_property
    def stored_numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def itemsize(self) -> int:
        return np.dtype(self.part.dtype).itemsize

    @cached_property
    def is_gathered(self) -> bool:
        in_a_layer = self.spec[len(self.weight.stack) :]
        return "pp" in axes_in(in_a_layer) or any(axis in ("fsdp", "dp") for axis in axes_in(self.spec))

    @cached_property
    def is_matrix(self) -> bool:
        """Whether it is a matrix of floats, or a stack of them."""
        ndim = len(self.part.shape) - len(self.weight.stack)
        return ndim > 1 and self.part.dtype.startswith(("float", "bfloat"))


@dataclass(frozen=True, eq=False)
class Layer:
    """A kind of linear layer in the blocks.

    Attributes:
        per_block: How many a block has, on average.
        inputs: Its input features on a device.
        outputs: Its output features on a device.
        rows_per_token: How many rows it computes for each token, which is more than 1 for experts.
    """

    weight: Weight
    placed: PlacedWeight
    per_block: float
    in_attention: bool
    inputs: int
    outputs: int
    rows_per_token: int

    @property
    def lora_rank(self) -> int:
        return next((part.shape[-2] for part in self.weight.parts if part.role == "lora_A.weight"), 0)

    @property
    def has_dora(self) -> bool:
        return any(part.role == _DORA_ROLE for part in self.weight.parts)

    @property
    def saves_input(self) -> bool:
        """Whether the backward pass needs its input."""
        return any(part.trainable and part.role != "bias" for part in self.weight.parts)


def total_inputs(layers: list[Layer]) -> float:
    """The elements that these layers read, for one token in one block."""
    return float(sum(layer.inputs * layer.rows_per_token * layer.per_block for layer in layers))


def total_outputs(layers: list[Layer]) -> float:
    """The elements that they write."""
    return float(sum(layer.outputs * layer.rows_per_token * layer.per_block for layer in layers))


def total_lora_ranks(layers: list[Layer]) -> float:
    """The elements between their adapters' two matmuls."""
    return float(sum(layer.lora_rank * layer.rows_per_token * layer.per_block for layer in layers))


class Shares:
    """One device's share of a model and of the global batch.

    Args:
        job: The model and the mesh.
        compute_itemsize: The bytes of an element in a matmul.
        position: In PyTorch under pp, the device's index along that axis. With None, it has every stage.

    Attributes:
        depth: The blocks that the device's tokens pass on it. In JAX it has fewer, but computes as many more tokens.
        has_head: Whether it computes the loss.
    """

    def __init__(self, job: Job, compute_itemsize: int, position: int | None = None) -> None:
        self.position = position
        self.depth = job.dims.depth if position is None else len(job.stages.blocks_at(position))
        self.has_head = position in (None, job.sizes["pp"] - 1)
        self.job = job
        self.dims = job.dims
        self.sizes = job.sizes
        self.compute_itemsize = compute_itemsize
        self.is_torch = job.framework == "torch"
        batch_axes, length_axes, head_axes = job.axes.resolve(["batch", "length", "heads"], job.sizes)
        self.batch_shards = shard_count(batch_axes, job.sizes)
        self.length_shards = shard_count(length_axes, job.sizes)
        self.head_shards = shard_count(head_axes, job.sizes)
        self.expert_shards = job.sizes["ep"] if job.splits("expert") else 1

    @cached_property
    def by_stage(self) -> list["Shares"]:
        """The shares of the devices along pp that may be the fullest or the slowest."""
        pp = self.sizes["pp"]
        if pp == 1 or not self.is_torch:
            return [self]
        return [Shares(self.job, self.compute_itemsize, position) for position in sorted({0, 1, pp - 1})]

    @cached_property
    def parameters(self) -> list[ParameterShard]:
        """Those that the device has."""
        if self.position is None:
            return self._all_parameters
        return self._shards(lambda weight: self.position in self.job.stages.positions_of(weight.path))

    @cached_property
    def _all_parameters(self) -> list[ParameterShard]:
        return self._shards(lambda weight: True)

    def _shards(self, is_held: Callable[[Weight], bool]) -> list[ParameterShard]:
        shards = []
        compute_sizes = {axis: self.sizes[axis] for axis in ("tp", "ep")}
        for kind, members in self.job.inventory.kinds.items():
            counts = _count_by_pattern(list(filter(is_held, members)))
            for part, spec in zip(kind.parts, self.job.placement.placed[kind].specs, strict=True):
                shape = shard_shape(part.shape, spec, self.sizes)
                compute_numel = math.prod(shard_shape(part.shape, spec, compute_sizes))
                shards += [
                    ParameterShard(first, part, spec, count, shape, compute_numel, _in_block(first))
                    for first, count in counts
                ]
        return shards

    @cached_property
    def layers(self) -> list[Layer]:
        return [
            self._layer(first, count)
            for members in self.job.inventory.kinds.values()
            for first, count in _count_by_pattern(members)
            if first.is_linear and _in_block(first)
        ]

    @cached_property
    def head(self) -> ParameterShard:
        """The table that gives the logits: the last with a row for each token."""
        tables = [
            shard
            for shard in self._all_parameters
            if self.dims.vocab in shard.weight.shape and shard.is_matrix and not shard.in_block
        ]
        # Gemma 4 has a second table, which has embeddings for each layer.
        tables = [shard for shard in tables if self.dims.width in shard.weight.shape] or tables
        return max(reversed(tables or self._all_parameters), key=lambda shard: shard.compute_numel)

    @cached_property
    def adapted_head_numel(self) -> int:
        """The loss takes a head with an adapter as one wider weight: the head, under DoRA twice, and B."""
        b = self._head_parts.get("lora_B.weight")
        return 0 if b is None else self.head.compute_numel + self.dora_head_numel + b.compute_numel

    @cached_property
    def dora_head_numel(self) -> int:
        return self.head.compute_numel if _DORA_ROLE in self._head_parts else 0

    @cached_property
    def _head_parts(self) -> dict[str, ParameterShard]:
        linear = [shard for shard in self._all_parameters if shard.weight.is_linear and not shard.in_block]
        return {shard.part.role: shard for shard in linear if shard.weight.shape[OUT] == self.dims.vocab}

    def is_offloaded(self, shard: ParameterShard) -> bool:
        """Whether the parameter and its gradient are kept on the host."""
        job = self.job
        if not job.options.offloads:
            return False
        return (
            is_managed_by_fsdp(job, shard.spec)
            if self.is_torch
            else is_offloaded_in_jax(shard.weight, shard.part, job.plan)
        )

    def gathered_itemsize(self, shard: ParameterShard) -> int:
        """The bytes of an element while the weight is all-gathered."""
        is_matmul_weight = shard.is_matrix and shard.weight.is_linear and shard.in_block
        is_cast_first = self.is_torch or not self.job.options.zero
        return self.compute_itemsize if is_matmul_weight and is_cast_first else shard.itemsize

    def _layer(self, weight: Weight, count: int) -> Layer:
        placed = self.job.placement.placed[weight]
        features = list(weight.shape)
        if placed.tp_dim is not None:
            features[placed.tp_dim] //= self.sizes["tp"]
        stacked_layers = weight.stack[:-1] if weight.grouped else weight.stack
        return Layer(
            weight,
            placed,
            per_block=count * math.prod(stacked_layers) / self.dims.depth,
            in_attention=bool(re.search("att(n|ention)", weight.name)),
            inputs=features[IN],
            outputs=features[OUT],
            rows_per_token=self._expert_rows_per_token() if weight.grouped else 1,
        )

    def _expert_rows_per_token(self) -> int:
        """JAX makes room for every token of the ep group, since its shapes cannot follow the router."""
        return self.dims.experts_per_token * (1 if self.is_torch else self.expert_shards)


def _count_by_pattern(weights: list[Weight]) -> list[tuple[Weight, int]]:
    """The first weight of each pattern of names, and how many have that pattern."""
    groups: dict[str, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(weight.pattern, []).append(weight)
    return [(group[0], len(group)) for group in groups.values()]


def _in_block(weight: Weight) -> bool:
    return "*" in weight.pattern
