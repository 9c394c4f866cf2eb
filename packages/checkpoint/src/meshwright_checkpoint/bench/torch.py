"""PyTorch's distributed checkpoint and our store. The former calls fsync by default, and gets a thread a core."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint

from meshwright_checkpoint.bench.baselines import Checkpointer, State, our_store

_dcp: Any = torch.distributed.checkpoint


def checkpointers(values: State) -> dict[str, Checkpointer]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = {name: torch.tensor(value) for name, value in values.items()}

    def make_target() -> State:
        return {name: torch.ones_like(value) for name, value in state.items()}

    def copy(target: State) -> None:
        for name, value in state.items():
            target[name].copy_(value)

    def writer(folder: Path) -> Any:
        return _dcp.FileSystemWriter(folder, thread_count=torch.get_num_threads())

    def save(folder: Path) -> None:
        _dcp.save(state, storage_writer=writer(folder))

    def load(folder: Path, target: State) -> State:
        _dcp.load(target, checkpoint_id=folder)
        return target

    def start_save(folder: Path) -> Callable[[], object]:
        return _dcp.async_save(state, storage_writer=writer(folder)).result  # type: ignore[no-any-return]

    return {
        "torch.distributed.checkpoint": Checkpointer(save, make_target, load, start_save),
        "meshwright, torch": our_store(state, make_target, copy, block_until_ready=lambda target: None),
    }
