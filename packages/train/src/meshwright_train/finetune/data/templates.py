"""Finds the chat template that `data.chat_template` names."""

from importlib.resources import files
from pathlib import Path

from meshwright import Plan, UsageError
from meshwright.files.text import read_text
from meshwright_layers.hf.files.source import Source, read_json
from meshwright_train.finetune.data.options import CHATML, is_template


def read_template(plan: Plan) -> str | None:
    """Read the chat template that takes the place of all the model's own.

    Args:
        plan: Its `data.chat_template` is Jinja text, `chatml`, a file, or a model's name or folder.

    Returns:
        The Jinja text, or None if the plan leaves the model's templates as they are.
    """
    setting: str | None = plan.data.chat_template
    if setting is None or is_template(setting):
        return setting
    if setting == CHATML:
        return files("meshwright_train.finetune.data").joinpath("chatml.jinja").read_text(encoding="utf-8")
    path = Path(setting)
    is_file = path.is_absolute() and not path.is_dir()
    text = _read_from_file(path) if is_file else _read_from_model(setting, plan)
    if text is None or not is_template(text):
        raise UsageError(
            f"data.chat_template names {setting}, which holds no Jinja template. Name a chat model, or use {CHATML}."
        )
    return text


def _read_from_model(name: str, plan: Plan) -> str | None:
    try:
        folder = Source.find(name, "main", plan.model).folder
    except UsageError as error:
        raise UsageError(
            f"data.chat_template names {name}, which is no file, and so should be a model. {error}"
        ) from error
    for file_name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        path = folder / file_name
        text = _read_from_file(path) if path.is_file() else None
        if text:
            return text
    return None


def _read_from_file(path: Path) -> str | None:
    if path.suffix != ".json":
        return read_text(path)
    template = read_json(path).get("chat_template")
    if isinstance(template, list):  # Of named templates.
        defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(defaults, {}).get("template")
    return template if isinstance(template, str) else None
