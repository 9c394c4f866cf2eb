"""Replaces transformers' fused experts by three stacks of linear layers, named as in the checkpoint."""

import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import StateMap, ops
from meshwright.arrays.torch import autocast
from meshwright.experts import GROUPED_KERNEL, mix_experts
from meshwright.linear import LinearLayout, dense_layout
from meshwright.modules import layout_of
from meshwright.state_map import Piece
from meshwright_layers.models.torch.proxy import is_close, probing

#: The two parameters of transformers' fused experts.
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
    """The experts' gated MLPs, as three grouped matmuls. `names` has those of the gate, up and down layers."""

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self.names = names
        self.act_fn = fused.act_fn
        self.num_experts, self.hidden_dim, self.intermediate_dim = fused.down_proj.shape
        gate, up = fused.gate_up_proj.chunk(2, dim=1)
        for name, weight in zip(names, (gate, up, fused.down_proj), strict=True):
            self.add_module(name, GroupedLinear(weight, fused.down_proj.requires_grad))

    def expert_layers(self) -> tuple[str, str, str]:
        return self.names

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        gate, up, down = (getattr(self, name) for name in self.names)
        count = next(gate.parameters()).shape[0]

        def experts(tokens: Tensor, sizes: Tensor) -> Any:
            hidden = self.act_fn(gate(tokens, sizes)) * up(tokens, sizes)
            return down(hidden, sizes)

        return mix_experts(autocast(hidden_states), top_k_index, top_k_weights, count, experts).to(hidden_states.dtype)


def unfuse(model: Any) -> list[str]:
    """Replace the experts that compute a plain gated MLP, and return their paths."""
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return []
    candidates = [path for path, module in model.named_modules() if _is_fused_experts(module)]
    if not candidates:
        return []
    from meshwright_layers.models.torch.conversions import expert_names

    naming = expert_names(model)
    if naming is None:
        return []
    names, stored_name = naming
    paths = [path for path in candidates if _is_gated_mlp(model.get_submodule(path), names)]
    pieces = []
    for path in paths:
        fused = model.get_submodule(path)
        experts = Experts(fused, names).train(fused.training)
        model.set_submodule(path, experts)
        pieces += [
            Piece(f"{stored_name(path)}.{i}.{name}.weight", f"{path}.{name}.weight", at=(i,))
            for name in names
            for i in range(experts.num_experts)
        ]
        pieces += _router_pieces(model, path.rpartition(".")[0], stored_name)
    if paths:
        model.state_map = partial(StateMap, pieces)
    return paths


def _is_fused_experts(module: nn.Module) -> bool:
    return {name for name, _ in module.named_parameters()} == {FUSED, DOWN}


def _router_pieces(model: nn.Module, parent: str, stored_name: Callable[[str], str]) -> list[Piece]:
    """The parameters of the modules beside the experts that are no linear layers, as a router is."""
    pieces = []
    for name, module in model.get_submodule(parent).named_children():
        if layout_of(module) is None:
            for key, _ in module.named_parameters(recurse=False):
                pieces.append(Piece(f"{stored_name(parent)}.{name}.{key}", f"{parent}.{name}.{key}"))
    return pieces


def _is_gated_mlp(fused: Any, names: tuple[str, str, str]) -> bool:
    """Probe whether `Experts` computes what the fused module does, on a proxy with small weights."""
    with probing():
        try:
            proxy = copy.copy(fused)
            count = fused.down_proj.shape[0]
            weights = {FUSED: torch.randn(count, 6, 5), DOWN: torch.randn(count, 5, 3)}
            vars(proxy)["_parameters"] = {name: nn.Parameter(value) for name, value in weights.items()}
            proxy.config = copy.copy(fused.config)
            proxy.config._experts_implementation_internal = "eager"
            tokens = torch.randn(8, 5) * torch.logspace(0, 2, 8)[:, None]  # The large ones show a clamp.
            chosen = torch.randint(count, (8, 1))
            routing_weights = torch.rand(8, 1)
            ours = Experts(proxy, names).forward(tokens, chosen, routing_weights)
            theirs = proxy.forward(tokens, chosen, routing_weights)
            return all(is_close(got, expected, 1e-4) for got, expected in zip(ours, theirs, strict=True))
        except Exception:  # It has another signature or layout, so it is not this function.
            return False


def unfuse_pieces(model: nn.Module, fused: StateMap) -> StateMap:
    """Turn the map of a checkpoint onto the fused model into one onto the model after `unfuse`."""
    modules = {path: module for path, module in model.named_modules() if isinstance(module, Experts)}
    pieces = []
    for piece in fused.pieces:
        path, _, role = piece.live.rpartition(".")
        experts = modules.get(path)
        if experts is None:
            pieces.append(piece)
            continue
        gate, up, down = (f"{path}.{name}.weight" for name in experts.names)
        if role == DOWN:
            pieces.append(replace(piece, live=down))
        elif piece.region:
            is_second = bool(piece.region[-1].start)
            pieces.append(replace(piece, live=up if is_second else gate, region=()))
        else:  # The file holds the fused tensor too.
            width = experts.intermediate_dim
            all_experts = () if piece.at else (slice(None),)
            pieces.append(replace(piece, live=gate, part=(*all_experts, slice(0, width))))
            pieces.append(replace(piece, live=up, part=(*all_experts, slice(width, 2 * width))))
    return StateMap(pieces)


def fuse_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Edit a state dict so that it has the fused tensors that transformers expects."""
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            gate, up, down = (state.pop(f"{path}.{name}.weight") for name in module.names)
            state[f"{path}.{FUSED}"] = torch.cat([gate, up], 1)
            state[f"{path}.{DOWN}"] = down
