"""Partition rules for known families, and for any transformers model that has a plan for tensor parallelism."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright.modules import Module, backend_of, declared_axes, declared_state_map, join, layout_of, walk
from meshwright_sharding.partition_rules import PartitionRules
from meshwright_sharding.specs import transposed_if

_Rules = list[tuple[str, Any]]
_NOTHING = r"(?!)"  # A pattern that never matches.
#: In a preset's rule, it stands for tp if that divides the dimension, and otherwise for nothing.
TP_WHERE_EVEN = "tp where even"


@dataclass(frozen=True)
class Preset:
    """Rules on the checkpoint's names and layouts, and how a transformers model's own code can follow them.

    Attributes:
        rules: The partition rules.
        keep_split: A pattern for the layers that hand split activations from one to the next.
        between: A pattern for the modules that lie between those, and so see only a part of the activations.
    """

    rules: _Rules
    keep_split: str = _NOTHING
    between: str = _NOTHING


def _colwise(axis: str) -> Any:
    """The spec of an (out, in) weight whose outputs the axis splits."""
    return (axis, "fsdp"), None


def _rowwise(axis: str) -> Any:
    """The spec of an (out, in) weight whose inputs the axis splits."""
    return "fsdp", axis


_EXPERTS: _Rules = [
    (r"\bexperts\.(gate_up_proj|down_proj)\.weight$", ("fsdp",)),  # tp would part a fused layer's gate from its up.
    (r"experts\.\d+\.(w1|w3|gate_proj|up_proj)\.weight$", _colwise("mlp")),
    (r"experts\.\d+\.(w2|down_proj)\.weight$", _rowwise("mlp")),
]
_REST: _Rules = [(r"norm[^.]*\.|(^|\.)ln_|bias$", ()), (r".*", ("fsdp",))]
_LLAMA: _Rules = [
    (r"(embed_tokens|lm_head)\.weight$", _colwise("vocab")),
    (r"q_proj\.weight$", _colwise("heads")),
    (r"[kv]_proj\.weight$", _colwise("kv_heads")),
    (r"o_proj\.weight$", _rowwise("heads")),
    (r"(gate|up)_proj\.weight$", _colwise("mlp")),
    (r"down_proj\.weight$", _rowwise("mlp")),
]
# GPT-2 stores (in, out), so its specs are the other way round. Its one layer for q, k and v cannot be cut by head,
# so its output is gathered.
_GPT2: _Rules = [
    (r"(wte|lm_head)\.weight$", _colwise("vocab")),
    (r"attn\.c_attn\.weight$", _rowwise("heads")),
    (r"attn\.c_proj\.weight$", _colwise("heads")),
    (r"mlp\.c_fc\.weight$", _rowwise("mlp")),
    (r"mlp\.c_proj\.weight$", _colwise("mlp")),
]
#: The presets by name.
PRESETS = {
    "llama": Preset(_LLAMA + _REST, keep_split=r"_proj$", between=r"[qk]_norm$"),
    "mixtral": Preset(_EXPERTS + _LLAMA + _REST, keep_split=r"_proj$"),
    "gpt2": Preset(_GPT2 + _REST, keep_split=r"\.mlp\."),
}
_PRESET_OF_FAMILY = dict.fromkeys(("gemma2", "mistral", "qwen2", "qwen3"), "llama")

# The styles in a transformers model's `tp_plan`.
_SPEC_OF_STYLE = {
    "colwise": _colwise,
    "colwise_gather_output": _colwise,
    "rowwise": _rowwise,
    "rowwise_split_input": _rowwise,
}
_KEEP_SPLIT_STYLES = ("colwise", "rowwise")
_BETWEEN_STYLE = "replicated_with_grad_allreduce"


def preset(name: str, *, min_size: int = 0) -> PartitionRules:
    """The partition rules for a model family, on the names and layouts of its checkpoints.

    Args:
        name: "llama", "gpt2" or "mixtral".
        min_size: Arrays with fewer elements are replicated.

    >>> preset("llama").spec("model.layers.0.mlp.down_proj.weight", (8, 32), {"fsdp": 2, "tp": 2})
    (('fsdp',), ('tp',))
    """
    if name not in PRESETS:
        raise UsageError(f"There is no preset named {name!r}. {suggest(name, PRESETS)}")
    return PartitionRules(PRESETS[name].rules, min_size=min_size)


def preset_for(model: Module) -> Preset:
    """The preset of the model's family, or one from the axes that it declares and its `tp_plan`.

    With none of those, tp splits each linear layer on its own.
    """
    family = str(getattr(getattr(model, "config", None), "model_type", None))
    known = PRESETS.get(_PRESET_OF_FAMILY.get(family, family))
    if known and hasattr(model, "get_input_embeddings"):
        return known
    inferred = _from_tp_plan(model)
    declared = _from_declared_axes(model)
    return Preset(
        declared.rules + _EXPERTS + inferred.rules + _REST,
        keep_split=f"{declared.keep_split}|{inferred.keep_split}",
        between=f"{declared.between}|{inferred.between}",
    )


def starred(path: str) -> str:
    """The path with * for the numbers of layers and experts."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)


def _from_tp_plan(model: Module) -> Preset:
    """Rules for the embeddings, the head and the linear layers. Without a `tp_plan`, each layer's outputs are split."""
    modules = dict(walk(model))
    tp_plan = getattr(model, "tp_plan", None) or {}
    styles = {path: tp_plan[starred(path)] for path in modules if path and tp_plan.get(starred(path))}
    embeddings = _embedding_paths(model, modules)
    specs = dict.fromkeys(embeddings, _colwise("vocab"))
    planned = []
    for path, module in modules.items():
        layout = layout_of(module)
        if layout is None or layout.grouped or path in embeddings or ".base" in path:
            continue
        if styles.get(path) in _SPEC_OF_STYLE:
            axis = "heads" if re.search(r"att(n|ention)", path) else "mlp"
            spec = _SPEC_OF_STYLE[styles[path]](axis)
            planned.append(path)
        elif tp_plan or type(module).__name__.startswith("NonDynamically"):  # nn.MultiheadAttention never calls that.
            continue
        else:
            spec = _colwise(TP_WHERE_EVEN)
        # Rules on `weight` see Flax's kernels as (out, in).
        specs[path] = transposed_if(layout.transposed and backend_of(model).NAME == "torch", spec)
    names = _names_by_path(model)
    rules = {_in_any_layer([join(names(path)[0], "weight")]): spec for path, spec in specs.items()}

    doubtful = {starred(path) for path in planned if not _siblings_are_planned(path, modules, styles)}
    keep_split = [path for path in planned if styles[path] in _KEEP_SPLIT_STYLES and starred(path) not in doubtful]
    parents = set(map(_parent, keep_split))
    between = [path for path, style in styles.items() if style == _BETWEEN_STYLE and _parent(path) in parents]
    return Preset(list(rules.items()), _in_any_layer(keep_split), _in_any_layer(between))


def _embedding_paths(model: Module, modules: dict[str, Module]) -> list[str]:
    """The paths of the input embeddings and of the head."""
    getters = [getattr(model, f"get_{end}_embeddings", lambda: None) for end in ("input", "output")]
    embeddings = [get() for get in getters]
    return [path for path, module in modules.items() if any(module is embedding for embedding in embeddings)]


def _siblings_are_planned(path: str, modules: dict[str, Module], styles: dict[str, str]) -> bool:
    """Whether the `tp_plan` gives every weight beside this layer a style that we know to work on split activations."""
    parent = _parent(path)
    siblings = (name.partition(".")[0] for name, _ in modules[parent].named_parameters())
    return all(styles.get(join(parent, name)) in (*_KEEP_SPLIT_STYLES, _BETWEEN_STYLE) for name in siblings)


def _from_declared_axes(model: Module) -> Preset:
    """Rules from the logical axes that modules give their layers. What tp does not split is stored over fsdp."""
    names_by_spec: dict[Any, list[str]] = {}
    keep_split: list[str] = []
    between: list[str] = []
    names = _names_by_path(model)
    for path, axes in declared_axes(model).items():
        for name, (out_axis, in_axis) in axes.layers.items():
            if out_axis:
                spec = _colwise(out_axis)
            elif in_axis:
                spec = _rowwise(in_axis)
            else:
                spec = ("fsdp",)
            names_by_spec.setdefault(spec, []).extend(join(layer, "weight") for layer in names(join(path, name)))
        if axes.accepts_shards:
            keep_split += [names(join(path, name))[0] for name in axes.layers]
            between += [join(path, name) for name in axes.between]
    rules = [(_one_of(weights), spec) for spec, weights in names_by_spec.items()]
    return Preset(rules, _one_of(keep_split), _one_of(between))


def _names_by_path(model: Module) -> Callable[[str], list[str]]:
    """From a module's path to its names, which rules match. A stack has a name for each layer."""
    declared = declared_state_map(model).by_live

    def names(path: str) -> list[str]:
        pieces = declared.get(join(path, "weight"), ())
        return [piece.name.removesuffix(".weight") for piece in pieces] or [path]

    return names


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _one_of(paths: list[str]) -> str:
    """A pattern for exactly these paths."""
    return f"^({'|'.join(map(re.escape, paths))})$" if paths else _NOTHING


def _in_any_layer(paths: list[str]) -> str:
    """A pattern for these paths, in any layer."""
    distinct = list(dict.fromkeys(map(starred, paths)))
    return _one_of(distinct).replace(r"\*", r"\d+")
