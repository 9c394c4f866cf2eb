"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.files.text import read_text
from meshwright_layers.hf.files.hub import fetch_file, fetch_matching
from meshwright_layers.options import ModelOptions

__all__ = ["Source", "read_json"]

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
)
CONFIG_FILES = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    """A model's small files. `commit` is None for a local folder."""

    name: str
    commit: str | None
    folder: Path
    options: ModelOptions

    @classmethod
    def find(cls, name: str, revision: str, options: ModelOptions) -> "Source":
        if Path(name).is_absolute():
            if not Path(name).is_dir():
                raise UsageError(f"The model folder {name} does not exist. Name a folder, or a model on the Hub.")
            if revision != "main":
                raise UsageError(f'model.revision = "{revision}" cannot apply to the folder {name}. Remove the key.')
            return cls(name, None, Path(name), options)
        patterns = [*TOKENIZER_FILES, *CONFIG_FILES, INDEX, "adapter_config.json", "meshwright.json"]
        folder = fetch_matching(name, revision, patterns, options)
        return cls(name, folder.name, folder, options)

    def fetch(self, file: str) -> Path | None:
        """The path of one of the model's files, or None if it has no such file."""
        if (self.folder / file).is_file():
            return self.folder / file
        return None if self.commit is None else fetch_file(self.name, self.commit, file, self.options)

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if (self.folder / INDEX).is_file() and not (self.folder / WEIGHTS).is_file():
            weight_map = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
                raise UsageError(f"{self.folder / INDEX} should map each tensor to a file beside it. Fetch it again.")
            names = sorted(set(weight_map.values()))
        paths = []
        for name in names:
            if (path := self.fetch(name)) is None:
                raise UsageError(
                    f"{self.name} has no {name}. Weights are read only from safetensors files, never from "
                    "pickles; transformers' save_pretrained writes them."
                )
            paths.append(path)
        return paths

    def files(self, patterns: tuple[str, ...]) -> list[Path]:
        """The small files that match, relative to the folder."""
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        found = [path.relative_to(self.folder) for path in sorted(paths) if path.is_file()]
        return [path for path in found if any(fnmatch(path.as_posix(), pattern) for pattern in patterns)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). Restore the file.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} should hold a JSON object. Restore the file.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
