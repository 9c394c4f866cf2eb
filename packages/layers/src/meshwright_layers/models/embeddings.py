"""Finds the modules of a language model that have a row for each token."""

from dataclasses import dataclass

from meshwright.modules import Module, join, output_head, own_map, walk

EMBEDDING = "embedding"
HEAD = "head"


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
