"""Writes a torch module as ONNX, with inputs and outputs to test it by."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
_CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_log = logging.getLogger("meshwright.train")


def export_onnx(
    module: nn.Module,
    inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    folder: str | os.PathLike[str],
    **options: Any,
) -> Path:
    """Write `model.onnx` into a new folder, and in `test_data_set_0` these inputs and the module's own outputs.

    The inputs are positional or by name. The module is exported in evaluation mode, and left as it was. Its int8 and
    FP8 weights stay in those types, and other formats become dense. The options are `torch.onnx.export`'s.
    """
    with atomic_folder(Path(folder)) as scratch:
        write(module, inputs, scratch, **options)
    return Path(folder, "model.onnx")


def write(module: nn.Module, inputs: Any, folder: Path, **options: Any) -> None:
    require("onnxscript")
    if not isinstance(module, nn.Module):
        raise UsageError("ONNX is written by torch's exporter. Load the weights into a torch module, and pass that.")
    if any(is_sharded(x) or x.is_meta for x in module.parameters()):
        raise UsageError("This module is sharded, or has no weights. Restore it in one process, and export that.")
    args = () if isinstance(inputs, Mapping) else (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    with ExitStack() as stack:
        for part in reversed(list(module.modules())):
            stack.callback(part.train, part.training)
        with torch.no_grad():
            outputs = list(tensors_in(module.eval()(*args, **kwargs)))
        stack.enter_context(_with_onnx_layers(module))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
        exporter = logging.getLogger("torch.onnx")  # It warns of every torchvision op that it cannot find.
        stack.callback(exporter.setLevel, exporter.level)
        exporter.setLevel(logging.ERROR)
        try:
            settings: dict[str, Any] = {"opset_version": _OPSET, "verbose": False, **options}
            program: Any = torch.onnx.export(module, args, kwargs=kwargs, dynamo=True, **settings)
        except torch.onnx.OnnxExporterError as error:
            raise UsageError(
                f"torch cannot export this model to ONNX ({summary(error.__cause__ or error)})."
            ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They have this machine's paths.
    program.save(folder / "model.onnx")
    (tests := folder / "test_data_set_0").mkdir()
    graph = program.model.graph
    helper = import_module("onnx.numpy_helper")
    for kind, places, values in (
        ("input", graph.inputs, tensors_in((args, kwargs))),
        ("output", graph.outputs, outputs),
    ):
        for number, (place, value) in enumerate(zip(places, values, strict=True)):
            (tests / f"{kind}_{number}.pb").write_bytes(
                helper.from_array(to_numpy(value), place.name).SerializeToString()
            )


class _Dequantizing(nn.Module):
    """A quantized layer in ONNX's own terms.

    The scales are multiplied apart. Given them, DequantizeLinear would be fused with the product by onnxruntime,
    which then rounds the activations to int8 as well.
    """

    def __init__(self, array: QuantizedArray, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.in_features = array.in_features
        if (dtype := _CODES.get(array.quantizer.name)) is None:
            self.codes = nn.Buffer(array.dequantize())
            self.scales = None
            return
        scales = array.block_scales()
        size = array.quantizer.block_size or array.in_features
        codes = nn.functional.pad(array.codes, (0, scales.shape[1] * size - array.codes.shape[1]))
        self.codes = nn.Buffer(codes.view(dtype).view(*scales.shape, size))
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


@contextmanager
def _with_onnx_layers(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        widened = set()
        for site in linear_sites(module):
            if site.layout.grouped:
                raise UsageError(f"{site.path} is a stack of experts, for which ONNX has no op. Export a dense model.")
            if "codes" not in site.layout.parameters:
                continue
            layer: Any = module.get_submodule(path := site.path_of("codes").rpartition(".")[0])
            if not path:
                raise UsageError("This module is one quantized layer. Put it into an nn.Sequential.")
            parent, _, name = path.rpartition(".")
            widened |= {layer.quantized().quantizer.name} - _CODES.keys()
            setattr(module.get_submodule(parent), name, _Dequantizing(layer.quantized(), layer.bias).eval())
            stack.callback(setattr, module.get_submodule(parent), name, layer)
        if widened:
            _log.warning("ONNX has no %s, so those weights are written in f32.", " or ".join(sorted(widened)))
        yield


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        return self.model(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, use_cache=False
        ).logits


def write_language_model(model: Any, folder: Path) -> None:
    """From `input_ids` and `attention_mask` of any batch and length to `logits`, with no cache."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (2, 9), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}
    shapes = {name: {0: "batch", 1: "length"} for name in inputs}
    names: dict[str, Any] = {"input_names": list(inputs), "output_names": ["logits"]}
    _log.info("Tracing the model, which can take minutes.")
    # The exporter's optimizer takes time quadratic in the depth, and runtimes have their own.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        write(_Logits(model), inputs, folder, dynamic_shapes=shapes, optimize=False, **names)
