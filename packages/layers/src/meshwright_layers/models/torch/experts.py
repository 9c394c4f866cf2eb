"""Replaces transformers' fused experts by stacks of linear layers, named as in the checkpoint.

Where transformers knows checkpoints with a gate, an up and a down layer for each expert, there are three stacks.
Otherwise there are two, which have the layout of the fused tensors.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import StateMap, ops
from meshwright.arrays.torch import autocast
from meshwright.experts import GROUPED_KERNEL, add_group_bias, mix_experts
from meshwright.linear import LinearLayout, dense_layout
from meshwright.modules import layout_of
from meshwright.state_map import Piece
from meshwright_layers.models.torch.proxy import is_close, probing

#: The two parameters of transformers' fused experts.
FUSED = "gate_up_proj"
DOWN = "down_proj"


class GroupedLinear(nn.Module):
    """A stack of experts' weights: (experts, out, in), or if `transposed` (experts, in, out)."""

    def __init__(self, weight: Tensor, trains: bool, bias: Tensor | None = None, *, transposed: bool = False) -> None:
        super().__init__()
        self.transposed = transposed
        self.weight = nn.Parameter(weight.detach().contiguous(), trains)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad)

    def linear_layout(self) -> LinearLayout:
        layout = dense_layout(tuple(self.weight.shape), bias=self.bias is not None, transposed=self.transposed)
        return replace(layout, grouped=True)

    def forward(self, x: Tensor, sizes: Tensor) -> Any:
        weight = self.weight.mT if self.transposed else self.weight
        y = ops.grouped_matmul(autocast(x), weight, sizes, implementation=GROUPED_KERNEL.get(self))
        return add_group_bias(y, self.bias, sizes)


class Experts(nn.Module):
    """The experts' gated MLPs, as grouped matmuls. `names` has those of its layers, the down layer's last."""

    names: tuple[str, ...]

    def expert_layers(self) -> tuple[str, ...]:
        return self.names

    def hidden(self, tokens: Tensor, sizes: Tensor) -> Any:
        """The down layer's input."""
        raise NotImplementedError

    def stock_names(self) -> dict[str, str]:
        """For each of its parameters, the one of transformers' module that holds it."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        down = getattr(self, self.names[-1])
        count = next(down.parameters()).shape[0]

        def experts(tokens: Tensor, sizes: Tensor) -> Any:
            return down(self.hidden(tokens, sizes), sizes)

        return mix_experts(autocast(hidden_states), top_k_index, top_k_weights, count, experts).to(hidden_states.dtype)


class SplitExperts(Experts):
    """Experts with a gate, an up and a down layer."""

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self.names = names
        self.act_fn = fused.act_fn
        self.num_experts, self.hidden_dim, self.intermediate_dim = fused.down_proj.shape
        gate, up = fused.gate_up_proj.chunk(2, dim=1)
        for name, weight in zip(names, (gate, up, fused.down_proj), strict=True):
            self.add_module(name, GroupedLinear(weight, fused.down_proj.requires_grad))

    def hidden(self, tokens: Tensor, sizes: Tensor) -> Any:
        gate, up, _ = (getattr(self, name) for name in self.names)
        return self.act_fn(gate(tokens, sizes)) * up(tokens, sizes)

    def stock_names(self) -> dict[str, str]:
        return {f"{name}.weight": stock for name, stock in zip(self.names, (FUSED, FUSED, DOWN), strict=True)}


class FusedExperts(Experts):
    """Experts with one layer for the gate and the up projection, perhaps with biases, and the model's own gating."""

    names = (FUSED, DOWN)

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.num_experts = fused.down_proj.shape[0]
        self.has_bias = fused.has_bias
        for name in self.names:
            weight = getattr(fused, name)
            bias = getattr(fused, f"{name}_bias") if self.has_bias else None
            self.add_module(name, GroupedLinear(weight, weight.requires_grad, bias, transposed=fused.is_transposed))
        without_weights = copy.copy(fused)
        vars(without_weights)["_parameters"] = {}
        self._apply_gate = without_weights._apply_gate

    def hidden(self, tokens: Tensor, sizes: Tensor) -> Any:
        return self._apply_gate(getattr(self, FUSED)(tokens, sizes))

    def stock_names(self) -> dict[str, str]:
        weights = {f"{name}.weight": name for name in self.names}
        biases = {f"{name}.bias": f"{name}_bias" for name in self.names}
        return weights | biases if self.has_bias else weights


def unfuse(model: Any, *, is_text_of_wrapper: bool = True) -> list[str]:
    """Replace the experts for which a probe shows that ours compute the same, and return their paths.

    Args:
        model: Any module. Only a transformers model is changed.
        is_text_of_wrapper: As in `expert_names`.
    """
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return []
    candidates = [path for path, module in model.named_modules() if _is_fused_experts(module)]
    if not candidates:
        return []
    from meshwright_layers.models.torch.conversions import expert_names

    naming = expert_names(model, is_text_of_wrapper=is_text_of_wrapper)
    replacement: Callable[[Any], Experts] = FusedExperts if naming is None else partial(SplitExperts, names=naming[0])
    paths = [path for path in candidates if _computes_the_same(model.get_submodule(path), replacement)]
    pieces = []
    for path in paths:
        fused = model.get_submodule(path)
        experts = replacement(fused).train(fused.training)
        model.set_submodule(path, experts)
        if naming is None:
            pieces += [Piece(f"{path}.{stock}", f"{path}.{own}") for own, stock in experts.stock_names().items()]
            continue
        names, stored_name = naming
        pieces += [
            Piece(f"{stored_name(path)}.{i}.{name}.weight", f"{path}.{name}.weight", at=(i,))
            for name in names
            for i in range(fused.down_proj.shape[0])
        ]
        pieces += _router_pieces(model, path.rpartition(".")[0], stored_name)
    if paths:
        model.state_map = partial(StateMap, pieces)
    return paths


def _is_fused_experts(module: nn.Module) -> bool:
    return {name.removesuffix("_bias") for name, _ in module.named_parameters()} == {FUSED, DOWN}


def _router_pieces(model: nn.Module, parent: str, stored_name: Callable[[str], str]) -> list[Piece]:
    """The parameters of the modules beside the experts that are no linear layers, as a router is."""
    pieces = []
    for name, module in model.get_submodule(parent).named_children():
        if layout_of(module) is None:
            for key, _ in module.named_parameters(recurse=False):
                pieces.append(Piece(f"{stored_name(parent)}.{name}.{key}", f"{parent}.{name}.{key}"))
    return pieces


def _computes_the_same(fused: Any, replacement: Callable[[Any], Experts]) -> bool:
    """Probe whether the replacement computes what the fused module does, on a proxy with small weights."""
    with probing():
        try:
            proxy = copy.copy(fused)
            count = fused.down_proj.shape[0]
            weights = {FUSED: torch.randn(count, 6, 5), DOWN: torch.randn(count, 5, 3)}
            if getattr(fused, "is_transposed", False):
                weights = {name: value.mT.contiguous() for name, value in weights.items()}
            weights |= {f"{FUSED}_bias": torch.randn(count, 6), f"{DOWN}_bias": torch.randn(count, 5)}
            vars(proxy)["_parameters"] = {name: nn.Parameter(weights[name]) for name, _ in fused.named_parameters()}
            proxy.config = copy.copy(fused.config)
            proxy.config._experts_implementation_internal = "eager"
            tokens = torch.randn(8, 5) * torch.logspace(0, 2, 8)[:, None]  # The large ones show a clamp.
            chosen = torch.randint(count, (8, 1))
            routing_weights = torch.rand(8, 1)
            ours = replacement(proxy).forward(tokens, chosen, routing_weights)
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
        if not isinstance(experts, SplitExperts):
            own = next(own for own, stock in experts.stock_names().items() if stock == role)
            pieces.append(replace(piece, live=f"{path}.{own}"))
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
            parts = defaultdict(list)
            for own, stock in module.stock_names().items():
                parts[stock].append(state.pop(f"{path}.{own}"))
            for stock, tensors in parts.items():
                state[f"{path}.{stock}"] = torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]
