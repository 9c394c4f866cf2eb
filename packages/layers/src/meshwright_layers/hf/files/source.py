"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.files.text import read_text
from meshwright_layers.hf.files.hub import fetch_file, fetch_matching, inside
from meshwright_layers.options import ModelOptions

__all__ = ["Source", "read_json"]

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
)
CONFIG_FILES = ("config.json", "generation_config.json")
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    """A model's files, in a local folder or on the Hub. The small ones are at hand, and `fetch` gets the others.

    Attributes:
        name: The model's name on the Hub, or its folder's absolute path.
        commit: Its commit on the Hub. None for a local folder.
        folder: Where its small files are.
        options: The plan's `[model]`, for the token, the cache and offline mode.
        subfolder: Where its files are in its repository on the Hub. A local one is part of `name`.
    """

    name: str
    commit: str | None
    folder: Path
    options: ModelOptions
    subfolder: str | None = None

    @classmethod
    def find(cls, name: str, revision: str, options: ModelOptions, subfolder: str | None = None) -> "Source":
        """Find a model, and download its configs and tokenizer if it is on the Hub.

        Args:
            name: A name on the Hub, or a folder's absolute path.
            revision: A branch, tag or commit on the Hub. For a folder it must be "main".
            options: The plan's `[model]`, for the token, the cache and offline mode.
            subfolder: The folder inside it that has the files.
        """
        if Path(name).is_absolute():
            name = str(Path(name, subfolder)) if subfolder else name
            if not Path(name).is_dir():
                raise UsageError(f"The model folder {name} does not exist. Name a folder, or a model on the Hub.")
            if revision != "main":
                raise UsageError(f'model.revision = "{revision}" cannot apply to the folder {name}. Remove the key.')
            return cls(name, None, Path(name), options)
        patterns = [*TOKENIZER_FILES, *CONFIG_FILES, *PROCESSOR_FILES, INDEX, "adapter_config.json", "meshwright.json"]
        snapshot = fetch_matching(name, revision, patterns, options, subfolder)
        folder = snapshot / (subfolder or "")
        if subfolder and not folder.is_dir():
            raise UsageError(f"{name} has no model in a folder {subfolder}. Check model.subfolder.")
        return cls(name, snapshot.name, folder, options, subfolder)

    def fetch(self, file: str) -> Path | None:
        """The path of one of the model's files, downloaded if need be. None if it has no such file.

        Args:
            file: Its path within the model's folder.
        """
        if (self.folder / file).is_file():
            return self.folder / file
        if self.commit is None:
            return None
        return fetch_file(self.name, self.commit, inside(self.subfolder, file), self.options)

    def weight_files(self) -> list[Path]:
        """The paths of the model's safetensors files, downloaded if need be."""
        paths = []
        for name in self._weight_file_names():
            path = self.fetch(name)
            if path is None:
                raise UsageError(
                    f"{self.name} has no {name}. Weights are read only from safetensors files, never from "
                    "pickles; transformers' save_pretrained writes them."
                )
            paths.append(path)
        return paths

    def files(self, patterns: tuple[str, ...]) -> list[Path]:
        """The files at hand that match, relative to the folder.

        Args:
            patterns: Names with wildcards, as `fnmatch` takes them.
        """
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        files = [path.relative_to(self.folder) for path in sorted(paths) if path.is_file()]
        return [file for file in files if any(fnmatch(file.as_posix(), pattern) for pattern in patterns)]

    def _weight_file_names(self) -> list[str]:
        is_sharded = (self.folder / INDEX).is_file() and not (self.folder / WEIGHTS).is_file()
        if not is_sharded:
            return [WEIGHTS]
        weight_map = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
            raise UsageError(f"{self.folder / INDEX} should map each tensor to a file beside it. Fetch it again.")
        return sorted(set(weight_map.values()))


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as config.json.

    Args:
        path: The file.

    Raises:
        UsageError: If it holds anything else.
    """
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). Restore the file.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} should hold a JSON object. Restore the file.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
