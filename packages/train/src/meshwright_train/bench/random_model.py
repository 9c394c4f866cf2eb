"""`meshwright bench random-model`: a checkpoint to time on a machine that has no network."""

from pathlib import Path
from typing import Any

import click

from meshwright.files.atomic import atomic_folder
from meshwright_train.bench.needs import require_baselines, sample_text
from meshwright_train.finetune.commands import quieten_libraries

_LLAMA_3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {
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
def random_model(shape: str, out: Path) -> None:
    """Write a model of a well-known shape with random weights in bf16, for the other benchmarks' --model."""
    require_baselines("torch")
    quieten_libraries()
    from meshwright_train.bench.torch import random_llama

    with atomic_folder(out) as scratch:
        _tokenizer(_SHAPES[shape]["vocab_size"]).save_pretrained(scratch)
        random_llama(_SHAPES[shape]).save_pretrained(scratch)


def _tokenizer(vocab_size: int) -> Any:
    """It has a token for each common word of the benchmarks' text."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=vocab_size, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator([sample_text(None)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
