"""`lora.train_tokens`: a few rows of frozen embeddings, and of a frozen head, that train beside an adapter.

A *table* is the embeddings or the head. The rows are parameters of a module of their own, so the tables keep their
names, their ties and their sharding.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array, widen
from meshwright.modules import Module, backend_of, join, layout_of, output_head
from meshwright.modules.selection import select
from meshwright.preparation import Preparation
from meshwright_layers.models.embeddings import EMBEDDING, HEAD, Table, tables_of
from meshwright_layers.options.lora import LoraOptions, Tokens

#: The model's child that holds the rows, as the parameters `EMBEDDING` and `HEAD`. A tied head has none of its own.
ROWS = "token_rows"
_log = logging.getLogger("meshwright.layers")


class Backend(Protocol):
    """How a framework's model gets the trained rows."""

    def supports_token_rows(self, model: Module, /) -> bool: ...
    def install(
        self, preparation: Preparation, ids: dict[str, tuple[int, ...]], values: dict[str, Array], /, *, is_tied: bool
    ) -> None: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def row_paths(model: Module) -> dict[str, Table]:
    """The path of each parameter of rows, and the table whose rows it replaces."""
    parameters = backend_of(model).parameters(model)
    paths = {role: join(ROWS, role) for role in (EMBEDDING, HEAD) if join(ROWS, role) in parameters}
    tables = tables_of(model) if paths else {}
    return {path: tables[role] for role, path in paths.items()}


def row_ids(model: Module, path: str) -> tuple[int, ...]:
    """The tokens whose rows the parameter at one of `row_paths` has, in their order there."""
    rows, _, role = path.partition(".")
    ids: tuple[int, ...] = dict(getattr(model, rows).ids)[role]
    return ids


def tokens_by_role(model: Module, options: LoraOptions) -> dict[str, Tokens]:
    """The tokens that `lora.train_tokens` has for the embeddings and for the head, whether or not it is a module."""
    names = {role: table.name for role, table in tables_of(model).items()}
    for tied in model.tied_names() if hasattr(model, "tied_names") else ():
        names.setdefault(HEAD, tied.removesuffix(".weight"))
    by_role: dict[str, Tokens] = dict.fromkeys(names, ())
    for pattern, tokens in options.tokens_by_table.items():
        candidates = {role: [[name]] for role, name in names.items()}
        for role in select("lora.train_tokens", [pattern], candidates, "table of embeddings or head"):
            by_role[role] = tuple(dict.fromkeys((*by_role[role], *tokens)))
    return by_role


def head_rows_role(values: dict[str, Array], *, is_tied: bool) -> str | None:
    """Which of these parameters has the head's rows, if one does."""
    if is_tied:
        return EMBEDDING
    return HEAD if HEAD in values else None


def add_token_rows(preparation: Preparation, fully_trained: set[str], targets: set[str]) -> Callable[[], set[str]]:
    """Check the plan, and return a function that adds the rows to the model and gives their paths.

    Args:
        preparation: The model and the plan.
        fully_trained: The paths of the parameters that train in full.
        targets: The paths of the layers that get an adapter.
    """
    model = preparation.model
    if not preparation.plan.lora.train_tokens:
        return lambda: set()
    rows_backend = backend(preparation.backend.NAME)
    tables = tables_of(model)
    if EMBEDDING not in tables or not rows_backend.supports_token_rows(model) or not _is_plain_head(output_head(model)):
        raise UsageError(
            "lora.train_tokens needs a language model whose embeddings are a table and whose head is a linear layer. "
            "Train those of this model in full, with lora.train_modules."
        )
    parameters = preparation.backend.parameters(model)
    weights = {role: parameters[join(table.path, "weight")] for role, table in tables.items()}
    vocab = min(weight.value.shape[0] for weight in weights.values())
    by_role = tokens_by_role(model, preparation.plan.lora)
    ids = {role: _checked_ids(tokens, vocab) for role, tokens in by_role.items()}
    is_tied = HEAD in ids and weights.get(HEAD, weights[EMBEDDING]).identity == weights[EMBEDDING].identity
    # A table that trains in full, or has an adapter, can learn these tokens already. As in PEFT, though, a tied head
    # has the embeddings' rows under its adapter.
    frozen_roles = [
        role
        for role, table in tables.items()
        if join(table.path, "weight") not in fully_trained and (is_tied or table.path not in targets)
    ]
    if is_tied and ids[HEAD] and set(ids[HEAD]) != set(ids[EMBEDDING]):
        raise UsageError(
            "lora.train_tokens gives the head other tokens than the embeddings, to which it is tied. Give one list."
        )
    ids = {role: ids[role] for role in frozen_roles if ids[role] and (role == EMBEDDING or not is_tied)}
    if is_tied and ids and preparation.plan.lora.dora and HEAD in tables and tables[HEAD].path in targets:
        _log.warning("PEFT cannot run a tied head that has both DoRA and lora.train_tokens. Export the result merged.")
    values = {role: _initial_rows(model, weights[role].value, tokens) for role, tokens in ids.items()}

    def apply() -> set[str]:
        if values:
            rows_backend.install(preparation, ids, values, is_tied=is_tied)
        for role, table in tables.items():
            if role not in frozen_roles:
                preparation.left_alone(table.name, "needs no lora.train_tokens, since all its rows can change")
            elif tokens := ids.get(EMBEDDING if is_tied else role):
                preparation.changed(table.name, f"the rows of {len(tokens)} of its tokens train")
        return {join(ROWS, role) for role in values}

    return apply


def _checked_ids(tokens: Tokens, vocab: int) -> tuple[int, ...]:
    ids = tuple(token for token in tokens if isinstance(token, int))
    if texts := [token for token in tokens if isinstance(token, str)]:
        raise UsageError(
            f"lora.train_tokens has the text {texts[0]!r}, and prepare has no tokenizer. Give its id, or open the "
            "model with Pretrained."
        )
    if max(ids, default=0) >= vocab:
        raise UsageError(f"lora.train_tokens has {max(ids)}, and this model has {vocab} tokens. Use ids below that.")
    return ids


def _is_plain_head(head: Module | None) -> bool:
    if head is None:
        return True
    layout = layout_of(head)
    return layout is not None and not layout.transposed and "weight" in layout.parameters


def _initial_rows(model: Module, weight: Array, tokens: Sequence[int]) -> Array:
    module_backend = backend_of(model)
    if module_backend.is_abstract(weight):
        return module_backend.abstract((len(tokens), weight.shape[1]), "float32")
    return widen(weight[np.array(tokens)])
