"""Copies a model's small files, its tokenizer and its configs, into a folder that is being saved."""

import shutil
from pathlib import Path
from typing import Any

from meshwright_layers.hf.files.source import CONFIG_FILES, TOKENIZER_FILES, Source, read_json, write_json

_QUANTIZATION_KEYS = "quantization_config", "compression_config"


def copy_tokenizer(source: Source, folder: Path) -> None:
    copy_matching(source, folder, TOKENIZER_FILES)


def copy_config(source: Source, folder: Path, dtype: str | None) -> None:
    """Copy the configs, and the model's code if that is trusted.

    With a `dtype`, config.json then describes dense weights of it, or transformers would round them to the old one.
    """
    patterns = (*CONFIG_FILES, "*.py") if source.options.trust_remote_code else CONFIG_FILES
    copy_matching(source, folder, patterns)
    config = read_json(folder / "config.json")
    changed = _for_dense(config, dtype)
    if isinstance(changed.get("text_config"), dict):
        changed["text_config"] = _for_dense(changed["text_config"], dtype)
    if dtype is not None and changed != config:
        write_json(folder / "config.json", changed)


def _for_dense(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    changed = config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    return {key: value for key, value in changed.items() if key not in _QUANTIZATION_KEYS}


def copy_matching(source: Source, folder: Path, patterns: tuple[str, ...]) -> None:
    for file in source.files(patterns):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / file, folder / file)
