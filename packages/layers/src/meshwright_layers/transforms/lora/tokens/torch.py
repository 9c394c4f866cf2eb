"""`lora.train_tokens` in PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.modules import output_head
from meshwright.modules.torch import gathered, wrap_forward
from meshwright.preparation import Preparation
from meshwright_layers.models.embeddings import EMBEDDING
from meshwright_layers.nn.token_rows import slots_of
from meshwright_layers.transforms.lora.tokens import ROWS, head_rows_role
from meshwright_layers.transforms.lora.torch import LoraLinear


class TrainedEmbeddings(nn.Module):
    """The trainable rows of some tokens. Optimizers that treat embeddings apart know this class by its name."""

    embedding_tokens: Tensor

    def __init__(self, ids: dict[str, tuple[int, ...]], values: dict[str, Tensor], *, is_tied: bool) -> None:
        super().__init__()
        for role, value in values.items():
            self.register_parameter(role, nn.Parameter(value))
        self.ids = ids
        self.head_role = head_rows_role(values, is_tied=is_tied)
        any_rows = next(iter(values.values()))
        device = "cpu" if any_rows.is_meta else any_rows.device
        for role, tokens in ids.items():
            self.register_buffer(f"{role}_tokens", torch.tensor(tokens, device=device), persistent=False)

    @property
    def tokens(self) -> Tensor:
        """The tokens whose rows of the head train."""
        return self.get_buffer(f"{self.head_role}_tokens")

    def forward(self, role: str) -> Tensor:
        """One table's rows. They are read by a call, since tp gathers what it has split around a call."""
        rows: Tensor = getattr(self, role)
        return rows

    def in_head(self, head: nn.Module, weight: Tensor) -> Tensor:
        """The head's weight, with the trained rows in their places. Under an adapter, it is that of `as_head`."""
        return weight.index_copy(0, self.tokens, self._rows_of(head, weight))

    def columns(self, head: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
        """The head's logits for these tokens. Under an adapter, the input is that of `as_head`."""
        if bias is not None:
            bias = gathered(bias)[self.tokens].to(x.dtype)
        return nn.functional.linear(x, self._rows_of(head, x), bias)

    def _rows_of(self, head: nn.Module, like: Tensor) -> Tensor:
        rows: Tensor = self(self.head_role)
        return head.head_rows(rows, self.tokens, like) if isinstance(head, LoraLinear) else rows.to(like.dtype)


def supports_token_rows(model: Any) -> bool:
    return isinstance(model.get_input_embeddings(), nn.Embedding)


def head_rows(model: nn.Module) -> TrainedEmbeddings | None:
    """The model's trained rows, if its head has any."""
    rows = getattr(model, ROWS, None)
    return rows if isinstance(rows, TrainedEmbeddings) and rows.head_role else None


def install(
    preparation: Preparation, ids: dict[str, tuple[int, ...]], values: dict[str, Tensor], *, is_tied: bool
) -> None:
    model = preparation.model
    rows = TrainedEmbeddings(ids, values, is_tied=is_tied).train(model.training)
    model.add_module(ROWS, rows)
    if EMBEDDING in values and getattr(preparation.run, "mesh", None) is not None:
        # tp wraps the table's forward later, and hands it other ids. Without a mesh, a hook would rule out CUDA graphs.
        model.get_input_embeddings().register_forward_hook(partial(_with_rows, rows), prepend=True, with_kwargs=True)
    elif EMBEDDING in values:
        wrap_forward(model.get_input_embeddings(), partial(_embedding_forward, rows))
    head = output_head(model) if rows.head_role else None
    if head is not None:
        wrap_forward(head, partial(_head_forward, rows), innermost=True)  # Inside what the fused loss skips.


def _embedding_forward(
    rows: TrainedEmbeddings, table: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Tensor:
    return _with_rows(rows, table, args, kwargs, forward(*args, **kwargs))


def _with_rows(rows: TrainedEmbeddings, table: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """Put the trained rows into the table's output. They go through its own forward, which may scale them."""
    ids = args[0] if args else next(iter(kwargs.values()))
    is_trained, slots = slots_of(ids, rows.embedding_tokens)
    weight = rows(EMBEDDING).to(table.weight.dtype)
    small_table = copy.copy(table)
    vars(small_table)["_parameters"] = vars(table)["_parameters"] | {"weight": weight}
    tokens = rows.ids[EMBEDDING]
    small_table.padding_idx = tokens.index(table.padding_idx) if table.padding_idx in tokens else None
    return torch.where(is_trained[..., None], type(table).forward(small_table, slots), output)


def _head_forward(rows: TrainedEmbeddings, head: Any, forward: Callable[..., Any], /, x: Tensor) -> Tensor:
    logits: Tensor = forward(x)
    if isinstance(head, LoraLinear):
        x = head.head_input(x)
    return logits.index_copy(-1, rows.tokens, rows.columns(head, x, head.bias).to(logits.dtype))
