"""Finds a wrapper's towers, by watching a proxy model read text, and takes them out of the model."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from meshwright import UsageError
from meshwright.modules import join
from meshwright.runtime.torch import tensors_in
from meshwright_layers.models.torch.proxy import probing, proxy_of
from meshwright_layers.models.torch.wrapper_calls import find_text_call, run_on_text
from meshwright_layers.models.towers import Towers, is_within

_INDEX = re.compile(r"\.\d+(?=\.|$)")


class Unloaded(nn.Module):
    """Takes the place of a tower or a projector, and has no weights."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(f'{self.path} is not loaded, since text does not use it. Set model.vision = "frozen".')


def find_towers(model: Any) -> Towers:
    """What a pass over text leaves unused, and how to make that pass. It raises a `UsageError` if there is none."""
    with probing(), torch.no_grad():
        proxy = proxy_of(model).eval()
        proxy.set_experts_implementation("eager")  # The grouped matmuls need real strides.
        towers = find_text_call(proxy)
        with _Watching() as watch:
            run_on_text(proxy, towers)
    paths = tuple(_unused(proxy, "", _used_kinds(proxy, watch.ids)))
    towers = replace(towers, paths=paths)
    for_images = tuple(path for path in paths if path not in towers.for_audio)
    return replace(towers, projectors=_projectors(model, for_images))


def unload(model: nn.Module, paths: tuple[str, ...]) -> None:
    """Take these modules and lone parameters out of a model."""
    for path in paths:
        parent_path, _, name = path.rpartition(".")
        parent = model.get_submodule(parent_path)
        setattr(parent, name, Unloaded(path) if isinstance(getattr(parent, name), nn.Module) else None)


class _Watching(TorchFunctionMode):
    """Records the ids of the parameters that are computed with. Reading one's dtype or shape does not count."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in tensors_in(result)):
            self.ids.update(id(value) for value in tensors_in((args, kwargs)) if isinstance(value, nn.Parameter))
        return result


def _kind(path: str, owner: Any) -> tuple[str, type]:
    """What like members of a list share. An expert that these few tokens miss is used if another one is."""
    return _INDEX.sub(".*", path), type(owner)


def _used_kinds(proxy: nn.Module, used_ids: set[int]) -> set[tuple[str, type]]:
    members = [*proxy.named_modules(remove_duplicate=False), *proxy.named_parameters(remove_duplicate=False)]
    return {_kind(path, member) for path, member in members if not used_ids.isdisjoint(_parameter_ids(member))}


def _parameter_ids(member: Any) -> list[int]:
    return list(map(id, member.parameters())) if isinstance(member, nn.Module) else [id(member)]


def _unused(module: nn.Module, path: str, used_kinds: set[tuple[str, type]]) -> Iterator[str]:
    for name, member in (*module.named_parameters(recurse=False), *module.named_children()):
        member_path = join(path, name)
        if not _parameter_ids(member):
            continue
        if _kind(member_path, member) not in used_kinds:
            yield member_path
        elif isinstance(member, nn.Module):
            yield from _unused(member, member_path, used_kinds)


def _projectors(model: Any, paths: tuple[str, ...]) -> tuple[str, ...]:
    """What lies between the towers and the language model. If no module does, the towers end in their projectors."""
    modules = {path: module for path, module in model.named_modules() if path in paths}
    towers = _encoders(modules)
    decoder = next((path for path, module in model.named_modules() if module is model.get_decoder()), "")
    # Layers for images inside the language model, such as cross-attention, are as large as a tower and train like one.
    text_model = [] if any(is_within(path, [decoder]) for path in towers) else [decoder]
    between = tuple(path for path in paths if not is_within(path, [*towers, *text_model]))
    if modules.keys() & between:
        return between
    width = model.get_input_embeddings().weight.shape[1]
    return (*between, *(join(path, name) for path in towers for name in _mergers(modules[path], width)))


def _encoders(modules: dict[str, nn.Module]) -> list[str]:
    """The towers proper: of the parts that are models or have layers, the largest and those with convolutions."""
    deep = [path for path, module in modules.items() if isinstance(module, PreTrainedModel)]
    deep = deep or [path for path, module in modules.items() if _contains(module, nn.ModuleList)]
    largest = max(deep, key=lambda path: len(list(modules[path].modules())), default=None)
    return [path for path in deep if path == largest or _contains(modules[path], nn.Conv1d | nn.Conv2d | nn.Conv3d)]


def _mergers(tower: nn.Module, width: int) -> Iterator[str]:
    """The children that have a linear layer of this width, but for the patch embedding and the tower's own layers."""
    children = list(tower.named_children())
    layers = max(tower.children(), key=lambda child: len(list(child.modules())), default=None)
    for name, child in children[1:]:
        widths = {module.out_features for module in child.modules() if isinstance(module, nn.Linear)}
        if child is not layers and width in widths:
            yield name


def _contains(module: nn.Module, kind: Any) -> bool:
    return any(isinstance(inner, kind) for inner in module.modules())
