"""Fits an adapter to a wrapper, whichever of the family's classes it was made for."""

from meshwright import UsageError
from meshwright.modules import backend_of, named_state
from meshwright.modules.selection import with_ancestors
from meshwright_layers.hf.files.adapter import Adapter
from meshwright_layers.models import Blueprint
from meshwright_layers.models.embeddings import EMBEDDING, HEAD, tables_of
from meshwright_layers.models.towers import TOWERS, Towers, is_within
from meshwright_layers.options.model import Vision
from meshwright_layers.transforms.lora import tied_names

# What a text model's own class calls its decoder and its head.
_DECODER = "model."
_HEAD = "lm_head"


def for_wrapper(adapter: Adapter, blueprint: Blueprint) -> Adapter:
    """The adapter under the wrapper's names, and without the adapters of a tower that training left at zero.

    Args:
        adapter: It may have the names of the text model's class, or older ones.
        blueprint: The wrapper. In PyTorch it must still have its towers.
    """
    model = blueprint.model
    towers = TOWERS.of(model)
    tensors = (*named_state(model).by_name, *tied_names(model))
    known = {module for tensor in tensors for module in with_ancestors(tensor)}
    unknown = adapter.modules - known
    newer_names = _from_text_class(unknown, known, blueprint) | _from_older_files(unknown, blueprint)
    text_model = [_decoder_of(blueprint), *blueprint.by_token.values()]

    def is_of_tower(name: str) -> bool:
        """The JAX decoder does not know its towers, but has nothing else beside the language model."""
        return towers.holds(name) or not (name in known or is_within(name, text_model))

    of_towers = {module for module in adapter.modules if is_of_tower(newer_names.get(module, module))}
    if of_towers == adapter.modules:  # It may be another model's, which `check_names` says.
        of_towers = set()
    untrained = {module for module in of_towers if not adapter.changes_module(module)}
    if of_towers - untrained and backend_of(model).NAME != "torch":
        raise UsageError(
            f"{adapter.source.name} has trained {min(of_towers - untrained)}, and JAX has only the text model of an "
            'image-text model. Set framework = "torch".'
        )
    names: dict[str, str | None] = {**newer_names, **dict.fromkeys(untrained)}
    return adapter.renamed(names) if names else adapter


def vision_for(adapter: Adapter, towers: Towers, requested: Vision | None) -> Vision | None:
    """The `model.vision` to open an adapter with. What it has trained of the towers is loaded, and goes on training."""
    trained = sorted(module for module in adapter.modules if towers.holds(module))
    if trained and requested == "off":
        raise UsageError(
            f'{adapter.source.name} has trained {trained[0]}, which model.vision = "off" leaves out. Remove the key.'
        )
    in_projector = [module for module in trained if is_within(module, towers.projectors)]
    has_tower = not set(towers.paths) <= {*towers.projectors, *towers.for_audio}
    lacks_projector = requested in ("projector", "all") and towers.projectors and not in_projector
    lacks_tower = requested == "all" and has_tower and trained == in_projector
    if lacks_projector or lacks_tower:
        raise UsageError(
            f'{adapter.source.name} is an adapter, and model.vision = "{requested}" is not what it was made with. '
            "Remove the key to go on training it, or export it as a merged model to put a new adapter on top."
        )
    return requested or ("frozen" if trained else None)


def _decoder_of(blueprint: Blueprint) -> str:
    return tables_of(blueprint.model)[EMBEDDING].name.rpartition(".")[0]


def _from_text_class(modules: set[str], known: set[str], blueprint: Blueprint) -> dict[str, str]:
    tables = tables_of(blueprint.model)
    decoder = _decoder_of(blueprint)
    names = {_HEAD: tables[HEAD].name} if _HEAD in modules and HEAD in tables else {}
    for module in modules:
        inner = module.removeprefix(_DECODER)
        if module.startswith(_DECODER) and f"{decoder}.{inner.partition('.')[0]}" in known:
            names[module] = f"{decoder}.{inner}"
    return names


def _from_older_files(modules: set[str], blueprint: Blueprint) -> dict[str, str]:
    """transformers 4 named a wrapper's modules as its files still do. The shapes do not matter here."""
    stored = blueprint.map_files({f"{module}.weight": (1, 1) for module in modules})
    names = {(piece.live, piece.at): piece.name for piece in named_state(blueprint.model).pieces}
    return {
        piece.name.removesuffix(".weight"): names[piece.live, piece.at].removesuffix(".weight")
        for piece in stored.pieces
        if (piece.live, piece.at) in names and not (piece.part or piece.region)
    }
