"""The layouts that users give their own parameters, as with `nnx.with_partitioning`. They come before any rule."""

from importlib import import_module

from meshwright.modules import Module, backend_of
from meshwright_sharding.specs import Spec


def annotated_specs(model: Module) -> dict[str, Spec]:
    """By path, with an entry for every dimension. PyTorch's parameters have none."""
    if backend_of(model).NAME != "jax":
        return {}
    specs: dict[str, Spec] = import_module(f"{__name__}.jax").annotated_specs(model)
    return specs
