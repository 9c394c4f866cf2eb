"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Section, Strategy, Transform

MESHWRIGHT_API = 1


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("mesh", "meshwright_sharding.section:MeshSection", affects_result=False)
    yield Section("sharding", "meshwright_sharding.options:ShardingOptions", affects_result=False)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("shard", "meshwright_sharding.strategies:shard_model", stage="sharding", section="mesh")
    yield Transform("offload", "meshwright_sharding.offload:offload_in_jax", stage="sharding", section="sharding")


@hookimpl
def meshwright_strategies() -> Iterator[Strategy]:
    home = "meshwright_sharding.strategies"
    yield Strategy("tp", f"{home}.tensor:split_layers", axis="tp", order=10)
    yield Strategy("ep", f"{home}.expert:split_experts", axis="ep", order=20)
    yield Strategy("sp", f"{home}.sequence:split_sequences", axis="sp", order=30)
    yield Strategy("pp", f"{home}.pipeline:split_blocks", axis="pp", order=35)
    yield Strategy("zero", f"{home}.fully_sharded:shard_optimizer", axis="dp", order=40)
    yield Strategy("fsdp", f"{home}.fully_sharded:shard_weights", axis="fsdp", order=50)
    yield Strategy("dp", f"{home}.data:average_gradients", axis="dp", order=60)
