"""Merges an adapter into its base, a tensor at a time, without loading the base."""

from functools import partial

from meshwright.arrays import Array, widen
from meshwright.modules import backend_of
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.keys import LORA
from meshwright_layers.transforms.lora import A, B
from meshwright_layers.transforms.lora.tokens import row_paths


def merged_reader(
    checkpoint: Checkpoint, live: Reader, scale: float | None, *, as_quantized: bool, knows_all: bool
) -> Reader:
    """Reads the base from the files, and what trained from `live`. `scale` is None with no adapter.

    Unless `live` `knows_all` that trains, it is asked only for what the model has values of.
    """
    model = checkpoint.model
    backend = backend_of(model)
    trained = {
        path
        for path, item in backend.parameters(model).items()
        if item.trainable and (knows_all or not backend.is_abstract(item.value))
    }

    parameters = backend.parameters(model)

    def identity(tensor: str) -> int:
        return parameters[checkpoint.path_of(tensor)].identity

    rows = {identity(f"{table.path}.weight"): path for path, table in row_paths(model).items()}

    def read(tensor: str, at: tuple[int, ...]) -> Array:
        if (path := rows.get(identity(tensor))) is None:
            return adapted(tensor, at)
        table = widen(adapted(tensor, at)).copy()
        table[list(LORA.of(model).train_tokens)] = live(path, ())
        return table

    def adapted(tensor: str, at: tuple[int, ...]) -> Array:
        site = checkpoint.layers.get(tensor)
        path = checkpoint.path_of(tensor)
        dense = partial(live, path, at) if path in trained else partial(checkpoint.read, tensor, at)
        if site is None or not tensor.endswith(".weight"):
            return dense()
        if as_quantized and checkpoint.is_quantized(tensor):
            weight = checkpoint.read_quantized(tensor, at).dequantize()
        elif as_quantized and site.layout.quantizer is not None:
            weight = checkpoint.quantize(tensor, dense(), at).dequantize()
        else:
            weight = widen(dense().T if site.layout.transposed else dense())
        if scale is not None and A in site.layout.parameters:
            a, b = (live(site.path_of(role), at) for role in (A, B))
            weight = weight + scale * (b @ a)
        return weight.T if site.layout.transposed else weight

    return read
