"""The plan's sections [mesh] and [sharding]."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from meshwright import Plan, PluginError, UsageError
from meshwright.errors import suggest
from meshwright.options import Names, Options, PlanPath
from meshwright.registry import registry
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import AXES, read_sizes
from meshwright_sharding.partition_rules import PartitionRules, compile_pattern

_log = logging.getLogger("meshwright.sharding")

# The keys of [sharding] that are arguments of `Mesh`.
_LAYOUT_KEYS = ("dcn", "process_is_granule", "sort_granules", "allow_split_physical_axes", "contiguous_submeshes")


class MeshOptions(Options):
    """The keys of [mesh]."""

    model_config = ConfigDict(extra="allow")

    pp: int = 1
    """Pipeline parallelism: each device has some of the blocks, and micro-batches pass from one to the next."""
    dp: int = 1
    """Data parallelism (DDP): replicas of the weights, each with its own part of the global batch."""
    fsdp: int | None = None
    """Fully sharded data parallelism (FSDP): each device has its own part of the global batch, and a shard of the
    weights. If absent, -1, or 1 if another axis is -1.
    """
    ep: int = 1
    """Expert parallelism: each device has its own part of the global batch, and some of the experts."""
    sp: int = 1
    """Sequence parallelism, or context parallelism: each device has a contiguous part of every sequence."""
    tp: int = 1
    """Tensor parallelism: each device has a part of each layer's features."""

    @staticmethod
    def parse(text: str) -> dict[str, int]:
        """Read the sizes from text such as "dp:2,tp:4"."""
        return read_sizes(text)

    @model_validator(mode="before")
    @classmethod
    def _check_sizes(cls, values: Any) -> Any:
        known = _axes_in_order()
        for axis in values.keys() - set(known):
            advice = f"Did you mean sharding.{axis}?" if axis in ShardingOptions.model_fields else suggest(axis, known)
            raise UsageError(f"The plan has no key mesh.{axis}. {advice}", keys=[f"mesh.{axis}"])
        return read_sizes({axis: size for axis, size in values.items() if size is not None})

    def sizes(self) -> dict[str, int]:
        """Every strategy's axis, outermost first. fsdp takes what is left, unless it is given or another axis does."""
        given = {axis: size for axis, size in self if size is not None}
        given.setdefault("fsdp", 1 if -1 in given.values() else -1)
        return {axis: given.get(axis, 1) for axis in _axes_in_order()}

    def lay_out(self, plan: Plan, devices: int) -> Mesh:
        """The mesh over that many devices. Sizes that do not fit them are refused."""
        layout = plan.sharding.model_dump(include=set(_LAYOUT_KEYS))
        return Mesh(self.sizes(), devices, **layout)


def _axes_in_order() -> list[str]:
    """Our own axes, with each outside strategy's just before the one that it names."""
    strategies = [entry.description for entry in registry().entries("strategies")]
    waiting = {strategy.axis: strategy.before for strategy in strategies if strategy.axis and strategy.axis not in AXES}
    order = list(AXES)
    while waiting:
        ready = [axis for axis, before in waiting.items() if before is None or before in order]
        if not ready:
            axis, before = next(iter(waiting.items()))
            raise PluginError(
                f"A strategy puts its axis {axis} before {before}, which is no other axis of the mesh. "
                "Install the plugin that brings it, or uninstall this one."
            )
        for axis in ready:
            before = waiting.pop(axis)
            order.insert(len(order) if before is None else order.index(before), axis)
    return order


class ShardingOptions(Options):
    """How the model is sharded over the mesh. A key that has nothing to do on the mesh at hand gives a warning."""

    zero: Annotated[int, Field(ge=0, le=2)] = 0
    """The stage of ZeRO over `dp`: 1 shards the optimizer's state, and 2 the gradients too. For stage 3, use
    `mesh.fsdp`.
    """
    offload: bool = False
    """CPU offload: keep matrices, their gradients and their optimizer state in the host's memory. It works on one
    device too, and in JAX only there.
    """
    offload_folder: PlanPath | None = None
    """Disk offload: keep them in this folder instead, which should be on a fast local disk. It needs no `offload`."""
    prefetch: int = Field(1, ge=1)
    """In PyTorch, how many blocks ahead FSDP all-gathers the weights."""
    virtual_stages: int = Field(1, ge=1)
    """In PyTorch, the stages that each device of `pp` has. With 1 the schedule is 1F1B. With more it is interleaved
    1F1B, which waits less and sends more.
    """
    sync_batch_norm: bool = False
    """In PyTorch, synchronise batch norms: take their statistics over all devices, as JAX always does."""
    sp_method: Literal["ring", "all_to_all"] = "ring"
    """How attention crosses `sp`. In ring attention, keys and values go round the devices. With `all_to_all`
    (Ulysses), each device takes some heads at their whole length.
    """
    preset: Literal["auto", "none", "llama", "gpt2", "mixtral"] | None = None
    """The partition rules that follow `rules`. If absent, `auto`, which goes by the model, or `none` if there are
    rules.
    """
    rules: tuple[tuple[str, Any], ...] = ()
    """Partition rules: pairs of a regular expression and a spec. The first that matches a weight's name decides."""
    min_size: int = Field(0, ge=0)
    """Weights with fewer elements are replicated."""
    keep_split: Names = ()
    """In PyTorch, regular expressions for the layers between which `tp` leaves activations split."""
    axes: dict[str, Any] = Field(default_factory=dict)
    """The mesh axes of logical axes, such as `{ vocab = [] }`."""
    decode_axes: dict[str, Any] = Field(default_factory=dict)
    """The same, while decoding. What it leaves out is as in training, but that `length` is not split."""
    dcn: Annotated[dict[str, int], BeforeValidator(read_sizes)] | None = None
    """How many hosts or slices each axis spans, such as `"tp:2"`. If absent, the outermost axes span them."""
    process_is_granule: bool = False
    """The slow links are between processes, not hosts or slices."""
    sort_granules: bool = True
    """In JAX, order the slices by their index."""
    allow_split_physical_axes: bool = False
    """In JAX, let mesh axes share a physical one, as in `mesh_utils.create_device_mesh`."""
    contiguous_submeshes: bool = False
    """In JAX, keep each process's devices together, as in `mesh_utils.create_device_mesh`."""

    @field_validator("rules")
    @classmethod
    def _read_rules(cls, rules: Any) -> Any:
        return PartitionRules(rules).rules

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        self.logical_axes()
        for pattern in self.keep_split:
            compile_pattern(pattern)
        return self

    @property
    def offloads(self) -> bool:
        """Whether the state is kept on the host, in its memory or on its disk."""
        return self.offload or self.offload_folder is not None

    def logical_axes(self, *, pp_splits_batch: bool = False) -> LogicalAxes:
        """The default logical axis rules, overridden by `axes` and `decode_axes`.

        Args:
            pp_splits_batch: Add pp to the batch's axes, as JAX has it outside the pipelined layers.
        """
        axes = LogicalAxes(self.axes, decode=self.decode_axes)
        if not pp_splits_batch:
            return axes
        return LogicalAxes(self.axes | {"batch": (*axes.of("batch"), "pp")}, decode=self.decode_axes)

    def changed(self, *keys: str) -> list[str]:
        """Those of these keys, or of all, that are not at their defaults."""
        fields = type(self).model_fields
        defaults = {key: fields[key].get_default(call_default_factory=True) for key in keys or fields}
        return [key for key, default in defaults.items() if getattr(self, key) != default]


def warn_of_unused_options(keys: Sequence[str], reason: str) -> None:
    """Warn of keys of [sharding] that have no effect here. A plan should run anywhere, so that is no error."""
    if keys:
        names = " and ".join(f"sharding.{key}" for key in keys)
        _log.warning("%s %s no effect here, %s.", names, "has" if len(keys) == 1 else "have", reason)
