"""Writes a torch module as ONNX, with inputs and outputs to test it by."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray, UsageError
from meshwright.errors import summary
from meshwright.files.atomic import atomic_folder
from meshwright.installing import require
from meshwright.modules import linear_sites
from meshwright.modules.torch import is_sharded, to_numpy
from meshwright.runtime.torch import tensors_in

_OPSET = 21
# The quantized formats that ONNX has types for.
_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_log = logging.getLogger("meshwright.train")


def export_onnx(
    module: nn.Module,
    inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    folder: str | os.PathLike[str],
    **options: Any,
) -> Path:
    """Export a torch module to ONNX, in evaluation mode. The module is left as it was.

    Its int8 and FP8 weights stay in those types, and other formats become dense.

    Args:
        module: It must have its weights, and not be sharded.
        inputs: Example inputs: a tensor, positional arguments, or a mapping by name.
        folder: A new folder. It gets `model.onnx`, and in `test_data_set_0` these inputs and the module's own outputs.
        **options: Those of `torch.onnx.export`.

    Returns:
        The path of `model.onnx`.
    """
    with atomic_folder(Path(folder)) as scratch:
        _write_model(module, inputs, scratch, **options)
    return Path(folder, "model.onnx")


def write_language_model(model: Any, folder: Path) -> None:
    """Export a graph from `input_ids` and `attention_mask` of any batch size and length to `logits`, with no cache."""
    vocab_size = model.config.get_text_config().vocab_size
    input_ids = torch.randint(vocab_size, (2, 9), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([[9], [6]])
    inputs = {"input_ids": input_ids, "attention_mask": (torch.arange(9) < lengths).long()}
    _log.info("Tracing the model, which can take minutes.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        _write_model(
            _Logits(model),
            inputs,
            folder,
            dynamic_shapes={name: {0: "batch", 1: "length"} for name in inputs},
            optimize=False,  # The exporter's optimizer takes time quadratic in the depth, and runtimes have their own.
            input_names=list(inputs),
            output_names=["logits"],
        )


def _write_model(module: nn.Module, inputs: Any, folder: Path, **options: Any) -> None:
    require("onnxscript")
    if not isinstance(module, nn.Module):
        raise UsageError("ONNX is written by torch's exporter. Load the weights into a torch module, and pass that.")
    if any(is_sharded(parameter) or parameter.is_meta for parameter in module.parameters()):
        raise UsageError("This module is sharded, or has no weights. Restore it in one process, and export that.")
    args, kwargs = _as_arguments(inputs)
    with _evaluation_mode(module):
        with torch.no_grad():
            outputs = list(tensors_in(module(*args, **kwargs)))
        with _exportable_layers(module), _quiet_exporter():
            program = _export(module, args, kwargs, options)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They have this machine's paths.
    program.save(folder / "model.onnx")
    test_folder = folder / "test_data_set_0"
    test_folder.mkdir()
    _write_test_data(test_folder, "input", program.model.graph.inputs, tensors_in((args, kwargs)))
    _write_test_data(test_folder, "output", program.model.graph.outputs, outputs)


def _as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    return tuple(inputs), {}


def _export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    settings: dict[str, Any] = {"opset_version": _OPSET, "verbose": False, **options}
    try:
        return torch.onnx.export(module, args, kwargs=kwargs, dynamo=True, **settings)
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(f"torch cannot export this model to ONNX ({summary(error.__cause__ or error)}).") from error


def _write_test_data(folder: Path, prefix: str, graph_values: Iterable[Any], tensors: Iterable[Tensor]) -> None:
    numpy_helper = import_module("onnx.numpy_helper")
    for number, (graph_value, tensor) in enumerate(zip(graph_values, tensors, strict=True)):
        proto = numpy_helper.from_array(to_numpy(tensor), graph_value.name)
        (folder / f"{prefix}_{number}.pb").write_bytes(proto.SerializeToString())


@contextmanager
def _evaluation_mode(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for submodule in reversed(list(module.modules())):  # Parents are restored first, since each sets all below it.
            stack.callback(submodule.train, submodule.training)
        module.eval()
        yield


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")  # It warns of every torchvision op that it cannot find.
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _exportable_layers(module: nn.Module) -> Iterator[None]:
    """Replace each quantized layer by a `_DequantizingLinear` for a while."""
    with ExitStack() as stack:
        formats = set()
        for site in linear_sites(module):
            if site.layout.grouped:
                raise UsageError(f"{site.path} is a stack of experts, for which ONNX has no op. Export a dense model.")
            if "codes" not in site.layout.parameters:
                continue
            layer_path = site.path_of("codes").rpartition(".")[0]
            if not layer_path:
                raise UsageError("This module is one quantized layer. Put it into an nn.Sequential.")
            layer: Any = module.get_submodule(layer_path)
            weight = layer.quantized()
            formats.add(weight.quantizer.name)
            parent_path, _, name = layer_path.rpartition(".")
            parent = module.get_submodule(parent_path)
            setattr(parent, name, _DequantizingLinear(weight, layer.bias).eval())
            stack.callback(setattr, parent, name, layer)
        if unsupported := formats - _CODE_DTYPES.keys():
            _log.warning("ONNX has no %s, so those weights are written in f32.", " or ".join(sorted(unsupported)))
        yield


class _DequantizingLinear(nn.Module):
    """A quantized layer in ONNX's own ops. In a format that ONNX lacks, `codes` is the dense weight.

    The scales are multiplied apart. Given them, DequantizeLinear would be fused with the matmul by onnxruntime,
    which then rounds the activations to int8 as well.
    """

    def __init__(self, weight: QuantizedArray, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.in_features = weight.in_features
        dtype = _CODE_DTYPES.get(weight.quantizer.name)
        if dtype is None:
            self.codes = nn.Buffer(weight.dequantize())
            self.scales = None
            return
        scales = weight.block_scales()
        block_size = weight.quantizer.block_size or weight.in_features
        padding = scales.shape[1] * block_size - weight.codes.shape[1]
        codes = nn.functional.pad(weight.codes, (0, padding))
        self.codes = nn.Buffer(codes.view(dtype).view(*scales.shape, block_size))
        self.scales = nn.Buffer(scales[..., None])
        self.one = nn.Buffer(torch.ones((), device=codes.device))

    @property
    def weight(self) -> Any:
        if self.scales is None:
            return self.codes
        levels = torch.onnx.ops.symbolic(
            "DequantizeLinear", (self.codes, self.one), dtype=torch.float32, shape=self.codes.shape, version=_OPSET
        )
        return (levels * self.scales).flatten(1)[:, : self.in_features]

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype), self.bias)


class _Logits(nn.Module):
    """A transformers language model as a function of two tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, use_cache=False)
        return output.logits
