"""`meshwright bench random-model`: a checkpoint to time on a machine that has no network."""

from pathlib import Path
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.files.atomic import atomic_folder
from meshwright_train.bench.needs import require_baselines, sample_text
from meshwright_train.finetune.commands import quieten_libraries

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    # Its text model. Three of every four layers are Gated DeltaNet.
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    },
    "tiny": {
        "model_type": "llama",
        "vocab_size": 512,
        "num_attention_heads": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
    },
}


@click.command("random-model")
@click.argument("shape", type=click.Choice(list(_SHAPES)))
@click.option("--out", type=Path, required=True, metavar="DIR", help="A new folder.")
@click.option("--layers", type=click.IntRange(1), help="Another number of layers than the shape's.")
@click.option(
    "--tokenizer",
    "tokenizer_name",
    metavar="NAME_OR_DIR",
    help="Take this model's tokenizer and chat template. Default: a tokenizer of words, with no template.",
)
def random_model(shape: str, out: Path, layers: int | None, tokenizer_name: str | None) -> None:
    """Write a model of a well-known shape with random weights in bf16, for the other benchmarks' --model."""
    require_baselines("torch")
    quieten_libraries()
    from meshwright_train.bench import torch

    settings = _SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    vocab_size = settings["vocab_size"]
    tokenizer = _tokenizer_of(tokenizer_name, vocab_size) if tokenizer_name else _word_tokenizer(vocab_size)
    with atomic_folder(out) as scratch:
        tokenizer.save_pretrained(scratch)
        torch.random_model(settings).save_pretrained(scratch)


def _tokenizer_of(name: str, vocab_size: int) -> Any:
    from meshwright_layers import Pretrained

    tokenizer = Pretrained(Plan(framework="torch", model={"name": name})).tokenizer
    if len(tokenizer) > vocab_size:
        raise UsageError(f"{name} has {len(tokenizer):,} tokens, and this shape only {vocab_size:,}. Name another.")
    return tokenizer


def _word_tokenizer(vocab_size: int) -> Any:
    """It has a token for each common word of the benchmarks' text."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=vocab_size, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator([sample_text(None)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
