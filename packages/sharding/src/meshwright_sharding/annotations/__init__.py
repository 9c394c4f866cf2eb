"""Sharding annotations that users give their own parameters, as with `nnx.with_partitioning`. They precede any rule."""

from meshwright.modules import Module, backend_of
from meshwright_sharding.specs import Spec


def annotated_specs(model: Module) -> dict[str, Spec]:
    """The annotated parameters' specs by path, with an entry for every dimension. PyTorch has no annotations."""
    if backend_of(model).NAME != "jax":
        return {}
    from . import jax

    return jax.annotated_specs(model)
