"""The backend for PyTorch's modules, optimizers and random generators."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import StateMap
from meshwright.modules import BASE, named_state
from meshwright.modules.torch.stages import holders_by_path
from meshwright.state_map import Piece
from meshwright_checkpoint.changes.torch import digests, sample
from meshwright_checkpoint.state import codes
from meshwright_checkpoint.state.kinds import Holder, Kind, Model, Optimizer
from meshwright_checkpoint.state.torch.optimizers import capture_optimizer, restore_optimizer


def kind_of(x: Any) -> Kind | None:
    if isinstance(x, nn.Module):
        return _as_model(_unwrap(x))
    if isinstance(x, torch.optim.Optimizer):
        return Optimizer(capture_optimizer, restore_optimizer)
    if isinstance(x, torch.Generator):
        return Holder(x.get_state, x.set_state, per_process=True)
    return None


def pytree(x: Any) -> None:
    return None


def generators() -> dict[str, Holder]:
    holders = {"torch": Holder(torch.get_rng_state, torch.set_rng_state)}
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        device_module = torch.get_device_module(device)
        if not hasattr(device_module, "is_initialized") or device_module.is_initialized():
            holders[device.type] = Holder(device_module.get_rng_state, device_module.set_rng_state)
    return holders


def _unwrap(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP, DataParallel and `torch.compile`."""
    is_data_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = dict(module.named_children()).get("module" if is_data_parallel else "_orig_mod")
    return module if inner is None else _unwrap(inner)


def _as_model(module: Any) -> Model:
    # Under FSDP2, this also puts the shards back in the place of any gathered copies.
    state = module.state_dict(keep_vars=True)
    first_path_by_id = {id(value): path for path, value in reversed(state.items()) if isinstance(value, Tensor)}
    arrays = {path: value for path, value in state.items() if first_path_by_id.get(id(value)) == path}

    def load(filled: dict[str, Tensor], extra: dict[str, Any]) -> None:
        # The tensors have been filled in place, but the module may have hooks of its own.
        state.update(extra)
        module.load_state_dict(state)

    def layout() -> StateMap:
        mapped = named_state(module, buffers=True).by_live
        pieces = (piece for path in arrays for piece in mapped.get(path) or [Piece(path, path)])
        # Compiled blocks have wrappers, which are no part of a name.
        return StateMap(replace(piece, name=piece.name.replace("_orig_mod.", "")) for piece in pieces)

    return Model(
        framework="torch",
        arrays=arrays,
        trains={path: value.requires_grad for path, value in arrays.items() if isinstance(value, nn.Parameter)},
        optional=frozenset(),
        extra={path: value for path, value in state.items() if not isinstance(value, Tensor)},
        base=BASE.get(module),
        layout=layout,
        load=load,
        meanings=partial(codes.of_layers, module),
        digests=digests,
        sample=sample,
        holders=holders_by_path(module),
    )
