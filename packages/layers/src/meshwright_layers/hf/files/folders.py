"""Writes a model's folder: whole or not at all, with the source's small files carried over."""

import shutil
from pathlib import Path

from meshwright_layers.hf.files.source import CONFIG_FILES, TOKENIZER_FILES, Source, read_json, write_json


def carry_tokenizer(source: Source | None, folder: Path, chat_template: str | None) -> None:
    if source is not None:
        _copy(source, folder, TOKENIZER_FILES)
    if chat_template is not None:
        (folder / "chat_template.json").unlink(missing_ok=True)
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        if (config := folder / "tokenizer_config.json").exists():  # Where older readers look.
            write_json(config, read_json(config) | {"chat_template": chat_template})


def carry_config(source: Source, folder: Path, dtype: str | None) -> None:
    """Copy the configs as they are, or for dense weights of a dtype: transformers would round them to the old one."""
    _copy(source, folder, (*CONFIG_FILES, *["*.py"] * source.options.trust_remote_code))
    config = read_json(folder / "config.json")
    changed = config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    changed.pop("quantization_config", None)
    if dtype is not None and changed != config:
        write_json(folder / "config.json", changed)


def _copy(source: Source, folder: Path, patterns: tuple[str, ...]) -> None:
    for file in source.files(patterns):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / file, folder / file)
