"""Completes a plan's [lora] with what a stored adapter was made with, and with what the tokenizer knows."""

from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules.selection import matching
from meshwright_layers.hf.stored_model import StoredModel
from meshwright_layers.options import LoraOptions
from meshwright_layers.options.lora import Tokens
from meshwright_layers.transforms.lora.tokens import tokens_by_role


def lora_settings(plan: Plan, stored: StoredModel) -> dict[str, Any]:
    """The keys to replace when the model is opened."""
    options = None if plan.lora is None else _with_token_ids(plan.lora, stored)
    if stored.adapter is not None:
        stored.adapter.check_names(stored.blueprint.model)
        return {"lora": stored.adapter.lora_section(options)}
    if options is None:
        return {}
    settings = {"lora.train_tokens": options.train_tokens} if options.train_tokens else {}
    if tables := _tables_for_new_tokens(options, stored):
        settings["lora.train_modules"] = tuple(dict.fromkeys((*options.train_modules, *tables)))
    return settings


def with_trained_tokens(plan: Plan, stored: StoredModel) -> Plan:
    """The plan with ids in `lora.train_tokens`, and with a stored adapter's own tokens among them."""
    if plan.lora is None:
        return plan
    options = _with_token_ids(plan.lora, stored)
    tokens = options.train_tokens
    if stored.adapter is not None:
        tokens = LoraOptions(train_tokens=stored.adapter.lora["train_tokens"]).with_tokens(options.tokens_by_table)
    return plan if tokens == plan.lora.train_tokens else plan.replace({"lora.train_tokens": tokens})


def _tables_for_new_tokens(options: LoraOptions, stored: StoredModel) -> list[str]:
    """The embeddings and the head train in full, or new tokens could not be learnt, unless their rows train."""
    new_ids = set(stored.description.new_ids)
    if not new_ids:
        return []
    by_role = tokens_by_role(stored.blueprint.model, options)
    tables = list(stored.blueprint.by_token.values())
    adapted = matching(options.targets or (), tables)
    has_all_rows = all(new_ids <= set(tokens) for tokens in by_role.values())
    # A new row of a head under an adapter would be in no file, and PEFT would draw it at random.
    return [] if has_all_rows and not adapted else tables


def _with_token_ids(options: LoraOptions, stored: StoredModel) -> LoraOptions:
    def as_ids(tokens: Tokens) -> Tokens:
        return tuple(dict.fromkeys(token if isinstance(token, int) else _id_of(token, stored) for token in tokens))

    tokens = options.train_tokens
    ids = {table: as_ids(own) for table, own in tokens.items()} if isinstance(tokens, dict) else as_ids(tokens)
    return options if ids == tokens else options.model_copy(update={"train_tokens": ids})


def _id_of(text: str, stored: StoredModel) -> int:
    """A token is written as the vocabulary has it, or as a text has it."""
    tokenizer = stored.description.tokenizer
    token = tokenizer.convert_tokens_to_ids(text)
    if token is not None and tokenizer.convert_ids_to_tokens(token) == text:
        return int(token)
    ids = tokenizer.encode(text, add_special_tokens=False)
    if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
        raise UsageError(
            f"lora.train_tokens has {text!r}, which is not one token of {stored.description.name}. To make it one, "
            "put it into model.add_tokens too."
        )
    return int(ids[0])
