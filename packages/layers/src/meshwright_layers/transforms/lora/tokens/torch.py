"""Trained rows in PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.modules import output_head
from meshwright.modules.torch import gathered, wrap_forward
from meshwright.preparation import Preparation
from meshwright_layers.models.embeddings import EMBEDDING, HEAD
from meshwright_layers.nn.token_rows import slots_of
from meshwright_layers.transforms.lora.tokens import ROWS


class TrainedEmbeddings(nn.Module):
    """The rows of some tokens. Optimizers that treat embeddings apart know it by its name."""

    tokens: Tensor

    def __init__(self, tokens: tuple[int, ...], values: dict[str, Tensor], *, is_tied: bool) -> None:
        super().__init__()
        for role, value in values.items():
            self.register_parameter(role, nn.Parameter(value))
        self.ids = tokens
        #: The parameter that has the head's rows, if one does.
        self.head_role = EMBEDDING if is_tied else HEAD if HEAD in values else None
        first = next(iter(values.values()))
        device = "cpu" if first.is_meta else first.device
        self.register_buffer("tokens", torch.tensor(tokens, device=device), persistent=False)

    def forward(self, role: str) -> Tensor:
        """One table's rows. They are read by a call, since tp gathers what it has split around a call."""
        rows: Tensor = getattr(self, role)
        return rows

    def columns(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The head's logits for these tokens."""
        rows = self(self.head_role).to(x.dtype)
        return nn.functional.linear(x, rows, None if bias is None else gathered(bias)[self.tokens].to(x.dtype))


def takes_rows(model: Any) -> bool:
    return isinstance(model.get_input_embeddings(), nn.Embedding)


def head_rows(model: nn.Module) -> TrainedEmbeddings | None:
    """The model's trained rows, if its head has any."""
    rows = getattr(model, ROWS, None)
    return rows if isinstance(rows, TrainedEmbeddings) and rows.head_role else None


def install(preparation: Preparation, tokens: tuple[int, ...], values: dict[str, Tensor], *, is_tied: bool) -> None:
    model = preparation.model
    rows = TrainedEmbeddings(tokens, values, is_tied=is_tied).train(model.training)
    model.add_module(ROWS, rows)
    if EMBEDDING in values and getattr(preparation.run, "mesh", None) is not None:
        # tp wraps the table's forward later, and hands it other ids. Without a mesh, a hook would rule out CUDA graphs.
        model.get_input_embeddings().register_forward_hook(partial(_with_rows, rows), prepend=True, with_kwargs=True)
    elif EMBEDDING in values:
        wrap_forward(model.get_input_embeddings(), partial(_embedded, rows))
    if rows.head_role and (head := output_head(model)) is not None:
        wrap_forward(head, partial(_logits, rows), innermost=True)  # Inside what the fused loss skips.


def _embedded(rows: TrainedEmbeddings, table: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    return _with_rows(rows, table, args, kwargs, forward(*args, **kwargs))


def _with_rows(rows: TrainedEmbeddings, table: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """The rows go through the table's own forward, which may scale them."""
    ids = args[0] if args else next(iter(kwargs.values()))
    is_trained, slots = slots_of(ids, rows.tokens)
    small = copy.copy(table)
    vars(small)["_parameters"] = vars(table)["_parameters"] | {"weight": rows(EMBEDDING).to(table.weight.dtype)}
    small.padding_idx = rows.ids.index(table.padding_idx) if table.padding_idx in rows.ids else None
    return torch.where(is_trained[..., None], type(table).forward(small, slots), output)


def _logits(rows: TrainedEmbeddings, head: Any, forward: Callable[..., Any], /, x: Tensor) -> Tensor:
    logits: Tensor = forward(x)
    return logits.index_copy(-1, rows.tokens, rows.columns(x, head.bias).to(logits.dtype))
