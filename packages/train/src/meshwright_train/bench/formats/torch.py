"""The contenders of `bench formats`. A peer's weights are quantized by the peer, and run in transformers."""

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
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.rows import Rows
from meshwright_train.finetune.engine.held_out import evaluation_of

bnb: Any = bitsandbytes.functional
ao: Any = torchao.quantization

# Changes a layer in place, and returns the bytes that the peer would hold for its weight.
Peer = Callable[[nn.Linear], int]


def _bytes(x: Any) -> int:
    """Of a tensor, or of those that a subclass wraps."""
    if not hasattr(x, "__tensor_flatten__"):
        return int(x.nbytes)
    return sum(_bytes(getattr(x, name)) for name in x.__tensor_flatten__()[0])


def _bnb_4bit(code: str, nested: bool, layer: nn.Linear) -> int:
    codes, state = bnb.quantize_4bit(layer.weight.data.view(-1, 64), quant_type=code, compress_statistics=nested)
    layer.weight.data = bnb.dequantize_4bit(codes, state).view_as(layer.weight)
    return sum(map(_bytes, (codes, state.absmax, *([state.state2.absmax] if nested else []))))


def _bnb_int8(layer: nn.Linear) -> int:
    codes, scales, _ = bnb.int8_vectorwise_quant(layer.weight.data.half())
    layer.weight.data = bnb.int8_vectorwise_dequant(codes, scales)
    return _bytes(codes) + _bytes(scales)


def _ao_nf4(layer: nn.Linear) -> int:
    quantized = ao.to_nf4(layer.weight.data, 64, math.gcd(256, layer.weight.numel() // 64))
    layer.weight.data = quantized.get_original_weight()
    return _bytes(quantized)


def _ao(config: Any, layer: nn.Linear) -> int:
    ao.quantize_(nn.Sequential(layer), config)
    return _bytes(layer.weight)


_PEERS: dict[str | None, dict[str, Peer]] = {
    None: {"transformers": lambda layer: _bytes(layer.weight)},
    "nf4": {"bitsandbytes": partial(_bnb_4bit, "nf4", False)},
    "nf4-dq": {"bitsandbytes": partial(_bnb_4bit, "nf4", True), "torchao": _ao_nf4},
    "fp4": {"bitsandbytes": partial(_bnb_4bit, "fp4", False)},
    "fp4-dq": {"bitsandbytes": partial(_bnb_4bit, "fp4", True)},
    "int8": {"bitsandbytes": _bnb_int8, "torchao": partial(_ao, ao.Int8WeightOnlyConfig())},
    "int8-training": {"torchao": partial(_ao, Int8MixedPrecisionTrainingConfig(module_swap=True))},
    "fp8": {"torchao": partial(_ao, ao.Float8WeightOnlyConfig())},
}


class Contest:
    """Every contender quantizes the linear layers of the blocks. The rest of the model stays f32."""

    def __init__(self, plan: Plan, tokens: Array) -> None:
        transformers.logging.disable_progress_bar()
        self.tokens = tokens
        self.plan = plan.replace({"data.seq_len": tokens.shape[1], "data.batch_size": 1})
        model = self._stock()
        self.weights = sum(layer.weight.numel() for layer in _body(model))
        self.other_bytes = _model_bytes(model) - 4 * self.weights
        if not self.weights or any(x.ndim > 2 for x in model.parameters()):
            raise UsageError("The peers quantize only torch.nn.Linear. Name a model made of those, such as a Llama.")
        if any(layer.weight.numel() % 64 for layer in _body(model)):
            raise UsageError("The peers need weights of whole blocks of 64. Name another model.")

    def ours(self, name: str | None) -> dict[str, dict[str, float]]:
        plans = {"meshwright": self.plan.replace({"quant.name": name} if name else {})}
        if hasattr(quant := plans["meshwright"].section("quant"), "fit") and not quant.train:
            plans["meshwright, fit"] = plans["meshwright"].replace({"quant.fit": True})
        return {by: self._measure(Pretrained(plan)) for by, plan in plans.items()}

    @torch.no_grad()
    def peers(self, name: str | None) -> dict[str, dict[str, float]]:
        found = {}
        for by, quantize in _PEERS.get(name, {}).items():
            model = self._stock()
            size = sum(map(quantize, _body(model)))
            rows: Tensor = torch.from_numpy(self.tokens).long()[:, None]
            loss = np.mean([float(model(input_ids=row, labels=row, use_cache=False).loss) for row in rows])
            found[by] = self._result(size, math.exp(loss))
        return found

    def _measure(self, pretrained: Pretrained) -> dict[str, float]:
        length = self.tokens.shape[1]
        model = pretrained.load()
        documents = [Document(row, np.arange(length) > 0) for row in self.tokens]
        evaluation = evaluation_of(model, pretrained.plan, Rows.of(documents, length, 0, pack=False, shuffle_seed=None))
        return self._result(_model_bytes(model) - self.other_bytes, evaluation.perplexity)

    def _result(self, size: int, perplexity: float) -> dict[str, float]:
        return {"bits_per_weight": 8 * size / self.weights, "bytes": size + self.other_bytes, "perplexity": perplexity}

    def _stock(self) -> Any:
        stack: Any = transformers
        return stack.AutoModelForCausalLM.from_pretrained(self.plan.model.name, dtype=torch.float32)


def _body(model: Any) -> list[nn.Linear]:
    return [each for each in model.modules() if type(each) is nn.Linear and each is not model.get_output_embeddings()]


def _model_bytes(model: nn.Module) -> int:
    return sum(x.nbytes for x in model.parameters())
