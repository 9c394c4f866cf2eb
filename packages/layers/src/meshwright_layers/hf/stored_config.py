"""Reads a model's config.json, and applies changes to it."""

import copy
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest, summary
from meshwright_layers.hf.files.source import Source, read_json
from meshwright_layers.hf.prompting import EOS, with_stop_tokens
from meshwright_layers.transforms.dropout import is_dropout_rate

_PROVENANCE_KEYS = "transformers_version", "_name_or_path"


class StoredConfig:
    """A config as its file has it.

    Args:
        name: The model's name. With no `base`, it is a family's name or the path of a config file.
        base: The model's files.
        trust_remote_code: Whether the config's class may come from the model's own code.

    Attributes:
        values: The values in config.json.
        config: transformers' object of those values.
    """

    def __init__(self, name: str, base: Source | None, trust_remote_code: bool) -> None:
        self._name = name
        self.values = _read_values(name, base)
        self.config = _parse(name, base, self.values, trust_remote_code)
        self._text_key = _text_key(self.config, self.values)

    def digest(self) -> str:
        """A hash of the values, but for those that say only who saved the file, and from where."""
        values = {key: value for key, value in self.values.items() if key not in _PROVENANCE_KEYS}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]

    def text_section(self, values: dict[str, Any]) -> dict[str, Any]:
        """The language model's keys, which a multimodal model nests under `text_config`."""
        if self._text_key is None:
            return values
        text: dict[str, Any] = values.get(self._text_key) or self.config.get_text_config().to_dict()
        return text

    def checked_overrides(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The plan's `model.config`, under the names that this family uses."""
        text = self.config.get_text_config()
        changes: dict[str, Any] = {}
        for key, value in overrides.items():
            part = getattr(self.config, key) if text is not self.config and key in self.config.sub_configs else None
            if part is None:
                owner = self.config if key in self._outer_keys - self._text_keys else text
                changes |= _checked("model.config", {key: value}, owner, self._text_keys | self._outer_keys)
            elif not isinstance(value, dict):
                raise UsageError(f"model.config.{key} should be a table of that part's keys.")
            elif part is text:
                changes |= _checked(f"model.config.{key}", value, text, self._text_keys)
            else:
                changes[key] = _checked(f"model.config.{key}", value, part, _keys_of(part))
        return changes

    def with_changes(self, values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """A copy of the values of a config.json, with some of the language model's keys changed."""
        values = copy.deepcopy(values)
        text = self.text_section(values)
        if self._text_key is not None:
            values[self._text_key] = text
        if "rope_parameters" in changes:  # transformers would prefer the older keys.
            text.pop("rope_scaling", None)
            text.pop("rope_theta", None)
        if "num_hidden_layers" in changes:
            _keep_first_layers(text, changes["num_hidden_layers"])
        for key, value in copy.deepcopy(changes).items():
            if self._outer_keys and key in self.config.sub_configs:
                values[key] = (values.get(key) or getattr(self.config, key).to_dict()) | value
                continue
            # Some wrappers repeat a key of their language model, or decide it themselves, as they do the ties.
            if key in self._outer_keys:
                values[key] = value
            if key in self._text_keys or key not in self._outer_keys:
                text[key] = value
        return values

    def with_stop_tokens(self, values: dict[str, Any], stop_tokens: Sequence[int]) -> dict[str, Any]:
        """The values of a config.json, changed to stop at these tokens too."""
        changed = dict(values)
        if self._text_key is not None:
            changed[self._text_key] = with_stop_tokens(self.text_section(values), stop_tokens)
        if self._text_key is None or EOS in values:
            changed = with_stop_tokens(changed, stop_tokens)
        try:
            type(self.config).from_dict(copy.deepcopy(changed))
        except Exception:  # Some families' configs take only one id, and each says so in its own way.
            for section in (changed, self.text_section(changed)):
                if isinstance(section.get(EOS), list):
                    section[EOS] = stop_tokens[0]
        return changed

    def build(self, changes: dict[str, Any]) -> Any:
        """A new config object, with some of the language model's keys changed."""
        if not changes:
            return copy.deepcopy(self.config)
        try:
            config = type(self.config).from_dict(self.with_changes(self.values, changes))
        except Exception as error:
            cause = summary(error.__cause__ or error)
            raise UsageError(
                f"transformers refuses the changed config of {self._name} ({cause}). Check model.config."
            ) from error
        config.name_or_path = self.config.name_or_path
        return config

    @cached_property
    def _text_keys(self) -> set[str]:
        return _keys_of(self.config.get_text_config()) | self.text_section(self.values).keys() - {"model_type"}

    @cached_property
    def _outer_keys(self) -> set[str]:
        """A wrapper's own keys. A plain model has none."""
        return set() if self.config.get_text_config() is self.config else _keys_of(self.config)


def _text_key(config: Any, values: dict[str, Any]) -> str | None:
    """The key under which config.json nests the language model's. None if they are at the top, as in older files."""
    text = config.get_text_config()
    keys = [key for key in (*values, *config.sub_configs) if vars(config).get(key) is text]
    is_flat = not keys or (not values.get(keys[0]) and "num_hidden_layers" in values)
    return None if is_flat else str(keys[0])


def _keep_first_layers(text: dict[str, Any], depth: int) -> None:
    """Shorten the keys that have an entry for each layer."""
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][:depth]
    if by_layer := text.get("per_layer_config"):
        text["per_layer_config"] = {number: keys for number, keys in by_layer.items() if int(number) < depth}


def _keys_of(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map} - {"model_type"}


def _checked(table: str, overrides: dict[str, Any], config: Any, known: set[str]) -> dict[str, Any]:
    for key in overrides:
        if key not in known:
            raise UsageError(f"{table}.{key} is no key of a {config.model_type} config. {suggest(key, known)}")
        if is_dropout_rate(key):
            raise UsageError(f"{table}.{key} would be overridden. Set model.dropout instead.")
    return {config.attribute_map.get(key, key): value for key, value in overrides.items()}


def _read_values(name: str, base: Source | None) -> dict[str, Any]:
    path = Path(name) if base is None else base.folder / "config.json"
    if base is not None and not path.is_file():
        hint = f" Did you mean {base.folder / 'model'}?" if (base.folder / "model").is_dir() else ""
        if not hint and base.commit is not None and base.subfolder is None:
            hint = " If its files are in a folder of the repository, set model.subfolder."
        raise UsageError(f"{base.name} has no config.json, so it is not a Hugging Face model.{hint}")
    return read_json(path) if path.is_absolute() else {"model_type": name}


def _parse(name: str, base: Source | None, values: dict[str, Any], trust_remote_code: bool) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    model_type = values.get("model_type")
    has_own_code = "auto_map" in values
    if model_type not in CONFIG_MAPPING and not (trust_remote_code and has_own_code):
        remedy = (
            "If you trust its code, set model.trust_remote_code = true." if has_own_code else "Upgrade transformers."
        )
        raise UsageError(f"transformers does not know the type {model_type!r} of {name}. {remedy}")
    try:
        if base is None:
            config = CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
        else:
            config = AutoConfig.from_pretrained(base.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UsageError(f"The config of {name} cannot be read ({summary(error)}).") from error
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{name} is an encoder-decoder model. Name a causal language model.")
    return config
