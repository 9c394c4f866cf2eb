"""Replaces transformers' fused experts by three stacks of linear layers, named as in the checkpoint."""

import copy
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import StateMap, ops
from meshwright.arrays.torch import autocast
from meshwright.experts import GROUPED_KERNEL, mix
from meshwright.linear import LinearLayout, dense_layout
from meshwright.modules import layout_of
from meshwright.state_map import Piece
from meshwright_layers.models.torch.proxy import is_close, probing

FUSED = "gate_up_proj"
DOWN = "down_proj"


class GroupedLinear(nn.Module):
    """A stack of experts' weights, (experts, out, in)."""

    bias = None

    def __init__(self, weight: Tensor, trains: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().contiguous(), trains)

    def linear_layout(self) -> LinearLayout:
        return replace(dense_layout(tuple(self.weight.shape), bias=False), grouped=True)

    def forward(self, x: Tensor, sizes: Tensor) -> Any:
        return ops.grouped_matmul(autocast(x), self.weight, sizes, implementation=GROUPED_KERNEL.get(self))


class Experts(nn.Module):
    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self.names = names
        self.act_fn = fused.act_fn
        self.num_experts, self.hidden_dim, self.intermediate_dim = fused.down_proj.shape
        for name, weight in zip(names, (*fused.gate_up_proj.chunk(2, dim=1), fused.down_proj), strict=True):
            self.add_module(name, GroupedLinear(weight, fused.down_proj.requires_grad))

    def expert_layers(self) -> tuple[str, str, str]:
        return self.names

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        gate, up, down = (getattr(self, name) for name in self.names)
        count = next(gate.parameters()).shape[0]

        def experts(rows: Tensor, sizes: Tensor) -> Any:
            return down(self.act_fn(gate(rows, sizes)) * up(rows, sizes), sizes)

        return mix(autocast(hidden_states), top_k_index, top_k_weights, count, experts).to(hidden_states.dtype)


def unfuse(model: Any) -> list[str]:
    """Replace the experts that compute a plain gated MLP, and return their paths."""
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return []
    found = [path for path, module in model.named_modules() if set(dict(module.named_parameters())) == {FUSED, DOWN}]
    if not found:
        return []
    from meshwright_layers.models.torch.conversions import expert_names

    if (naming := expert_names(model)) is None:
        return []
    names, stored_as = naming
    pieces = []
    paths = [path for path in found if _is_gated_mlp(model.get_submodule(path), names)]
    for path in paths:
        fused = model.get_submodule(path)
        experts = Experts(fused, names).train(fused.training)
        model.set_submodule(path, experts)
        pieces += [
            Piece(f"{stored_as(path)}.{i}.{name}.weight", f"{path}.{name}.weight", at=(i,))
            for name in names
            for i in range(experts.num_experts)
        ]
        parent = path.rpartition(".")[0]
        for name, router in model.get_submodule(parent).named_children():
            if layout_of(router) is None:
                own = [f"{name}.{key}" for key, _ in router.named_parameters(recurse=False)]
                pieces += [Piece(f"{stored_as(parent)}.{key}", f"{parent}.{key}") for key in own]
    if paths:
        model.state_map = partial(StateMap, pieces)
    return paths


def _is_gated_mlp(fused: Any, names: tuple[str, str, str]) -> bool:
    """Tried on small weights. The large inputs show a clamp."""
    with probing():
        try:
            twin = copy.copy(fused)
            weights = {
                FUSED: torch.randn(fused.down_proj.shape[0], 6, 5),
                DOWN: torch.randn(fused.down_proj.shape[0], 5, 3),
            }
            vars(twin)["_parameters"] = {name: nn.Parameter(value) for name, value in weights.items()}
            twin.config = copy.copy(fused.config)
            twin.config._experts_implementation_internal = "eager"
            inputs = (
                torch.randn(8, 5) * torch.logspace(0, 2, 8)[:, None],
                torch.randint(len(twin.down_proj), (8, 1)),
                torch.rand(8, 1),
            )
            pairs = zip(Experts(twin, names).forward(*inputs), twin.forward(*inputs), strict=True)
            return all(is_close(got, wanted, 1e-4) for got, wanted in pairs)
        except Exception:  # It has another signature or layout, so it is not this function.
            return False


def unfuse_pieces(model: nn.Module, fused: StateMap) -> StateMap:
    """The map of a checkpoint onto the fused model, as one onto the model after `unfuse`."""
    modules = {path: module for path, module in model.named_modules() if isinstance(module, Experts)}
    pieces = []
    for piece in fused.pieces:
        path, _, role = piece.live.rpartition(".")
        if (experts := modules.get(path)) is None:
            pieces.append(piece)
            continue
        gate, up, down = (f"{path}.{name}.weight" for name in experts.names)
        if role == DOWN:
            pieces.append(replace(piece, live=down))
        elif piece.region:
            pieces.append(replace(piece, live=up if piece.region[-1].start else gate, region=()))
        else:  # The file holds the fused tensor too.
            width = experts.intermediate_dim
            lead = [slice(None)] * (not piece.at)
            pieces += [
                replace(piece, live=live, part=(*lead, slice(at, at + width))) for live, at in ((gate, 0), (up, width))
            ]
    return StateMap(pieces)


def fuse_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Give a state dict the tensors that transformers expects."""
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            gate, up, down = (state.pop(f"{path}.{name}.weight") for name in module.names)
            state |= {f"{path}.{FUSED}": torch.cat([gate, up], 1), f"{path}.{DOWN}": down}
