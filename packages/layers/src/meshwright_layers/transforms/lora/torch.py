"""The LoRA and DoRA layers for PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.arrays.torch import autocast
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright.modules.torch import gathered, is_sharded, local
from meshwright_layers.keys import FINDINGS
from meshwright_layers.models.torch.head_inputs import make_skippable
from meshwright_layers.nn.fused_projections import Projection
from meshwright_layers.nn.fused_projections.torch import is_large, project, projection_of, try_fused
from meshwright_layers.transforms.lora import dora
from meshwright_layers.transforms.lora.heads import extended_input, extended_rows, extended_weight
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, MAGNITUDE, Parts, base_weight

_KEPT_FACTORS: ContextVar[dict[Any, Tensor] | None] = ContextVar("kept_factors", default=None)


class LoraLinear(nn.Module):
    """A linear layer with a LoRA adapter: base(x) + scale * dropout(x) Aᵀ Bᵀ.

    Dropout draws from torch's generator, not from `seed`.
    """

    lora_A: Tensor
    lora_B: Tensor

    def __init__(
        self, base: Any, layout: LinearLayout, arrays: Mapping[str, Tensor], scale: float, dropout: float, seed: int
    ) -> None:
        super().__init__()
        self.base = base
        self.layout = layout
        self.scale = scale
        self.rate = dropout
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        for name, array in arrays.items():
            self.register_parameter(name, nn.Parameter(array, requires_grad=array.is_floating_point()))
        _exchange_hooks(self, base)  # A hook on the layer must see its whole output.

    def linear_layout(self) -> LinearLayout:
        return self.layout

    @property
    def weight(self) -> Tensor:
        """The adapted weight, so that a parent that reads it and never calls the layer still trains it."""
        weight: Tensor = self.base.weight
        update = self.scale * self.lora_B @ self.lora_A
        return weight + (update.mT if self.layout.transposed else update).to(weight.dtype)

    @property
    def bias(self) -> Any:
        return self.base.bias

    def as_projection(self) -> Projection | None:
        """The layer as a fused projection takes it. None if dropout, or the base layer, rules that out."""
        base = None if self._drops else projection_of(self.base)
        if base is None:
            return None
        return Projection(base.weight, base.bias, self.lora_A, self.lora_B, self.scale, base.int16)

    def as_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """An input and a dense weight whose product is the layer's, without its bias.

        Where tp splits the vocabulary, the weight is split alike.
        """
        b: Any = self.lora_B
        splits_vocabulary = is_sharded(b) and b.placements[-1].is_shard(0)

        def parts(role: str) -> Tensor:
            return (local if splits_vocabulary else gathered)(self._part(role))

        frozen = base_weight(self.layout, parts)
        factors = self._factors_of(frozen, parts)
        weight = extended_weight(frozen, parts(LORA_B), self.scale, factors, x)
        if splits_vocabulary:
            width = weight.shape[1]
            shape = torch.Size((self.out_features, width))
            weight = type(b.data).from_local(weight, b.device_mesh, b.placements, shape=shape, stride=(width, 1))
        return self.head_input(x), weight

    def head_input(self, x: Tensor) -> Tensor:
        """The input of `as_head`."""
        is_dora = MAGNITUDE in self.layout.parameters
        extended: Tensor = extended_input(x, self._dropped(x), gathered(self.lora_A), is_dora=is_dora)
        return extended

    def head_rows(self, rows: Tensor, tokens: Tensor, like: Tensor) -> Tensor:
        """The rows that the weight of `as_head` would have for some tokens, if the base had these."""
        magnitudes = gathered(self._part(MAGNITUDE))[tokens] if MAGNITUDE in self.layout.parameters else None
        b = gathered(self.lora_B)[tokens]
        extended: Tensor = extended_rows(rows, gathered(self.lora_A), b, self.scale, magnitudes, like)
        return extended

    def forward(self, x: Tensor, *group_sizes: Tensor) -> Tensor:
        """A stack of experts also takes `group_sizes`, the number of tokens for each."""
        if not group_sizes and is_large(x):
            outputs = try_fused([self.as_projection()], x)
            if outputs:
                return outputs[0].contiguous()
        x = autocast(x)
        if not group_sizes:
            (base_output,) = project([self.base], x)
            return self._plus_update(base_output, self._dropped(x))
        y: Tensor = self.base(x, *group_sizes)
        kernel = GROUPED_KERNEL.get(self)
        low_rank = ops.grouped_matmul(self._dropped(x), self.lora_A, *group_sizes, implementation=kernel)
        update = ops.grouped_matmul(low_rank, self.lora_B, *group_sizes, implementation=kernel)
        return y.add(update, alpha=self.scale)

    def extra_repr(self) -> str:
        return f"rank={self.lora_A.shape[-2]}, scale={self.scale:g}, dropout={self.rate:g}"

    @property
    def _drops(self) -> bool:
        return bool(self.rate) and self.training

    def _dropped(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.rate) if self._drops else x

    def _plus_update(self, y: Tensor, x: Tensor) -> Tensor:
        low_rank = x.reshape(-1, self.in_features).to(y.dtype) @ self.lora_A.to(y.dtype).T
        flat = torch.addmm(y.reshape(-1, self.out_features), low_rank, self.lora_B.to(y.dtype).T, alpha=self.scale)
        return flat.view(y.shape)

    def _part(self, role: str) -> Tensor:
        part: Tensor = attrgetter(self.layout.parameters[role].path)(self)
        return part

    def _factors_of(self, frozen: Tensor, parts: Parts) -> Tensor | None:
        """What each output is multiplied by, if anything."""
        return None


class DoraLinear(LoraLinear):
    """A linear layer with a DoRA adapter: LoRA's output, but for the bias, times m / |W + scale * B A| by rows.

    It has no `as_projection` of its own, so it is never fused with its neighbours.
    """

    #: Where tp splits the input features, it sets this to the sum over their shards.
    sum_over_inputs: Callable[[Tensor], Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        weight = super().weight
        factors = self._factors()
        return (weight * (factors if self.layout.transposed else factors[:, None])).to(weight.dtype)

    def forward(self, x: Tensor, *group_sizes: Tensor) -> Tensor:
        if self._drops:  # As in PEFT, all that differs from the base sees the input after dropout.
            x = autocast(x)
            dropped = self._dropped(x)
            base_of_dropped = self.base(dropped)
            unscaled = self._plus_update(base_of_dropped, dropped)
            y = self.base(x) + (unscaled - base_of_dropped)
        else:
            unscaled = super().forward(x)
            y = unscaled
        if self.bias is not None:
            unscaled = unscaled - self.bias.to(y.dtype)
        # The factors are close to 1, where bf16 would lose what they have learnt.
        return torch.addcmul(y, unscaled, (self._factors() - 1).to(y.dtype)).to(y.dtype)

    def _factors(self) -> Tensor:
        may_keep = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        kept = _KEPT_FACTORS.get() if may_keep else None
        if kept is not None and self in kept:
            return kept[self]
        factors = self._factors_of(base_weight(self.layout, self._part, self.in_features), self._part)
        if kept is not None:
            kept[self] = factors
        return factors

    def _factors_of(self, frozen: Tensor, parts: Parts) -> Tensor:
        squares = dora.squared_norms(frozen, parts(LORA_A), parts(LORA_B), self.scale)
        if self.in_features < self.layout.in_features:
            assert self.sum_over_inputs is not None
            squares = self.sum_over_inputs(squares)
        factors: Tensor = dora.row_factors(parts(MAGNITUDE), squares)
        return factors


@contextmanager
def keeping_dora_factors(kept: dict[Any, Tensor]) -> Iterator[None]:
    """A context for a step of generation. DoRA's norms take longer than the step, so each is found only once.

    Args:
        kept: Empty at first, and the same for all steps between which no weight changes.
    """
    token = _KEPT_FACTORS.set(kept)
    try:
        yield
    finally:
        _KEPT_FACTORS.reset(token)


def add_tied_head(model: nn.Module) -> None:
    """A PyTorch model has a module for its tied head already."""


def mark_head(model: nn.Module, layer: nn.Module) -> None:
    """Let the chunked loss skip the adapted head, if it would have skipped the plain one."""
    findings = FINDINGS.get(model)
    if findings is not None and not isinstance(findings.plain_head, str):
        make_skippable(layer)


def is_evaluating(model: nn.Module) -> bool:
    return not model.training


def without_adapter(layer: LoraLinear) -> Any:
    _exchange_hooks(layer, layer.base)
    return layer.base


def dense_layer(quantized: Any, weight: Tensor, dtype: str | None) -> nn.Linear:
    """An `nn.Linear` with this (out, in) weight, and a quantized layer's bias and hooks."""
    out_features, in_features = weight.shape
    torch_dtype = getattr(torch, dtype) if dtype else quantized.dense_like.dtype
    layer = nn.Linear(in_features, out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.to(torch_dtype))
    layer.bias = quantized.bias
    _exchange_hooks(layer, quantized)
    return layer.train(quantized.training)


def unwrap(module: nn.Module) -> None:
    """Undo `wrap_forward`, and the patch of `save_pretrained`."""
    for name in ("forward", "save_pretrained"):
        method = vars(module).get(name)
        while _is_our_wrapper(method):
            method = getattr(method, "__wrapped__", None)
        class_function = getattr(type(module), name, None)
        is_from_class = class_function is not None and getattr(method, "__func__", None) is class_function
        if method is None or is_from_class:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = method


def _is_our_wrapper(method: Any) -> bool:
    return isinstance(method, partial) and getattr(method.func, "__module__", "").startswith("meshwright")


def _exchange_hooks(one: nn.Module, other: nn.Module) -> None:
    """The dictionaries of hooks themselves change places, so that the hooks' handles still remove them."""
    for key in vars(nn.Module()):
        if key.startswith(("_forward_", "_backward_")) or key == "_is_full_backward_hook":
            vars(one)[key], vars(other)[key] = vars(other)[key], vars(one)[key]
