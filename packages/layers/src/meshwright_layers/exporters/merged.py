"""Merges a LoRA adapter into its base, a tensor at a time, without loading the base."""

from meshwright.arrays import Array, widen
from meshwright.modules import backend_of
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.keys import LORA
from meshwright_layers.transforms.lora import LORA_A, LORA_B, has_adapter
from meshwright_layers.transforms.lora.tokens import row_paths


def merged_reader(
    checkpoint: Checkpoint, read_trained: Reader, scale: float | None, *, as_quantized: bool, has_all_trained: bool
) -> Reader:
    """A reader of the merged model's tensors.

    Args:
        checkpoint: The base's files.
        read_trained: Reads the trainable parameters.
        scale: The adapter's scale, or None if there is no adapter.
        as_quantized: Whether to quantize and dequantize the base's weights, as training saw them.
        has_all_trained: Whether `read_trained` has every trainable parameter. If not, it is asked only for those that
            the model has values of.
    """
    model = checkpoint.model
    backend = backend_of(model)
    parameters = backend.parameters(model)
    trained_paths = {
        path
        for path, parameter in parameters.items()
        if parameter.trainable and (has_all_trained or not backend.is_abstract(parameter.value))
    }

    def identity_of(tensor: str) -> int:
        return parameters[checkpoint.path_of(tensor)].identity

    token_rows_paths = {identity_of(f"{table.path}.weight"): path for path, table in row_paths(model).items()}

    def read_dense(tensor: str, at: tuple[int, ...]) -> Array:
        path = checkpoint.path_of(tensor)
        return read_trained(path, at) if path in trained_paths else checkpoint.read(tensor, at)

    def read_with_adapter(tensor: str, at: tuple[int, ...]) -> Array:
        site = checkpoint.layers.get(tensor)
        if site is None or not tensor.endswith(".weight"):
            return read_dense(tensor, at)
        if as_quantized and checkpoint.is_quantized(tensor):
            weight = checkpoint.read_quantized(tensor, at).dequantize()
        elif as_quantized and site.layout.quantizer is not None:
            weight = checkpoint.quantize(tensor, read_dense(tensor, at), at).dequantize()
        elif site.layout.transposed:
            weight = widen(read_dense(tensor, at).T)
        else:
            weight = widen(read_dense(tensor, at))
        if scale is not None and has_adapter(site):
            a = read_trained(site.path_of(LORA_A), at)
            b = read_trained(site.path_of(LORA_B), at)
            weight = weight + scale * (b @ a)
        return weight.T if site.layout.transposed else weight

    def read_merged(tensor: str, at: tuple[int, ...]) -> Array:
        rows_path = token_rows_paths.get(identity_of(tensor))
        if rows_path is None:
            return read_with_adapter(tensor, at)
        table = widen(read_with_adapter(tensor, at)).copy()
        table[list(LORA.of(model).train_tokens)] = read_trained(rows_path, ())
        return table

    return read_merged
