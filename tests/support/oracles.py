"""What transformers and bitsandbytes make of the same model and rows."""

import torch
import transformers
from bitsandbytes import functional as bnb

import tiny


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def dequantized(model):
    """Passes every linear layer but the head, and every expert, through bitsandbytes' NF4."""
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            through_nf4(stack.data.flatten(0, 1))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D) and layer is not model.get_output_embeddings():
            through_nf4(layer.weight.data.T if isinstance(layer, transformers.Conv1D) else layer.weight.data)
    return model


def through_nf4(weight):
    """In place, with rows padded to whole blocks."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64)).contiguous()
    dense = bnb.dequantize_4bit(*bnb.quantize_4bit(padded, blocksize=64, quant_type="nf4"))
    weight.copy_(dense.reshape(padded.shape)[:, : weight.shape[1]])


@torch.no_grad()
def loss_on(model, rows, training=False):
    """The mean loss on the rows that `meshwright data --json` printed."""
    total, count = tiny.summed_loss(
        model.train(training), *([row[key] for row in rows] for key in ("input_ids", "segment_ids", "labels"))
    )
    return total.item() / count
