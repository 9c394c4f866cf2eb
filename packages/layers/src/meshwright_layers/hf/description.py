"""A model's config and tokenizer: those of its files, as the plan changes them."""

import copy
import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError
from meshwright.errors import suggest, summary
from meshwright.options import validate
from meshwright_layers.hf.files.folders import carry_config, carry_tokenizer
from meshwright_layers.hf.files.record import add_to_record, read_record
from meshwright_layers.hf.files.source import TOKENIZER_FILES, Source, read_json, write_json
from meshwright_layers.hf.prompting import EOS, Habits, token_ids, with_stops, write_eos_token
from meshwright_layers.models.context import context_of, fixed_rotary_length, lengthened
from meshwright_layers.nn.rotary import Rotary
from meshwright_layers.transforms.dropout import is_rate, set_rates


class Description:
    """`source` is what the plan names, and `base` has the config. Both are None for a family that has no files.

    `changes` has the keys of config.json that differ from the base's, and `new_ids` the tokens that the base's
    weights do not know. `recorded` is what `record` gave when an adapter was saved. `habits` are those of
    the adapter, or else of the base.
    """

    def __init__(self, plan: Plan, source: Source | None, base: Source | None, recorded: dict[str, Any] | None) -> None:
        self._options = plan.model
        self._source = source
        self._base = base
        self.name = base.name if base else str(plan.model.from_config)
        self.is_fresh = plan.model.name is None
        self.stored, self._as_stored = self._read()
        self.habits = self._read_habits()
        self._is_nested = self._as_stored.get_text_config() is not self._as_stored and "text_config" in self.stored
        self.changes: dict[str, Any] = dict((recorded or {}).get("config", {}))
        self.changes |= self._overrides()
        self.new_ids: list[int] = list((recorded or {}).get("new_ids", ()))
        self._fit_vocabulary(is_adapter=recorded is not None)
        in_old_keys = not self.is_fresh and "rope_parameters" not in self._text_of(self._values())
        context = plan.model.context
        self.changes |= lengthened(self._build().get_text_config(), plan.rotary, context, in_old_keys=in_old_keys)
        self.config = self._build()
        text = self.config.get_text_config()
        self.context = context or context_of(text)
        if plan.rotary is not None:
            head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
            Rotary.of_config(text).frequencies(head_dim)
        self.fixed_rotary_length = fixed_rotary_length(text)
        vars(self.config).pop("quantization_config", None)
        # Before the model is built, since some families leave out a dropout layer whose rate is 0.
        set_rates(text, plan.model.dropout or 0.0)
        if getattr(text, "output_router_logits", False):
            text.output_router_logits = False  # The balance loss would depend on the micro-batch.

    def record(self) -> str:
        """As JSON, what it takes to change the base in this way again. Empty if it is unchanged."""
        return json.dumps({"config": self.changes, "new_ids": self.new_ids}) if self.changes or self.new_ids else ""

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        source = self._tokenizer_source
        options = self._options
        if source is None or not source.files(TOKENIZER_FILES):
            remedy = "Save its tokenizer into the same folder, or name" if source and not options.tokenizer else "Name"
            raise UsageError(
                f"{source.name if source else self.name} has no tokenizer files. {remedy} one as model.tokenizer."
            )
        own = {} if options.tokenizer else {"config": self._as_stored}
        try:
            return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=options.trust_remote_code, **own)
        except Exception as error:
            raise UsageError(f"The tokenizer of {source.name} cannot be loaded ({summary(error)}).") from error

    @property
    def generation_settings(self) -> dict[str, Any] | None:
        """The base's, with the trained stop tokens."""
        settings = self._stored_settings
        if not self.habits.stop_tokens:
            return settings
        if settings is None:
            text = self.config.get_text_config()
            ids = {key: getattr(text, key, None) for key in ("bos_token_id", EOS, "pad_token_id")}
            settings = {key: value for key, value in ids.items() if value is not None}
        # The saved tokenizer may get another EOS, and its old one must still stop.
        return with_stops(settings, token_ids(self.habits.stop_tokens, self._tokenizer_eos))

    @property
    def base_stop_tokens(self) -> list[int]:
        """Where the base stops, by its own files."""
        settings = self._stored_settings or {}
        own = settings.get(EOS, getattr(self.config.get_text_config(), EOS, None))
        is_bases = self._tokenizer_source is self._base
        return token_ids(own, self._tokenizer_eos if is_bases else None)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer_source is not None and bool(self._tokenizer_source.files(TOKENIZER_FILES))

    def write_habits(self, folder: Path) -> None:
        """Put the habits into a folder that is otherwise complete, wherever its readers look for them."""
        if self.habits == Habits():
            return
        add_to_record(folder, **self.habits.model_dump(mode="json"))
        if not self.habits.stop_tokens:
            return
        settings = self.generation_settings
        path = folder / "generation_config.json"
        if settings is not None and not (path.exists() and read_json(path) == settings):
            write_json(path, settings)
        if (path := folder / "config.json").exists():
            values = read_json(path)
            if (changed := self._stopping_config(values)) != values:
                write_json(path, changed)

    def _stopping_config(self, values: dict[str, Any]) -> dict[str, Any]:
        stops = self.habits.stop_tokens
        changed = dict(values)
        if self._is_nested:
            changed["text_config"] = with_stops(values["text_config"], stops)
        if not self._is_nested or EOS in values:
            changed = with_stops(changed, stops)
        try:
            type(self._as_stored).from_dict(copy.deepcopy(changed))
        except Exception:  # Some families' configs take only one id, and each says so in its own way.
            for part in (changed, self._text_of(changed)):
                part.update({EOS: stops[0]} if isinstance(part.get(EOS), list) else {})
        return changed

    @property
    def _stored_settings(self) -> dict[str, Any] | None:
        path = None if self._base is None or self.is_fresh else self._base.folder / "generation_config.json"
        return read_json(path) if path is not None and path.is_file() else None

    @property
    def _tokenizer_eos(self) -> int | None:
        return self.tokenizer.eos_token_id if self.has_tokenizer else None

    def _read_habits(self) -> Habits:
        found: dict[str, Any] = {}
        for source in () if self.is_fresh else (self._base, self._source):
            record = read_record(source) if source else {}
            found |= {key: record[key] for key in Habits.model_fields if key in record}
        try:
            return validate(Habits, found, "")
        except UsageError as error:
            raise UsageError(f"The meshwright.json of {self._options.name} is damaged. Restore it.\n{error}") from None

    def write_tokenizer(self, folder: Path, chat_template: str | None) -> None:
        """Its files as they are, unless the plan has changed it or put it beside another model's config."""
        if is_changed := self._options.tokenizer or self._options.add_tokens:
            self.tokenizer.save_pretrained(folder)
        carry_tokenizer(None if is_changed else self._tokenizer_source, folder, chat_template)
        if chat_template is not None and (named := folder / "additional_chat_templates").exists():
            shutil.rmtree(named)  # A chat with tools would still get the model's own "tool_use".
        if self.habits.stop_tokens and self.has_tokenizer:
            write_eos_token(folder, self.tokenizer, self.habits.stop_tokens, chat_template)

    def write_config(self, folder: Path, dtype: str | None) -> None:
        if self._base is not None and not self.is_fresh:
            carry_config(self._base, folder, dtype)
            if self.changes:
                write_json(folder / "config.json", self._values(read_json(folder / "config.json")))
            return
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config = self._build()
        vars(config).pop("quantization_config", None)
        if name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type):
            config.architectures = [name]
        elif self._base is not None:
            carry_config(self._base, folder, dtype)  # For its code.
        config.dtype = dtype or "float32"
        config.to_json_file(folder / "config.json")

    @cached_property
    def _tokenizer_source(self) -> Source | None:
        if self._options.tokenizer is not None:
            return Source.find(self._options.tokenizer, "main", self._options)
        return self._source if self._source and self._source.files(TOKENIZER_FILES) else self._base

    def _read(self) -> tuple[dict[str, Any], Any]:
        """config.json's values, and transformers' object of them."""
        from transformers import CONFIG_MAPPING, AutoConfig

        base = self._base
        trusts = self._options.trust_remote_code
        path = Path(self.name) if base is None else base.folder / "config.json"
        if base is not None and not path.is_file():
            hint = f" Did you mean {base.folder / 'model'}?" if (base.folder / "model").is_dir() else ""
            raise UsageError(f"{base.name} has no config.json, so it is not a Hugging Face model.{hint}")
        raw = read_json(path) if path.is_absolute() else {"model_type": self.name}
        if raw.get("model_type") not in CONFIG_MAPPING and not (trusts and "auto_map" in raw):
            remedy = (
                "If you trust its code, set model.trust_remote_code = true."
                if "auto_map" in raw
                else "Upgrade transformers."
            )
            raise UsageError(f"transformers does not know the type {raw.get('model_type')!r} of {self.name}. {remedy}")
        try:
            if base is None:
                config = CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))
            else:
                config = AutoConfig.from_pretrained(base.folder, trust_remote_code=trusts)
        except Exception as error:
            raise UsageError(f"The config of {self.name} cannot be read ({summary(error)}).") from error
        if getattr(config, "is_encoder_decoder", False):
            raise UsageError(f"{self.name} is an encoder-decoder model. Name a causal language model.")
        return raw, config

    def _overrides(self) -> dict[str, Any]:
        text = self._as_stored.get_text_config()
        found = {}
        known = {*text.to_dict(), *text.attribute_map, *self._text_of(self.stored)} - {"model_type"}
        for key, value in self._options.config.items():
            if key not in known:
                raise UsageError(f"model.config.{key} is no key of a {text.model_type} config. {suggest(key, known)}")
            if is_rate(key):
                raise UsageError(f"model.config.{key} would be overridden. Set model.dropout instead.")
            found[text.attribute_map.get(key, key)] = value
        return found

    def _fit_vocabulary(self, *, is_adapter: bool) -> None:
        options = self._options
        if options.add_tokens:
            known = self.tokenizer.get_vocab()
            if (new := [token for token in options.add_tokens if token not in known]) and is_adapter:
                raise UsageError(
                    f"{options.name} is an adapter, whose tokenizer lacks {new[0]!r} of model.add_tokens. Export it "
                    "as a merged model, and add the tokens to that."
                )
            added = self.tokenizer.get_added_vocab()
            self.tokenizer.add_tokens([token for token in options.add_tokens if token not in added])
            self.new_ids += self.tokenizer.convert_tokens_to_ids(new)
        elif not (self.is_fresh and options.tokenizer):
            return
        needed = max(self.tokenizer.get_vocab().values()) + 1
        vocab = self._build().get_text_config().vocab_size
        if "vocab_size" in options.config and vocab < needed:
            raise UsageError(
                f"model.config.vocab_size = {vocab} is less than the tokenizer's {needed}. Remove the key."
            )
        if self.is_fresh and options.tokenizer:
            bos, eos, pad = (getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad"))
            # The row of a config's padding token starts at zero, and is never trained as an input.
            own = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": None if pad in (bos, eos) else pad}
            self.changes = {"vocab_size": needed, **own} | self.changes
        elif self.new_ids and max(self.new_ids) >= vocab:
            self.changes["vocab_size"] = needed

    def _text_of(self, values: dict[str, Any]) -> dict[str, Any]:
        text: dict[str, Any] = values["text_config"] if self._is_nested else values
        return text

    def _values(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        values = copy.deepcopy(stored or self.stored)
        text = self._text_of(values)
        if "rope_parameters" in self.changes:  # transformers would prefer the older keys.
            text.pop("rope_scaling", None)
            text.pop("rope_theta", None)
        if "num_hidden_layers" in self.changes and text.get("layer_types"):
            text["layer_types"] = text["layer_types"][: self.changes["num_hidden_layers"]]
        text.update(copy.deepcopy(self.changes))
        return values

    def _build(self) -> Any:
        if not self.changes:
            return copy.deepcopy(self._as_stored)
        try:
            config = type(self._as_stored).from_dict(self._values())
        except Exception as error:
            cause = summary(error.__cause__ or error)
            raise UsageError(
                f"transformers refuses the changed config of {self.name} ({cause}). Check model.config."
            ) from error
        config.name_or_path = self._as_stored.name_or_path
        return config
