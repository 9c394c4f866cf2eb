"""Finds a language model's embeddings and head: the modules that have a row for each token."""

from dataclasses import dataclass

from meshwright.modules import LABELS, Module, declared_state_map, join, output_head, walk

EMBEDDING = "embedding"
HEAD = "head"


@dataclass(frozen=True)
class Table:
    """A module that has a row for each token: its path in the model, and its name in files."""

    path: str
    name: str


def tables_of(model: Module) -> dict[str, Table]:
    """The embeddings under `EMBEDDING`, and the head under `HEAD` if it is a module and not a scorer's."""
    embeddings = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    by_role = {EMBEDDING: embeddings, HEAD: output_head(model) if LABELS.own(model) is None else None}
    stored = declared_state_map(model).by_live
    tables: dict[str, Table] = {}
    for path, module in walk(model):
        for role, table_module in by_role.items():
            if module is table_module:
                pieces = stored.get(join(path, "weight"))
                name = pieces[0].name.removesuffix(".weight") if pieces else path
                tables.setdefault(role, Table(path, name))
    return tables
