"""Tiny random models and a tiny tokenizer, for the tests of every package."""

import json

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB = 267
TEMPLATE = (
    "{% for m in messages %}{{ '<start>' + m['role'] + '\n' + m['content'] + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)

# A family takes those of these keys that its config has. The weights are large, and the window
# and the caps small, so that leaving any of them out changes the loss.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXTRAS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "gemma2": {
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 0},
    "qwen3": {"attention_bias": True},
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 32,
    },
    "mixtral": {"num_local_experts": 11},
    "phi3": {"sliding_window": 6, "original_max_position_embeddings": 256},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}


def config(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    default = kind()
    sizes = {
        kind.attribute_map.get(key, key): value
        for key, value in SIZES.items()
        if (key in vars(default) or hasattr(default, key)) and not isinstance(getattr(kind, key, None), property)
    }
    return kind(**(sizes | EXTRAS.get(family, {}) | changes))


def torch_model(family, **changes):
    """Biases and norms are random too: at their initial 0 and 1 they would hide mistakes."""
    import torch

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tokenizer(template=TEMPLATE, *, adds_bos=False):
    """Bytes, four special tokens, and the merged tokens "ab" and " x"."""
    specials = ["<s>", "</s>", "<start>", "<end>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġx"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b"), ("Ġ", "x")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    steps = [processors.ByteLevel(add_prefix_space=False, trim_offsets=True)]
    steps += [processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])] * adds_bos
    core.post_processor = processors.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def save(folder, family, *, template=TEMPLATE, **changes):
    torch_model(family, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def chats(count, seed=0):
    """Chats of unequal length whose answers can be learnt."""
    rng = np.random.default_rng(seed)
    words = [str(rng.choice(["red", "green", "blue", "yellow"])) for _ in range(count)]
    turns = [(word, " ".join([word] * int(rng.integers(1, 4)))) for word in words]
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]


def packed_rows():
    """Two rows of 40 tokens: documents of 5, 7 and 25 with padding, and one document."""
    input_ids = np.random.default_rng(0).integers(4, VOCAB, (2, 40))
    segment_ids = np.array([[1] * 5 + [2] * 7 + [3] * 25 + [0] * 3, [1] * 40])
    follows = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] != 0)
    targets = np.pad(np.where(follows, input_ids[:, 1:], -100), ((0, 0), (0, 1)), constant_values=-100)
    return input_ids, segment_ids, targets


def branched_rows():
    """Two rows of 40 tokens with shared prefixes, and the row and the places of each prompt with one of its answers."""
    # Each segment's lengths: its prefix's, and then its answers'.
    rows = [[(9, 7, 8, 1), (0, 4, 3), (5,)], [(1, 2, 9), (11, 8, 9)]]
    arrays = {name: np.zeros((2, 40), np.int64) for name in ("segment_ids", "branch_ids", "positions")}
    sequences = []
    for row, segments in enumerate(rows):
        end = 0
        for segment, lengths in enumerate(segments, 1):
            prefix = np.arange(end, end + lengths[0])
            for branch, length in enumerate(lengths):
                places = np.arange(end, end + length)
                end += length
                arrays["segment_ids"][row, places] = segment
                arrays["branch_ids"][row, places] = branch
                arrays["positions"][row, places] = np.arange(length) + (len(prefix) if branch else 0)
                if branch or len(lengths) == 1:
                    sequences.append((row, np.union1d(prefix, places)))
    return {"input_ids": packed_rows()[0], **arrays}, sequences


def summed_loss(model, input_ids, segment_ids, labels=None):
    """The oracle: a stock transformers model is given each document alone. Returns the sum and the count."""
    import torch

    total, count = 0, 0
    for ids, segments, wanted in zip(
        *map(np.asarray, (input_ids, segment_ids, input_ids if labels is None else labels)), strict=True
    ):
        for segment in sorted(set(segments) - {0}):
            own, own_labels = (torch.tensor(x[segments == segment][None]).long() for x in (ids, wanted))
            targets = int((own_labels[:, 1:] != -100).sum())
            total, count = total + model(input_ids=own, labels=own_labels).loss * targets, count + targets
    return total, count
