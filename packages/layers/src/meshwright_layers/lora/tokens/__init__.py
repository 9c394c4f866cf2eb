"""`lora.train_tokens`: a few rows of frozen embeddings, and of a frozen head, that train beside an adapter.

The rows are parameters of a module of their own, so the tables keep their names, their ties and their sharding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright import UsageError, ops
from meshwright.arrays import Array, namespace, widen
from meshwright.modules import Module, backend_of, join, layout_of, output_head, own_map, walk
from meshwright.ops._linear_cross_entropy import IGNORED
from meshwright.preparation import Preparation

#: The model's child that holds the rows, and the names of its two parameters. A tied head has none of its own.
ROWS, EMBEDDING, HEAD = "token_rows", "embedding", "head"
# A bias that leaves a logit no probability, and is finite in f16.
_SILENT = -(2.0**15)


@dataclass(frozen=True)
class Table:
    """A module that has a row for each token: its path in the model, and its name in files."""

    path: str
    name: str


def tables_of(model: Module) -> dict[str, Table]:
    """The embeddings, and the head if it is a module."""
    embeddings = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    ends = {EMBEDDING: embeddings, HEAD: output_head(model)}
    stored = own_map(model).by_live
    found: dict[str, Table] = {}
    for path, module in walk(model):
        for role in (role for role, end in ends.items() if module is end):
            pieces = stored.get(join(path, "weight"))
            found.setdefault(role, Table(path, pieces[0].name.removesuffix(".weight") if pieces else path))
    return found


def row_paths(model: Module) -> dict[str, Table]:
    """The path of each parameter of rows, and the table whose rows it replaces."""
    parameters = backend_of(model).parameters(model)
    paths = {role: join(ROWS, role) for role in (EMBEDDING, HEAD) if join(ROWS, role) in parameters}
    tables = tables_of(model) if paths else {}
    return {path: tables[role] for role, path in paths.items()}


def add_token_rows(preparation: Preparation, in_full: set[str], targets: set[str]) -> Callable[[], set[str]]:
    """Check the plan. The result adds the rows to the model, and gives their paths."""
    model, backend = preparation.model, preparation.backend
    tokens = preparation.plan.lora.train_tokens
    if not tokens:
        return set
    half, tables = preparation.half(__name__), tables_of(model)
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


def slots_of(ids: Array, tokens: Array) -> tuple[Array, Array]:
    """Which of the ids are among the tokens, and their places there. The place of any other is 0."""
    xp = namespace(ids)
    matches = ids[..., None] == tokens
    return xp.any(matches, axis=-1), xp.argmax(xp.astype(matches, xp.int32), axis=-1)


def losses_with_columns(
    x: Array,
    weight: Array,
    targets: Array,
    tokens: Array,
    columns: Array,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> Array:
    """As `ops.linear_cross_entropy`, where `columns` (..., tokens) replaces the raw logits of `tokens`.

    The op sees a frozen head in which a bias silences those tokens. Subtracting their old logits from its
    log-sum-exp instead would lose every digit where they had nearly all the probability.
    """
    xp = namespace(x)
    is_replaced = slots_of(xp.arange(weight.shape[0], device=xp.device_of(x)), tokens)[0]
    silencing = xp.where(is_replaced, _SILENT, 0.0 if bias is None else bias)
    # The op gives the log-sum-exp of a position with no target too, unless it is marked so.
    marked = xp.derived(lambda ids: xp.where(ids < 0, IGNORED, xp.astype(ids, xp.int32)), targets)
    losses, lse = ops.linear_cross_entropy(
        x, weight, marked, bias=silencing, scale=scale, softcap=softcap, return_lse=True, implementation=implementation
    )
    logits, others = scale * widen(columns), lse
    if softcap is not None:  # The cap lifts a silenced logit to -softcap.
        logits = softcap * xp.tanh(logits / softcap)
        share = xp.exp(xp.where(targets < 0, _SILENT, -softcap - lse))
        others = lse + xp.log1p(-len(tokens) * share)
    parts = xp.concat([others[..., None], logits], axis=-1)
    peak = xp.stop_gradient(xp.max(parts, axis=-1))
    log_sum = xp.log(xp.sum(xp.exp(parts - peak[..., None]), axis=-1))
    matches = targets[..., None] == tokens
    picked = xp.sum(xp.where(matches, logits, 0.0), axis=-1)
    above = xp.where(xp.any(matches, axis=-1), peak - picked, peak - lse + losses)
    return xp.where(targets < 0, 0.0, above + log_sum)
