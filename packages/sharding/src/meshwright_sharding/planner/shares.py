"""What one device has of a model and a micro-batch, under a mesh."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes  # noqa: F401 - it gives NumPy the name bfloat16
import numpy as np

from meshwright_sharding.inventory import Part, Weight
from meshwright_sharding.placement import IN, OUT, Placed
from meshwright_sharding.specs import Spec, axes_in, share_shape, ways
from meshwright_sharding.strategies import Job


@dataclass(frozen=True)
class Share:
    """`count` like parameters. A device keeps `kept` numbers of each, and computes with `used`."""

    weight: Weight
    part: Part
    spec: Spec
    count: int
    shape: tuple[int, ...]
    used: int
    in_block: bool

    @cached_property
    def kept(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def size(self) -> int:
        return np.dtype(self.part.dtype).itemsize

    @cached_property
    def is_gathered(self) -> bool:
        return bool({"fsdp", "dp"} & {*axes_in(self.spec)})

    @cached_property
    def is_matrix(self) -> bool:
        return len(self.part.shape) - len(self.weight.stack) > 1 and self.part.dtype.startswith(("float", "bfloat"))


@dataclass(frozen=True, eq=False)
class Layer:
    """A kind of linear layer in the blocks: how many a block has, and its features on a device.

    `rows` is how many rows it computes for each token, which is more than 1 for experts.
    """

    weight: Weight
    placed: Placed
    per_block: float
    in_attention: bool
    inputs: int
    outputs: int
    rows: int

    @property
    def rank(self) -> int:
        return next((part.shape[-2] for part in self.weight.parts if part.role == "lora_A.weight"), 0)

    @property
    def keeps_input(self) -> bool:
        return any(part.trainable and part.role != "bias" for part in self.weight.parts)


class Shares:
    """`compute` is the bytes of a number in a product."""

    def __init__(self, job: Job, compute: int) -> None:
        self.job = job
        self.facts = job.facts
        self.sizes = job.sizes
        self.compute = compute
        self.is_torch = job.framework == "torch"
        batch, length, heads = job.axes.resolve(["batch", "length", "heads"], job.sizes)
        self.batch_shards, self.length_shards, self.head_shards = (
            ways(axes, job.sizes) for axes in (batch, length, heads)
        )
        self.ep = job.sizes["ep"] if job.splits("expert") else 1

    @cached_property
    def parameters(self) -> list[Share]:
        shares = []
        computing = {axis: self.sizes[axis] for axis in ("tp", "ep")}
        for kind, members in self.job.inventory.kinds.items():
            for part, spec in zip(kind.parts, self.job.placement.placed[kind].specs, strict=True):
                shape = share_shape(part.shape, spec, self.sizes)
                used = math.prod(share_shape(part.shape, spec, computing))
                shares += [
                    Share(group[0], part, spec, len(group), shape, used, _in_block(group[0]))
                    for group in _by_pattern(members)
                ]
        return shares

    @cached_property
    def layers(self) -> list[Layer]:
        layers = []
        tp = self.sizes["tp"]
        for kind, members in self.job.inventory.kinds.items():
            placed = self.job.placement.placed[kind]
            for group in _by_pattern(members):
                if kind.is_linear and _in_block(first := group[0]):
                    count = len(group) * math.prod(kind.stack[: len(kind.stack) - kind.grouped])
                    outputs, inputs = (
                        size // (tp if placed.cut == i else 1)
                        for i, size in ((OUT, kind.shape[OUT]), (IN, kind.shape[IN]))
                    )
                    # JAX makes room for every token of the ep group, since its shapes cannot follow the router.
                    rows = self.facts.experts_per_token * (1 if self.is_torch else self.ep) if kind.grouped else 1
                    in_attention = bool(re.search("att(n|ention)", first.name))
                    layers.append(Layer(first, placed, count / self.facts.depth, in_attention, inputs, outputs, rows))
        return layers

    @cached_property
    def head(self) -> Share:
        """The table that gives the logits: the last with a row for each token."""
        tables = [
            share
            for share in self.parameters
            if self.facts.vocab in share.weight.shape and share.is_matrix and not share.in_block
        ]
        return max(reversed(tables or self.parameters), key=lambda share: share.used)

    def travelling(self, share: Share) -> int:
        """The bytes of a number in a gathered weight."""
        is_cast = (
            share.is_matrix
            and share.weight.is_linear
            and share.in_block
            and (self.is_torch or not self.job.options.zero)
        )
        return self.compute if is_cast else share.size


def _by_pattern(weights: list[Weight]) -> list[list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(weight.pattern, []).append(weight)
    return list(groups.values())


def _in_block(weight: Weight) -> bool:
    return "*" in weight.pattern
