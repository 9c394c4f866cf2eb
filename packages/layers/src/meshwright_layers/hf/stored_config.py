"""Reads a model's config.json, and applies changes to it."""

import copy
import hashlib
import json
from collections.abc import Sequence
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
        self._is_nested = self.config.get_text_config() is not self.config and "text_config" in self.values

    def digest(self) -> str:
        """A hash of the values, but for those that say only who saved the file, and from where."""
        values = {key: value for key, value in self.values.items() if key not in _PROVENANCE_KEYS}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]

    def text_section(self, values: dict[str, Any]) -> dict[str, Any]:
        """The language model's keys, which a multimodal model nests under `text_config`."""
        text: dict[str, Any] = values["text_config"] if self._is_nested else values
        return text

    def checked_overrides(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The plan's `model.config`, under the names that this family uses."""
        text = self.config.get_text_config()
        known = {*text.to_dict(), *text.attribute_map, *self.text_section(self.values)} - {"model_type"}
        changes = {}
        for key, value in overrides.items():
            if key not in known:
                raise UsageError(f"model.config.{key} is no key of a {text.model_type} config. {suggest(key, known)}")
            if is_dropout_rate(key):
                raise UsageError(f"model.config.{key} would be overridden. Set model.dropout instead.")
            changes[text.attribute_map.get(key, key)] = value
        return changes

    def with_changes(self, values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """A copy of the values of a config.json, with some of the language model's keys changed."""
        values = copy.deepcopy(values)
        text = self.text_section(values)
        if "rope_parameters" in changes:  # transformers would prefer the older keys.
            text.pop("rope_scaling", None)
            text.pop("rope_theta", None)
        if "num_hidden_layers" in changes and text.get("layer_types"):
            text["layer_types"] = text["layer_types"][: changes["num_hidden_layers"]]
        text.update(copy.deepcopy(changes))
        return values

    def with_stop_tokens(self, values: dict[str, Any], stop_tokens: Sequence[int]) -> dict[str, Any]:
        """The values of a config.json, changed to stop at these tokens too."""
        changed = dict(values)
        if self._is_nested:
            changed["text_config"] = with_stop_tokens(values["text_config"], stop_tokens)
        if not self._is_nested or EOS in values:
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


def _read_values(name: str, base: Source | None) -> dict[str, Any]:
    path = Path(name) if base is None else base.folder / "config.json"
    if base is not None and not path.is_file():
        hint = f" Did you mean {base.folder / 'model'}?" if (base.folder / "model").is_dir() else ""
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
