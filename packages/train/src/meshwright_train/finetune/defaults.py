"""The defaults that depend on the model and the data: sequence length, micro-batch size, and what trains how fast."""

import logging
from collections import Counter
from collections.abc import Collection

import numpy as np

from meshwright import Plan, UsageError
from meshwright.errors import listing
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import padded_length
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.example_dataset import longest_example
from meshwright_train.finetune.data.pieces import example_lengths
from meshwright_train.finetune.data.records import escape_controls

_DEFAULT_SEQ_LEN = 512
# The longest sequence length that is chosen for packing.
_MAX_PACKED_LENGTH = 4096
# The longest example, whatever the model's context.
_MAX_EXAMPLE_LENGTH = 2**24
_MICRO_BATCHES_PER_STAGE = 4  # A pipeline then waits for less than a fifth of a step.
# Tokens in a micro-batch, where the plan does not say.
_CPU_MICRO_BATCH_TOKENS = 1024
_ACCELERATOR_MICRO_BATCH_TOKENS = 4096
_log = logging.getLogger("meshwright.train")


def choose_seq_len(requested: int | None, pretrained: Pretrained) -> int:
    """The requested sequence length, checked against the model's context, or else the default.

    Raises:
        UsageError: If it is beyond the context of a model without rotary embeddings. With them, it only warns.
    """
    context = pretrained.context
    if context is None:
        return requested or _DEFAULT_SEQ_LEN
    if requested is not None and requested > context:
        if not pretrained.has_rotary:
            raise UsageError(
                f"data.seq_len = {requested} is more than this model's {context} positions. Use {context} or less."
            )
        _log.warning(
            "data.seq_len = %d is more than the %d positions that this model was trained for. model.context "
            "would make the result's config say so, and [rotary] would stretch them.",
            requested,
            context,
        )
    return requested or min(_DEFAULT_SEQ_LEN, context)


def choose_lengths(pretrained: Pretrained, user_plan: Plan, corpora: list[Corpus]) -> Plan:
    """The model's plan with `data.seq_len` and `data.longest` filled in.

    Unless the user sets a length, a sequence holds nine in ten examples, and no example is cut that the model's context
    holds. Pairs and labelled examples are packed into whole micro-batches, so their sequence length does not grow.

    Args:
        pretrained: Its plan has the length that `choose_seq_len` gave.
        user_plan: The plan as the user gave it.
        corpora: The examples that decide the length.
    """
    seq_len = pretrained.plan.data.seq_len
    longest = user_plan.data.longest
    if user_plan.data.seq_len is None:
        longest = longest or min(pretrained.context or _MAX_EXAMPLE_LENGTH, _MAX_EXAMPLE_LENGTH)
        usual_length = _length_at_90th_percentile(corpora) if user_plan.objective.example == "text" else 1
        seq_len = padded_length(usual_length, min(seq_len, longest), min(longest, _MAX_PACKED_LENGTH))
    elif longest is not None and longest < seq_len:
        raise UsageError(f"data.longest = {longest} is less than data.seq_len = {seq_len}. Raise it, or remove it.")
    if longest is not None:
        choose_seq_len(longest, pretrained)  # For its check against the model's context.
    return pretrained.plan.replace({"data.seq_len": seq_len, "data.longest": longest})


def _length_at_90th_percentile(corpora: list[Corpus]) -> int:
    histogram = sum(map(example_lengths, corpora), Counter())
    if not histogram:
        return 1
    lengths, counts = np.array(sorted(histogram.items())).T
    position = int(0.9 * (counts.sum() - 1))
    return int(lengths[np.searchsorted(counts.cumsum(), position, "right")])


def max_padded_length(plan: Plan, corpora: list[Corpus]) -> int:
    """The padded length of the longest sequence that these examples give, under a plan from `choose_lengths`."""
    if plan.objective.example == "text":
        return longest_document(plan, corpora)
    if plan.objective.example == "prompt":  # A group that is longer than a micro-batch is split.
        return max(int(plan.data.seq_len), longest_document(plan, corpora))
    token_count = max(longest_example(corpus, plan.data.longest or plan.data.seq_len) for corpus in corpora)
    return padded_length(token_count, plan.data.seq_len, 2 * max(token_count, plan.data.seq_len))


def longest_document(plan: Plan, corpora: list[Corpus]) -> int:
    """How far a position may get under such a plan: for texts a padded length, and else a document's own."""
    if plan.objective.example == "prompt":
        return longest_prompt(plan, corpora) + int(plan.generate.max_new_tokens)
    is_text = plan.objective.example == "text"
    if is_text and not plan.data.longest:
        return int(plan.data.seq_len)
    length = max((length for corpus in corpora for length in example_lengths(corpus)), default=0)
    if is_text:
        return padded_length(length, plan.data.seq_len, plan.data.longest)
    return min(length, int(plan.data.longest or plan.data.seq_len))


def longest_prompt(plan: Plan, corpora: list[Corpus]) -> int:
    """The most tokens of a prompt that is not dropped, under such a plan."""
    limit = plan.data.longest or plan.data.seq_len
    return max((length for corpus in corpora for length in example_lengths(corpus) if length < limit), default=1)


def choose_micro_batch_size(
    plan: Plan, batch_shards: int, length_shards: int, *, on_cpu: bool, stages: int = 1, group_tokens: int = 0
) -> int:
    """The sequences that a device computes at a time, which are never more than its share of the global batch.

    Args:
        plan: It must have `data.seq_len`.
        batch_shards: Over how many devices a batch's sequences are split.
        length_shards: Over how many devices each sequence is split.
        on_cpu: Whether the devices are CPUs.
        stages: Over how many devices a pipeline splits the blocks.
        group_tokens: For an online objective, the most tokens of a prompt with all its answers. By default they fit.
    """
    sequences_per_row = max(1, -(-group_tokens // plan.data.seq_len))
    tokens_per_device = _CPU_MICRO_BATCH_TOKENS if on_cpu else _ACCELERATOR_MICRO_BATCH_TOKENS
    size = plan.data.micro_batch_size or max(sequences_per_row, tokens_per_device * length_shards // plan.data.seq_len)
    per_device_batch_size = -(-plan.data.batch_size // batch_shards)
    if stages > 1 and plan.framework == "torch" and not plan.data.micro_batch_size:
        size = min(size, max(1, per_device_batch_size // (_MICRO_BATCHES_PER_STAGE * stages)) * sequences_per_row)
    return int(min(size, per_device_batch_size * sequences_per_row))


def train_unlearnt_end_tokens(pretrained: Pretrained, end_tokens: Collection[int]) -> None:
    """Add to `lora.train_tokens`, in the model's plan, those end tokens whose embeddings the base never trained.

    An adapter alone could not learn to give such a token.
    """
    plan = pretrained.plan
    if plan.lora is None or not end_tokens:
        return
    if "targets" in plan.lora.model_fields_set:  # A wrong name is refused before any weights are fetched.
        pretrained.outline(has_bf16=True)
    if tokens := pretrained.untrained(sorted(end_tokens)):
        names = escape_controls(listing(pretrained.tokenizer.convert_ids_to_tokens(list(tokens))))
        _log.info("The base has not learnt %s, which ends a reply, so its embeddings train too.", names)
        pretrained.plan = plan.replace({"lora.train_tokens": plan.lora.with_tokens(tokens)})


def lower_default_lr(pretrained: Pretrained) -> None:
    """Unless the model's plan sets a learning rate, divide the optimizer's as the objective says.

    If all weights of a trained model train, a tenth of that is taken.
    """
    plan = pretrained.plan
    is_full_fine_tuning = plan.lora is None and plan.model.from_config is None
    divisor = plan.objective.lr_divisor * (10 if is_full_fine_tuning else 1)
    if divisor != 1 and "lr" not in plan.optimizer.model_fields_set:
        pretrained.plan = plan.replace({"optimizer.lr": plan.optimizer.lr / divisor})
