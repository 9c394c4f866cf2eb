"""Partition rules for known families, and for any transformers model that has a plan for tensor parallelism."""

import re
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright.modules import Module, backend_of, declared_axes, join, layout_of, walk
from meshwright_sharding.partition_rules import PartitionRules

_Rules = list[tuple[str, Any]]
_NOTHING = r"(?!)"
#: In a rule of ours: tp if it divides the dimension, and otherwise nothing.
WHERE_EVEN = "tp where even"


@dataclass(frozen=True)
class Preset:
    """Rules on the checkpoint's names and layouts, and how a transformers model's own code can follow them.

    The layers that match `keep_split` hand split activations from one to the next. The modules that
    match `between` lie between those, and so see only a part of them.
    """

    rules: _Rules
    keep_split: str = _NOTHING
    between: str = _NOTHING


def _columns(axis: str) -> Any:
    return (axis, "fsdp"), None


def _rows(axis: str) -> Any:
    return "fsdp", axis


_EXPERTS: _Rules = [
    (r"experts\.\d+\.(w1|w3|gate_proj|up_proj)\.weight$", _columns("mlp")),
    (r"experts\.\d+\.(w2|down_proj)\.weight$", _rows("mlp")),
]
_REST: _Rules = [(r"norm[^.]*\.|(^|\.)ln_|bias$", ()), (r".*", ("fsdp",))]
_LLAMA: _Rules = [
    (r"(embed_tokens|lm_head)\.weight$", _columns("vocab")),
    (r"q_proj\.weight$", _columns("heads")),
    (r"[kv]_proj\.weight$", _columns("kv_heads")),
    (r"o_proj\.weight$", _rows("heads")),
    (r"(gate|up)_proj\.weight$", _columns("mlp")),
    (r"down_proj\.weight$", _rows("mlp")),
]
# GPT-2 stores (in, out). Its one layer for q, k and v cannot be cut by head, so its output is gathered.
_GPT2: _Rules = [
    (r"(wte|lm_head)\.weight$", _columns("vocab")),
    (r"attn\.c_attn\.weight$", _rows("heads")),
    (r"attn\.c_proj\.weight$", _columns("heads")),
    (r"mlp\.c_fc\.weight$", _rows("mlp")),
    (r"mlp\.c_proj\.weight$", _columns("mlp")),
]
PRESETS = {
    "llama": Preset(_LLAMA + _REST, r"_proj$", r"[qk]_norm$"),
    "mixtral": Preset(_EXPERTS + _LLAMA + _REST, r"_proj$"),
    "gpt2": Preset(_GPT2 + _REST, r"\.mlp\."),
}
_FAMILIES = dict.fromkeys(("gemma2", "mistral", "qwen2", "qwen3"), "llama")
_STYLES = {"colwise": _columns, "colwise_gather_output": _columns, "rowwise": _rows, "rowwise_split_input": _rows}
_BETWEEN = "replicated_with_grad_allreduce"


def preset(name: str, *, min_size: int = 0) -> PartitionRules:
    """The rules "llama", "gpt2" or "mixtral", for the names and layouts of those checkpoints."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset named {name!r}. {suggest(name, PRESETS)}")
    return PartitionRules(PRESETS[name].rules, min_size=min_size)


def preset_for(model: Module) -> Preset:
    """By family, or from the model's own axes or plan. With none of those, tp splits each linear layer on its own."""
    family = str(getattr(getattr(model, "config", None), "model_type", None))
    if (known := PRESETS.get(_FAMILIES.get(family, family))) and hasattr(model, "get_input_embeddings"):
        return known
    modules = dict(walk(model))
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    rules = [
        (_in_any_layer([join(path, "weight")]), _columns("vocab"))
        for path, module in modules.items()
        if any(module is end for end in ends)
    ]
    plan = getattr(model, "tp_plan", None) or {}
    styles = {path: style for path in modules if (style := plan.get(starred(path))) and path}
    kept = []
    doubtful = set()
    for path, module in modules.items():
        if (
            (layout := layout_of(module)) is None
            or layout.grouped
            or any(module is end for end in ends)
            or ".base" in path
        ):
            continue
        # Rules on `weight` see Flax's kernels as (out, in).
        order = -1 if layout.transposed and backend_of(model).NAME == "torch" else 1
        axis = "heads" if re.search(r"att(n|ention)", path) else "mlp"
        if (cut := _STYLES.get(styles.get(path, ""))) is not None:
            spec = cut(axis)[::order]
            kept += [path] * (styles[path] in ("colwise", "rowwise"))
            if not _is_covered(path, modules, styles):
                doubtful.add(starred(path))
        elif plan or type(module).__name__.startswith("NonDynamically"):  # nn.MultiheadAttention never calls that one.
            continue
        else:
            spec = _columns(WHERE_EVEN)[::order]
        rules.append((_in_any_layer([join(path, "weight")]), spec))
    kept = [path for path in kept if starred(path) not in doubtful]
    parents = {path.rpartition(".")[0] for path in kept}
    between = [path for path, style in styles.items() if style == _BETWEEN and path.rpartition(".")[0] in parents]
    own = _declared(model)
    return Preset(
        own.rules + _EXPERTS + list(dict(rules).items()) + _REST,
        f"{own.keep_split}|{_in_any_layer(kept)}",
        f"{own.between}|{_in_any_layer(between)}",
    )


def _declared(model: Module) -> Preset:
    """From the logical axes that modules give their layers. What tp does not split is stored over fsdp."""
    layers: dict[Any, list[str]] = {}
    kept = list[str]()
    between = list[str]()
    for path, axes in declared_axes(model).items():
        for name, (outputs, inputs) in axes.layers.items():
            spec = _columns(outputs) if outputs else _rows(inputs) if inputs else ("fsdp",)
            layers.setdefault(spec, []).append(join(path, name, "weight"))
        if axes.takes_parts:
            kept += [join(path, name) for name in axes.layers]
            between += [join(path, name) for name in axes.between]
    return Preset([(_one_of(paths), spec) for spec, paths in layers.items()], _one_of(kept), _one_of(between))


def _one_of(paths: list[str]) -> str:
    return f"^({'|'.join(map(re.escape, paths))})$" if paths else _NOTHING


def _is_covered(path: str, modules: dict[str, Module], styles: dict[str, str]) -> bool:
    """Whether the plan says of every weight beside this layer what to do, in a style that we know."""
    parent = path.rpartition(".")[0]
    for name, _ in modules[parent].named_parameters():
        if styles.get(join(parent, name.partition(".")[0])) not in ("colwise", "rowwise", _BETWEEN):
            return False
    return True


def starred(path: str) -> str:
    """With * for the numbers of layers and experts."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)


def _in_any_layer(paths: list[str]) -> str:
    """A pattern for these paths, in any layer."""
    return _one_of(list(dict.fromkeys(map(starred, paths)))).replace(r"\*", r"\d+")
