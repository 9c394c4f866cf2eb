"""Finds the chat template that `data.chat_template` names."""

from importlib.resources import files
from pathlib import Path

from meshwright import Plan, UsageError
from meshwright.files.text import read_text
from meshwright_layers.hf.files.source import Source, read_json
from meshwright_train.finetune.data.options import CHATML, is_template


def read_template(plan: Plan) -> str | None:
    """The Jinja text that takes the place of all the model's own chat templates.

    Args:
        plan: Its `data.chat_template` is Jinja text, `chatml`, a file, or a model's name or folder.

    Returns:
        The text, or None if the plan leaves the model's templates as they are.
    """
    setting: str | None = plan.data.chat_template
    if setting is None or is_template(setting):
        return setting
    if setting == CHATML:
        return files("meshwright_train.finetune.data").joinpath("chatml.jinja").read_text(encoding="utf-8")
    path = Path(setting)
    is_file = path.is_absolute() and not path.is_dir()
    text = _in_file(path) if is_file else _of_model(setting, plan)
    if text is None or not is_template(text):
        raise UsageError(
            f"data.chat_template names {setting}, which holds no Jinja template. Name a chat model, or use {CHATML}."
        )
    return text


def _of_model(name: str, plan: Plan) -> str | None:
    try:
        folder = Source.find(name, "main", plan.model).folder
    except UsageError as error:
        raise UsageError(
            f"data.chat_template names {name}, which is no file, and so should be a model. {error}"
        ) from error
    paths = (folder / file for file in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (_in_file(path) for path in paths if path.is_file())), None)


def _in_file(path: Path) -> str | None:
    if path.suffix != ".json":
        return read_text(path)
    found = read_json(path).get("chat_template")
    if isinstance(found, list):
        named = (each for each in found if isinstance(each, dict))
        found = next((each.get("template") for each in named if each.get("name") == "default"), None)
    return found if isinstance(found, str) else None
