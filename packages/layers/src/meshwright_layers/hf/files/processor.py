"""The files of an image-text model's processor, which has a chat template of its own."""

from pathlib import Path

from meshwright_layers.hf.files.copying import copy_matching
from meshwright_layers.hf.files.source import PROCESSOR_FILES, Source, read_json, write_json

# Where a processor looks for its chat template before it tries the tokenizer's file, in that order.
_SETTINGS = "processor_config.json"
_LEGACY_TEMPLATE = "chat_template.json"


def copy_processor(source: Source, folder: Path) -> None:
    """Copy them into a folder that has the tokenizer already."""
    copy_matching(source, folder, PROCESSOR_FILES)
    if not (folder / "additional_chat_templates").exists():  # transformers refuses the two together.
        copy_matching(source, folder, (_LEGACY_TEMPLATE,))


def processor_template(folder: Path) -> str | None:
    """The chat template that only a processor reads, if there is one."""
    paths = [folder / name for name in (_SETTINGS, _LEGACY_TEMPLATE) if (folder / name).is_file()]
    templates = (read_json(path).get("chat_template") for path in paths)
    return next((template for template in templates if isinstance(template, str)), None)


def remove_processor_template(folder: Path) -> None:
    """Make a saved processor use the tokenizer's chat_template.jinja."""
    (folder / _LEGACY_TEMPLATE).unlink(missing_ok=True)
    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    if settings.pop("chat_template", None) is not None:
        write_json(folder / _SETTINGS, settings)
