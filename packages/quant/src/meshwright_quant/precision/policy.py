"""Mixed precision policies for users' own loops: written as text, and applied to trees of arrays."""

import re
from typing import Any, Self, TypeVar

from meshwright import UsageError, interfaces, namespace
from meshwright.arrays import Array
from meshwright.errors import suggest
from meshwright_quant.trees import is_torch_module, map_floats, map_stand_ins

_T = TypeVar("_T")
_FIELDS = {"params": "params", "p": "params", "compute": "compute", "c": "compute", "output": "output", "o": "output"}
# Positions above 256 have the same angles in bf16, and the state of delayed scaling is never narrow.
_STAYS_WIDE = re.compile(r"(^|[._])(inv_freq|freqs|rope|rotary|angles|position_embeddings|fp8)([._](?!.*weight$)|$)")


class Policy(interfaces.Policy):
    """A mixed precision policy: the dtypes of parameters, matmuls and outputs.

    The casts take a tree of NumPy, torch or JAX arrays, and change only floating ones. They pass over
    quantized arrays, and never narrow one whose path names rotary angles or FP8 state, such as `inv_freq`.
    A stand-in takes the dtype, and keeps its codes and scales.

    Args:
        params: The dtype of trained parameters.
        compute: The dtype of matmuls. By default, that of the parameters.
        output: The dtype of the model's outputs. By default, the compute dtype.

    >>> Policy.parse("p=f32,c=bf16")
    Policy(params='float32', compute='bfloat16', output='bfloat16')
    """

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a policy from text.

        Args:
            text: One dtype for all three, or any of `p=`, `c=` and `o=` with commas between, as in "p=f32,c=bf16".
        """
        if "=" not in text:
            return cls(text or "''")  # An empty name would mean the default, and must be refused.
        dtypes: dict[str, str] = {}
        for entry in text.split(","):
            key, _, dtype = entry.strip().lower().partition("=")
            name = _FIELDS.get(key.strip())
            if name is None:
                raise UsageError(f"The policy {text!r} has the unknown key {key!r}. {suggest(key, _FIELDS)}")
            if name in dtypes or not dtype.strip():
                raise UsageError(f"The policy {text!r} should give {name} one dtype, as in p=f32,c=bf16,o=f32.")
            dtypes[name] = dtype
        return cls(**dtypes)

    def cast_to_params(self, tree: _T) -> _T:
        """A copy of the tree in the dtype of trained parameters.

        Args:
            tree: An array, or a tree of arrays.
        """
        return cast_tree(tree, self.params)

    def cast_to_compute(self, tree: _T) -> _T:
        """A copy of the tree in the compute dtype.

        Args:
            tree: An array, or a tree of arrays.
        """
        return cast_tree(tree, self.compute)

    def cast_to_output(self, tree: _T) -> _T:
        """A copy of the tree in the dtype of outputs.

        Args:
            tree: An array, or a tree of arrays.
        """
        return cast_tree(tree, self.output)


def cast_tree(tree: _T, dtype: str) -> _T:
    if is_torch_module(tree):
        raise UsageError("A policy casts arrays, and this is a module. Give it to prepare, with a [precision].")

    def stays_wide(path: str) -> bool:
        return dtype != "float64" and bool(_STAYS_WIDE.search(path))

    def cast_array(path: str, x: Array) -> Any:
        xp = namespace(x)
        is_fp8 = str(x.dtype).removeprefix("torch.").startswith("float8")
        if is_fp8 or stays_wide(path):
            return x
        return xp.astype(x, getattr(xp, dtype), copy=False)

    def cast_stand_in(path: str, stand_in: Any) -> Any:
        return stand_in if stays_wide(path) else stand_in.astype(dtype)

    result: _T = map_stand_ins(cast_stand_in, map_floats(cast_array, tree))
    return result
