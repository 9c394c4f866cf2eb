"""Checks two steps of QLoRA on a tiny model, with the default kernels against the references."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from meshwright import Plan
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import IGNORE_INDEX, Batch
from meshwright_train.finetune.doctor.check import Check
from meshwright_train.finetune.engine import Engine

_WIDTH = 64
_VOCAB = 144
_LENGTH = 128
# The sequence packs two documents.
_FIRST_DOCUMENT_LENGTH = 50
_OPS = ("attention", "gated_activation", "linear_cross_entropy", "norm", "quantized_matmul", "rotary")
# Several times what bf16 loses.
_TOLERANCE = 0.03


def checks(framework: str) -> Iterator[Check]:
    """Whether the losses and gradient norms are within the tolerance of the references' in f32."""
    with tempfile.TemporaryDirectory() as folder:
        _write_llama(Path(folder))
        plan = Plan(framework=framework, model={"name": folder}, quant={"name": "nf4"}, lora={"rank": 4})
        plan = plan.replace({"data.batch_size": 1, "data.seq_len": _LENGTH})
        actual = _losses_and_norms(plan)
        references = {f"kernels.{op}": "reference" for op in _OPS}
        expected = _losses_and_norms(plan.replace(references | {"precision.name": "32-true"}))
    error = float(np.abs(actual / expected - 1).max())
    detail = f"The losses and gradient norms of two QLoRA steps are within {error:.2%} of the references' in f32."
    if error <= _TOLERANCE:
        yield Check(f"{framework} step", "ok", detail)
    else:
        advice = 'Until that is mended, set precision.name = "32-true", and name "reference" for each op in [kernels].'
        yield Check(f"{framework} step", "failed", f"{detail} They should be within {_TOLERANCE:.0%}. {advice}")


def _losses_and_norms(plan: Plan) -> np.ndarray:
    pretrained = Pretrained(plan)
    engine = Engine.create(pretrained.load(), pretrained.plan)
    input_ids = np.random.default_rng(0).integers(_VOCAB, size=(1, _LENGTH), dtype=np.int32)
    segment_ids = np.where(np.arange(_LENGTH)[None] < _FIRST_DOCUMENT_LENGTH, 1, 2)
    starts_document = np.diff(segment_ids, prepend=0) != 0
    batch = Batch(input_ids, np.where(starts_document, IGNORE_INDEX, input_ids), segment_ids)
    return np.array([engine.step(batch, 1e-3) for _ in range(2)])


def _write_llama(folder: Path) -> None:
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": _VOCAB, "tie_word_embeddings": True, **sizes}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (_VOCAB, _WIDTH)}
    shapes |= {f"layers.0.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (_WIDTH, _WIDTH) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) * _WIDTH**-0.5 for name, shape in shapes.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[name] = np.ones(_WIDTH, np.float32)
    save_file({f"model.{name}.weight": value for name, value in weights.items()}, folder / "model.safetensors")
