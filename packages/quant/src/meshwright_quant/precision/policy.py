"""Policies for users' own loops: written as text, and applied to trees of arrays."""

import re
from typing import Any, Self, TypeVar

from meshwright import UsageError, interfaces, namespace
from meshwright.arrays import Array
from meshwright.errors import suggest
from meshwright_quant.trees import is_torch_module, map_floats, map_stand_ins

_T = TypeVar("_T")
_KEYS = {key: name for name in ("params", "compute", "output") for key in (name, name[0])}
# Positions above 256 have the same angles in bf16, and the state of delayed scaling is never narrow.
_WIDE = re.compile(r"(^|[._])(inv_freq|freqs|rope|rotary|angles|position_embeddings|fp8)([._](?!.*weight$)|$)")


class Policy(interfaces.Policy):
    """The dtypes of parameters, products and results.

    The casts take a tree of NumPy, torch or JAX arrays, and change only floating ones. They pass over
    quantized arrays, and never narrow one whose path names rotary angles or FP8 state, such as `inv_freq`.
    A stand-in takes the dtype, and keeps its codes and scales.

    >>> Policy.parse("p=f32,c=bf16")
    Policy(params='float32', compute='bfloat16', output='bfloat16')
    """

    @classmethod
    def parse(cls, text: str) -> Self:
        """From one dtype, or from any of `p=`, `c=` and `o=` with commas between."""
        if "=" not in text:
            return cls(text or "''")  # An empty name would mean the default, and must be refused.
        dtypes: dict[str, str] = {}
        for key, _, dtype in (part.strip().lower().partition("=") for part in text.split(",")):
            if (name := _KEYS.get(key.strip())) is None:
                raise UsageError(f"The policy {text!r} has the unknown key {key!r}. {suggest(key, _KEYS)}")
            if name in dtypes or not dtype.strip():
                raise UsageError(f"The policy {text!r} should give {name} one dtype, as in p=f32,c=bf16,o=f32.")
            dtypes[name] = dtype
        return cls(**dtypes)

    def cast_to_params(self, tree: _T) -> _T:
        """A copy of the tree in the dtype of trained parameters."""
        return cast_tree(tree, self.params)

    def cast_to_compute(self, tree: _T) -> _T:
        """A copy of the tree in the dtype of products."""
        return cast_tree(tree, self.compute)

    def cast_to_output(self, tree: _T) -> _T:
        """A copy of the tree in the dtype of results."""
        return cast_tree(tree, self.output)


def cast_tree(tree: _T, dtype: str) -> _T:
    if is_torch_module(tree):
        raise UsageError("A policy casts arrays, and this is a module. Give it to prepare, with a [precision].")

    def stays_wide(path: str) -> bool:
        return dtype != "float64" and bool(_WIDE.search(path))

    def cast(path: str, x: Array) -> Any:
        xp = namespace(x)
        if stays_wide(path) or str(x.dtype).removeprefix("torch.").startswith("float8"):
            return x
        return xp.astype(x, getattr(xp, dtype), copy=False)

    result: _T = map_stand_ins(lambda path, w: w if stays_wide(path) else w.astype(dtype), map_floats(cast, tree))
    return result
