"""`lora.train_tokens`: a few rows of frozen embeddings, and of a frozen head, that train beside an adapter.

The rows are parameters of a module of their own, so the tables keep their names, their ties and their sharding.
"""

from collections.abc import Callable, Sequence

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array, widen
from meshwright.modules import Module, backend_of, join, layout_of, output_head
from meshwright.preparation import Preparation
from meshwright_layers.models.embeddings import EMBEDDING, HEAD, Table, tables_of

#: The model's child that holds the rows, as the parameters `EMBEDDING` and `HEAD`. A tied head has none of its own.
ROWS = "token_rows"


def row_paths(model: Module) -> dict[str, Table]:
    """The path of each parameter of rows, and the table whose rows it replaces."""
    parameters = backend_of(model).parameters(model)
    paths = {role: join(ROWS, role) for role in (EMBEDDING, HEAD) if join(ROWS, role) in parameters}
    tables = tables_of(model) if paths else {}
    return {path: tables[role] for role, path in paths.items()}


def add_token_rows(preparation: Preparation, in_full: set[str], targets: set[str]) -> Callable[[], set[str]]:
    """Check the plan. The result adds the rows to the model, and gives their paths."""
    model = preparation.model
    backend = preparation.backend
    tokens = preparation.plan.lora.train_tokens
    if not tokens:
        return set
    half = preparation.half(__name__)
    tables = tables_of(model)
    if EMBEDDING not in tables or not half.takes_rows(model) or not _is_plain_head(output_head(model)):
        raise UsageError(
            "lora.train_tokens needs a language model whose embeddings are a table and whose head is a linear layer. "
            "Train those of this model in full, with lora.train_modules."
        )
    parameters = backend.parameters(model)
    weights = {role: parameters[join(table.path, "weight")] for role, table in tables.items()}
    vocab = min(weight.value.shape[0] for weight in weights.values())
    if max(tokens) >= vocab:
        raise UsageError(f"lora.train_tokens has {max(tokens)}, and this model has {vocab} tokens. Use ids below that.")
    is_tied = HEAD not in weights or weights[HEAD].identity == weights[EMBEDDING].identity
    # A table that trains in full, or has an adapter, can learn these tokens already.
    frozen = [
        role
        for role, table in tables.items()
        if join(table.path, "weight") not in in_full and table.path not in targets
    ]
    own = [role for role in frozen if role == EMBEDDING or not is_tied]
    values = {role: _first_rows(model, weights[role].value, tokens) for role in own}

    def apply() -> set[str]:
        if values:
            half.install(preparation, tokens, values, is_tied=is_tied)
        for role, table in tables.items():
            if role in frozen:
                preparation.changed(table.name, f"the rows of {len(tokens)} of its tokens train")
            else:
                preparation.left_alone(table.name, "needs no lora.train_tokens, since all its rows can change")
        return {join(ROWS, role) for role in values}

    return apply


def _is_plain_head(head: Module | None) -> bool:
    if head is None:
        return True
    layout = layout_of(head)
    return layout is not None and not layout.transposed and "weight" in layout.parameters


def _first_rows(model: Module, weight: Array, tokens: Sequence[int]) -> Array:
    backend = backend_of(model)
    if backend.is_abstract(weight):
        return backend.abstract((len(tokens), weight.shape[1]), "float32")
    return widen(weight[np.array(tokens)])
