"""Adapters on experts, which PEFT has in two forms.

*By expert*, each has its own gate, up and down layers, as in Mixtral's checkpoint. *Fused*, PEFT wraps the module once
for each of its `target_parameters`, and a wrapper has one A and one B for all the experts. Here those are stacks,
(experts, rank, in) and (experts, out, rank), under the parameter's name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from itertools import dropwhile
from operator import itemgetter
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.experts import ExpertLayer
from meshwright.modules import LinearSite, Module, join, linear_sites, submodule, walk
from meshwright.modules.selection import matching
from meshwright_layers.hf.files.adapter_tensors import AdapterTensors, LazyTensor, Size
from meshwright_layers.models.towers import TOWERS
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, has_adapter, is_fused_experts, split_name

# transformers' fused parameters. With adapters on both, the first is in PEFT's inner wrapper.
_GATE_UP = "gate_up_proj"
_DOWN = "down_proj"
_INNER = "base_layer"
_LAYERS = {_GATE_UP: ("gate_proj", "up_proj"), _DOWN: (_DOWN,)}
_WRAPPER = re.compile(rf"(?P<experts>(.+\.)?experts)(\.{_INNER})?")
_FUSED = re.compile(rf"(?P<experts>(.+\.)?experts)\.(?P<parameter>{_GATE_UP}|{_DOWN})")
_BY_EXPERT = re.compile(r"(?P<experts>(.+\.)?experts)\.(?P<number>\d+)\.(?P<layer>\w+)")


def in_wrappers(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors, with the stacks of fused experts named and laid out as in PEFT's file."""
    result = {}
    for name, tensor in tensors.items():
        module, role = split_name(name)
        fused = _FUSED.fullmatch(module)
        if fused is None or role not in (LORA_A, LORA_B):
            result[name] = tensor
            continue
        is_inner = fused["parameter"] == _GATE_UP and join(fused["experts"], _DOWN, role) in tensors
        wrapper = join(fused["experts"], _INNER if is_inner else "")
        result[join(wrapper, role)] = tensor.then(_flatten_a if role == LORA_A else _flatten_b)
    return result


def out_of_wrappers(
    tensors: dict[str, LazyTensor], target_parameters: Collection[str], rank_of: Callable[[str], int]
) -> dict[str, LazyTensor]:
    """The inverse of `in_wrappers`. The other arguments are from the adapter's config."""
    result = {}
    for name, tensor in tensors.items():
        module, role = split_name(name)
        wrapper = _WRAPPER.fullmatch(module)
        if wrapper is None or role not in (LORA_A, LORA_B) or len(tensor.shape) != 2:
            result[name] = tensor
            continue
        gate_up = join(wrapper["experts"], _GATE_UP)
        is_only_wrapper = join(module, _INNER, role) not in tensors
        is_gate_up = module.endswith(_INNER) or (is_only_wrapper and matching(target_parameters, [gate_up]))
        parameter = gate_up if is_gate_up else join(wrapper["experts"], _DOWN)
        rank = rank_of(parameter)
        if tensor.shape[0 if role == LORA_A else 1] % rank:
            raise UsageError(f"The adapter's {name} is {tensor.shape}, and its config has rank {rank}. Restore it.")
        result[join(parameter, role)] = tensor.then(partial(_unflatten_a if role == LORA_A else _unflatten_b, rank))
    return result


def joins_experts(model: Module) -> bool:
    """Whether adapters by expert are written fused. PEFT joins them by itself, but not inside a wrapper."""
    names = [site.names[0] for site in linear_sites(model) if site.layout.grouped and has_adapter(site)]
    matches = [_BY_EXPERT.fullmatch(name) for name in names]
    has_usual_names = all(match and match["layer"] in (*_LAYERS[_GATE_UP], _DOWN) for match in matches)
    return TOWERS.get(model) is not None and bool(names) and has_usual_names


def joined(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Adapters by expert as fused stacks. Gate and up become one adapter of twice the rank, whose B has two blocks."""
    counts = Counter(
        (match["experts"], match["layer"])
        for module, role in map(split_name, tensors)
        if role == LORA_A and (match := _BY_EXPERT.fullmatch(module))
    )
    result = dict(tensors)
    for (experts, layer), count in counts.items():
        for parameter, layers in _LAYERS.items():
            if layer != layers[0]:
                continue
            for role, assemble in ((LORA_A, np.concatenate), (LORA_B, _block_diagonal)):
                blocks = [[result.pop(f"{experts}.{i}.{name}.{role}") for name in layers] for i in range(count)]
                result[join(experts, parameter, role)] = _stacked(blocks, assemble)
    return result


def parted(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The inverse of `joined`."""
    result = {}
    for name, tensor in tensors.items():
        module, role = split_name(name)
        fused = _FUSED.fullmatch(module)
        if fused is None or role not in (LORA_A, LORA_B):
            result[name] = tensor
            continue
        layers = _LAYERS[fused["parameter"]]
        count, rows, columns = tensor.shape
        stack = _read_once(tensor)
        for index, layer in enumerate(layers):
            block_rows = _part(rows, index, len(layers))
            block_columns = _part(columns, index, len(layers)) if role == LORA_B else slice(None)
            for expert in range(count):
                block = stack.then(itemgetter((expert, block_rows, block_columns)))
                result[f"{fused['experts']}.{expert}.{layer}.{role}"] = block
    return result


def expert_names_in(model: Module, modules: Collection[str]) -> dict[str, str]:
    """The model's names for those experts' layers among the modules that have another prefix, as a wrapper's."""
    by_expert = {module for module in modules if _BY_EXPERT.fullmatch(module)}
    if not by_expert:
        return {}
    known = {name for site in linear_sites(model) if site.layout.grouped for name in site.names}
    by_ending = {_from_layer_number(name): name for name in known}
    return {module: by_ending.get(_from_layer_number(module), module) for module in by_expert - known}


def by_expert_as_in(model: Module, tensors: AdapterTensors) -> AdapterTensors:
    """PEFT's fused adapters, for a model that has its experts one by one. Gate and up each get A, and half of B."""
    fused_modules = [match for module in tensors.sizes if (match := _FUSED.fullmatch(module))]
    names = _expert_names(model) if fused_modules else {}
    by_name = dict(tensors.by_name)
    sizes = dict(tensors.sizes)
    for fused in fused_modules:
        module = fused[0]
        gates, ups, downs = names.get(_layer_number(module), ([], [], []))
        b = by_name.get(join(module, LORA_B))
        if b is None or b.shape[0] != len(gates):
            continue
        a = _read_once(by_name.pop(join(module, LORA_A)))
        b = _read_once(by_name.pop(join(module, LORA_B)))
        size = sizes.pop(module)
        stacks = [downs] if fused["parameter"] == _DOWN else [gates, ups]
        for index, layers in enumerate(stacks):
            for expert, layer in enumerate(layers):
                by_name[join(layer, LORA_A)] = a.then(itemgetter(expert))
                by_name[join(layer, LORA_B)] = b.then(itemgetter((expert, _part(b.shape[1], index, len(stacks)))))
                sizes[layer] = size
    return replace(tensors, by_name=by_name, sizes=sizes)


def experts_config(model: Module, options: LoraOptions, adapted: list[LinearSite]) -> dict[str, Any]:
    """The keys of PEFT's config for the adapters on experts. Its patterns come before any others.

    PEFT always adapts transformers' fused parameters, and takes no dropout there.
    """
    sites = [site for site in adapted if site.layout.grouped]
    if not sites:
        return {}
    sizes: dict[str, dict[str, Size]] = {_GATE_UP: {}, _DOWN: {}}
    for site in sites:
        parameter = _parameter_of(model, site)
        size = Size(options.rank_of(site.names[0]), options.alpha_of(site.names[0]))
        if parameter == _GATE_UP and not is_fused_experts(model, site):
            size = Size(2 * size.rank, options.divisor(2) * size.alpha)
        sizes[parameter] |= {_pattern_of_layer(name, parameter): size for name in site.names}
    patterns: dict[str, Size] = {}
    for parameter, by_layer in sizes.items():
        is_uniform = len(set(by_layer.values())) == 1
        patterns |= {rf".*\.experts\.{parameter}": next(iter(by_layer.values()))} if is_uniform else by_layer
    if is_fused_experts(model, sites[0]) or joins_experts(model):
        targets = _fused_targets(model, sites)
    else:  # PEFT puts what it joins into an inner wrapper, which needs the outer one around it.
        targets = [f"experts.{parameter}" for parameter in ((_DOWN, _GATE_UP) if sizes[_GATE_UP] else (_DOWN,))]
    return {
        "target_parameters": targets,
        "rank_pattern": {pattern: size.rank for pattern, size in patterns.items()},
        "alpha_pattern": {pattern: size.alpha for pattern, size in patterns.items()},
        "lora_dropout": 0.0,
    }


def _parameter_of(model: Module, site: LinearSite) -> str:
    """The parameter of transformers' experts that a stack is a part of."""
    parent, _, layer = site.path.rpartition(".")
    return _DOWN if layer == submodule(model, parent).expert_layers()[-1] else _GATE_UP


def _fused_targets(model: Module, adapted: list[LinearSite]) -> list[str]:
    """Names such as experts.down_proj, if they select the same. Otherwise the full names."""

    def parameters(sites: list[LinearSite]) -> set[str]:
        parents = {(name.partition(".experts.")[0], site) for site in sites for name in site.names}
        return {f"{parent}.experts.{_parameter_of(model, site)}" for parent, site in parents}

    targets = parameters(adapted)
    names = parameters([site for site in linear_sites(model) if site.layout.grouped])
    short_names = {".".join(name.split(".")[-2:]) for name in targets}
    # A tower that is not loaded may have experts too.
    return sorted(short_names if matching(short_names, names) == targets and TOWERS.get(model) is None else targets)


def _pattern_of_layer(name: str, parameter: str) -> str:
    """A checkpoint may have another name for the experts' parent than the model has."""
    return rf".*\.{_layer_number(name)}\.(\w+\.)?experts\.{parameter}"


def _layer_number(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdigit()), None)


def _from_layer_number(name: str) -> tuple[str, ...]:
    return tuple(dropwhile(lambda part: not part.isdigit(), name.split(".")))


def _expert_names(model: Module) -> dict[str | None, tuple[list[str], ...]]:
    """By a layer's number, the names of its experts' gate, up and down layers, where it has all three."""
    sites = {site.path: site for site in linear_sites(model)}
    names: dict[str | None, tuple[list[str], ...]] = defaultdict(lambda: ([], [], []))
    for path, module in walk(model):
        if not isinstance(module, ExpertLayer) or len(module.expert_layers()) != 3:
            continue
        for index, child in enumerate(module.expert_layers()):
            for name in sites[join(path, child)].names:
                names[_layer_number(name)][index].append(name)
    return dict(names)


def _part(size: int, index: int, count: int) -> slice:
    return slice(size * index // count, size * (index + 1) // count)


def _stacked(blocks: list[list[LazyTensor]], assemble: Callable[[list[Array]], Array]) -> LazyTensor:
    shape = assemble([np.zeros(block.shape, np.float32) for block in blocks[0]]).shape

    def read() -> Array:
        return np.stack([assemble([block.read() for block in row]) for row in blocks])

    return LazyTensor((len(blocks), *shape), read)


def _block_diagonal(blocks: list[Array]) -> Array:
    return np.block(
        [[block if i == j else np.zeros_like(block) for j in range(len(blocks))] for i, block in enumerate(blocks)]
    )


def _read_once(tensor: LazyTensor) -> LazyTensor:
    return tensor._replace(read=cache(tensor.read))


def _flatten_a(a: Array) -> Array:
    return a.reshape(-1, a.shape[-1])


def _unflatten_a(rank: int, a: Array) -> Array:
    return a.reshape(-1, rank, a.shape[-1])


def _flatten_b(b: Array) -> Array:
    """Unlike in A, the expert is the index that runs fastest."""
    return b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def _unflatten_b(rank: int, b: Array) -> Array:
    return b.reshape(len(b), rank, -1).transpose(2, 0, 1)
