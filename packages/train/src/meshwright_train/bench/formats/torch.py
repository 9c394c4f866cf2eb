"""The measurements of `bench formats`. A baseline quantizes the weights itself, and they run in transformers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes.functional
import numpy as np
import torch
import torchao.quantization
import transformers
from torch import Tensor, nn
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine.held_out import evaluate_loss

bnb: Any = bitsandbytes.functional
ao: Any = torchao.quantization

# Quantizes a layer in place, and returns the bytes that the baseline would hold for its weight.
_Quantize = Callable[[nn.Linear], int]


def _bytes(tensor: Any) -> int:
    """Of a tensor, or of those that a subclass wraps."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return int(tensor.nbytes)
    inner_names, _ = tensor.__tensor_flatten__()
    return sum(_bytes(getattr(tensor, name)) for name in inner_names)


def _bnb_4bit(quant_type: str, layer: nn.Linear, *, double_quant: bool = False) -> int:
    blocks = layer.weight.data.view(-1, 64)
    codes, state = bnb.quantize_4bit(blocks, quant_type=quant_type, compress_statistics=double_quant)
    layer.weight.data = bnb.dequantize_4bit(codes, state).view_as(layer.weight)
    size = _bytes(codes) + _bytes(state.absmax)
    if double_quant:
        size += _bytes(state.state2.absmax)
    return size


def _bnb_int8(layer: nn.Linear) -> int:
    codes, scales, _ = bnb.int8_vectorwise_quant(layer.weight.data.half())
    layer.weight.data = bnb.int8_vectorwise_dequant(codes, scales)
    return _bytes(codes) + _bytes(scales)


def _ao_nf4(layer: nn.Linear) -> int:
    scale_block_size = math.gcd(256, layer.weight.numel() // 64)
    quantized = ao.to_nf4(layer.weight.data, 64, scale_block_size)
    layer.weight.data = quantized.get_original_weight()
    return _bytes(quantized)


def _ao(config: Any, layer: nn.Linear) -> int:
    ao.quantize_(nn.Sequential(layer), config)
    return _bytes(layer.weight)


# By our quantizer's name, which is None for f32, and then by library.
_BASELINES: dict[str | None, dict[str, _Quantize]] = {
    None: {"transformers": lambda layer: _bytes(layer.weight)},
    "nf4": {"bitsandbytes": partial(_bnb_4bit, "nf4")},
    "nf4-dq": {"bitsandbytes": partial(_bnb_4bit, "nf4", double_quant=True), "torchao": _ao_nf4},
    "fp4": {"bitsandbytes": partial(_bnb_4bit, "fp4")},
    "fp4-dq": {"bitsandbytes": partial(_bnb_4bit, "fp4", double_quant=True)},
    "int8": {"bitsandbytes": _bnb_int8, "torchao": partial(_ao, ao.Int8WeightOnlyConfig())},
    "int8-training": {"torchao": partial(_ao, Int8MixedPrecisionTrainingConfig(module_swap=True))},
    "fp8": {"torchao": partial(_ao, ao.Float8WeightOnlyConfig())},
}


class Comparison:
    """Measures formats on one model and text. All quantize the blocks' linear layers, and the rest stays f32.

    Args:
        plan: It names the model, in f32 on the CPU.
        tokens: The sequences to measure the perplexity on, as one array.
    """

    def __init__(self, plan: Plan, tokens: Array) -> None:
        transformers.logging.disable_progress_bar()
        self._tokens = tokens
        self._plan = plan.replace({"data.seq_len": tokens.shape[1], "data.batch_size": 1})
        model = self._transformers_model()
        self._weight_count = sum(layer.weight.numel() for layer in _linear_layers(model))
        self._unquantized_bytes = _model_bytes(model) - 4 * self._weight_count
        if not self._weight_count or any(parameter.ndim > 2 for parameter in model.parameters()):
            raise UsageError("The peers quantize only torch.nn.Linear. Name a model made of those, such as a Llama.")
        if any(layer.weight.numel() % 64 for layer in _linear_layers(model)):
            raise UsageError("The peers need weights of whole blocks of 64. Name another model.")

    def measure_ours(self, quantizer: str | None) -> dict[str, dict[str, float]]:
        """The size and perplexity with one of our quantizers, and also with its `fit` if it has that. None is f32."""
        plan = self._plan.replace({"quant.name": quantizer} if quantizer else {})
        plans = {"meshwright": plan}
        quant = plan.section("quant")
        if hasattr(quant, "fit") and not quant.train:
            plans["meshwright, fit"] = plan.replace({"quant.fit": True})
        return {label: self._measure(Pretrained(variant)) for label, variant in plans.items()}

    @torch.no_grad()
    def measure_baselines(self, quantizer: str | None) -> dict[str, dict[str, float]]:
        """The size and perplexity by each library that has the same format as this quantizer of ours."""
        measurements = {}
        for library, quantize in _BASELINES.get(quantizer, {}).items():
            model = self._transformers_model()
            size = sum(map(quantize, _linear_layers(model)))
            batches: Tensor = torch.from_numpy(self._tokens).long()[:, None]
            loss = np.mean([float(model(input_ids=batch, labels=batch, use_cache=False).loss) for batch in batches])
            measurements[library] = self._measurement(size, math.exp(loss))
        return measurements

    def _measure(self, pretrained: Pretrained) -> dict[str, float]:
        length = self._tokens.shape[1]
        model = pretrained.load()
        documents = [Document(sequence, np.arange(length) > 0) for sequence in self._tokens]
        rows = PackedSequences.of(documents, length, 0, pack=False, shuffle_seed=None)
        evaluation = evaluate_loss(model, pretrained.plan, rows)
        return self._measurement(_model_bytes(model) - self._unquantized_bytes, evaluation.perplexity)

    def _measurement(self, quantized_bytes: int, perplexity: float) -> dict[str, float]:
        return {
            "bits_per_weight": 8 * quantized_bytes / self._weight_count,
            "bytes": quantized_bytes + self._unquantized_bytes,
            "perplexity": perplexity,
        }

    def _transformers_model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self._plan.model.name, dtype=torch.float32)


def _linear_layers(model: Any) -> list[nn.Linear]:
    """All but the head."""
    head = model.get_output_embeddings()
    return [module for module in model.modules() if type(module) is nn.Linear and module is not head]


def _model_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
