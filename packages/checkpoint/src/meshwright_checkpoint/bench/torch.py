"""The contenders in PyTorch. Its distributed checkpoint calls fsync by default, and gets a thread for each core."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint

from meshwright_checkpoint.bench.contenders import Contender, State, ours

_dcp: Any = torch.distributed.checkpoint


def contenders(values: State) -> dict[str, Contender]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = {name: torch.tensor(value) for name, value in values.items()}

    def target() -> State:
        return {name: torch.ones_like(value) for name, value in state.items()}

    def copy(into: State) -> None:
        for name, value in state.items():
            into[name].copy_(value)

    def writer(folder: Path) -> Any:
        return _dcp.FileSystemWriter(folder, thread_count=torch.get_num_threads())

    def load(folder: Path, into: State) -> State:
        _dcp.load(into, checkpoint_id=folder)
        return into

    def begin(folder: Path) -> Callable[[], object]:
        return _dcp.async_save(state, storage_writer=writer(folder)).result  # type: ignore[no-any-return]

    return {
        "torch.distributed.checkpoint": Contender(
            lambda folder: _dcp.save(state, storage_writer=writer(folder)), target, load, begin
        ),
        "meshwright, torch": ours(state, target, copy, lambda tree: None),
    }
