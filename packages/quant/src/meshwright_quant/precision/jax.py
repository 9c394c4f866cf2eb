"""Sets an NNX module's compute dtype, through the attributes that Flax's layers have for it."""

import jax
import jax.numpy as jnp
from flax import nnx


def compute_in(model: nnx.Module, dtype: str) -> None:
    for _, module in nnx.iter_modules(model):
        if "dtype" in vars(module):
            module.dtype = jnp.dtype(dtype)  # type: ignore[attr-defined]
        # By default JAX takes f32 products in TF32 on a GPU, and in bf16 on a TPU.
        if "precision" in vars(module) and dtype == "float32":
            module.precision = jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]
