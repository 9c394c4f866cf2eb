"""Cuts a model into a pipeline's stages, and a step into its micro-batches. The planner uses this too."""

import itertools
from collections import defaultdict
from functools import cached_property

from meshwright import UsageError
from meshwright.modules import Module, backend_of, main_blocks, output_head, walk
from meshwright_sharding.mesh.sizes import divisors

_MOST_MICRO_BATCHES_PER_STAGE = 8


def split_evenly(blocks: int, stages: int) -> list[range]:
    """The blocks of each stage. Those left over go to the stages that have neither the embeddings nor the head.

    >>> [len(stage) for stage in split_evenly(14, 4)]
    [3, 4, 4, 3]
    """
    count, left_over = divmod(blocks, stages)
    takers = [*range(1, stages - 1), 0][:left_over]
    ends = list(itertools.accumulate(count + (stage in takers) for stage in range(stages)))
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def padded_micro_batches(count: int, devices: int, virtual_stages: int) -> int:
    """How many micro-batches PyTorch's schedule takes. The interleaved one runs rounds of equal size.

    >>> padded_micro_batches(7, 2, 1), padded_micro_batches(7, 2, 2)
    (7, 8)
    """
    while virtual_stages > 1 and count % max(1, count // devices):
        count += 1
    return count


def micro_batches_in_jax(rows: int, devices: int) -> int:
    """Into how many micro-batches a pipeline cuts a replica's rows: single ones, until more would save little.

    >>> micro_batches_in_jax(6, 2), micro_batches_in_jax(64, 2)
    (6, 16)
    """
    return max(count for count in divisors(rows) if count <= _MOST_MICRO_BATCHES_PER_STAGE * devices)


def idle_share(micro_batches: int, devices: int, virtual_stages: int = 1) -> float:
    """The pipeline's bubble: the share of a step in which a device waits (Narayanan et al., 2021, arXiv:2104.04473).

    >>> idle_share(9, 4), idle_share(8, 2, 3)
    (0.25, 0.04)
    """
    # With fewer micro-batches than devices, each must also wait for the first to come round again.
    waits = devices - 1 + (virtual_stages - 1) * max(0, devices - micro_batches)
    return waits / (virtual_stages * micro_batches + waits)


class Stages:
    """A torch model's blocks, cut into stages. The device at *position* i along pp has the stages i, i + pp, and so on.

    The first has the embeddings too, and the last the head. All have the little else that lies outside the blocks.

    Attributes:
        block_paths: The blocks, in order.
        blocks_by_stage: The numbers of each stage's blocks.
        embeddings_path: That of the table of embeddings, if the model offers one.
    """

    def __init__(self, model: Module, devices: int, virtual_stages: int) -> None:
        self._model = model
        self.devices = devices
        self.block_paths = main_blocks(model)
        self._paths = {id(module): path for path, module in walk(model)}
        self._by_path: dict[str, frozenset[int]] = {}
        count = devices * virtual_stages
        setting = f"mesh.pp = {devices}"
        if virtual_stages > 1:
            setting += f" with sharding.virtual_stages = {virtual_stages}"
        if len(self.block_paths) < count:
            raise UsageError(
                f"{setting} needs {count} blocks in one ModuleList or Sequential, and this model has "
                f"{len(self.block_paths)}. Use fewer stages, or mesh.fsdp."
            )
        if not set(self.block_paths) <= set(self._paths.values()):
            raise UsageError(f"{setting} cannot split a model that lists one block several times. Use mesh.fsdp.")
        self.blocks_by_stage = split_evenly(len(self.block_paths), count)
        embeddings = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
        self.embeddings_path = self._paths.get(id(embeddings))

    def stages_at(self, position: int) -> range:
        return range(position, len(self.blocks_by_stage), self.devices)

    def blocks_at(self, position: int) -> list[int]:
        return [block for stage in self.stages_at(position) for block in self.blocks_by_stage[stage]]

    @cached_property
    def positions(self) -> dict[str, frozenset[int]]:
        """By the path of a block, of the embeddings or of the head, the positions that have all below it."""
        by_root = {
            self.block_paths[block]: {position}
            for position in range(self.devices)
            for block in self.blocks_at(position)
        }
        for path, position in ((self.embeddings_path, 0), (self._head_path, self.devices - 1)):
            if path:
                by_root[path] = {position}
        # Modules that share a weight are held together.
        roots_by_identity: dict[int, set[str | None]] = defaultdict(set)
        for path, parameter in backend_of(self._model).parameters(self._model).items():
            roots_by_identity[parameter.identity].add(_root_of(path, by_root))
        everywhere = set(range(self.devices))
        for roots in roots_by_identity.values():
            holding = set().union(*(everywhere if root is None else by_root[root] for root in roots))
            for root in filter(None, roots):
                by_root[root] = holding
        return {root: frozenset(positions) for root, positions in by_root.items()}

    def positions_of(self, path: str) -> frozenset[int]:
        """The positions that have a module or a parameter."""
        if path not in self._by_path:
            root = _root_of(path, self.positions)
            self._by_path[path] = frozenset(range(self.devices)) if root is None else self.positions[root]
        return self._by_path[path]

    @property
    def _head_path(self) -> str | None:
        return self._paths.get(id(output_head(self._model)))


def _root_of(path: str, roots: dict[str, set[int]] | dict[str, frozenset[int]]) -> str | None:
    while path and path not in roots:
        path = path.rpartition(".")[0]
    return path or None
