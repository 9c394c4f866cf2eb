"""Row formats: the sets of columns that an example may have. Plugins add them with `meshwright_row_formats`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal

from meshwright import MeshwrightError
from meshwright.errors import PluginError
from meshwright.registry import registry

#: What an example is, which decides the objectives that can train on it.
ExampleKind = Literal["text", "preference", "labelled_answer", "labelled_text", "prompt"]
#: What messages call an example of each kind.
KIND_NAMES: dict[str, str] = {
    "text": "a text or a chat to imitate",
    "preference": "a preference pair",
    "labelled_answer": "an answer that is labelled good or bad",
    "labelled_text": "a text with a class label",
    "prompt": "a prompt",
}
#: By a prompt's column, that of its answer. A row that is only to be answered may lack it.
ANSWER_COLUMNS = {"prompt": "completion", "instruction": "output", "user": "assistant"}


class RowFormat:
    """Base class of a row format. A subclass says which columns it has, and turns them into a known format.

    Attributes:
        example: What its examples are: "text", "preference", "labelled_answer" or "labelled_text".
        required: The columns by which an example is recognised, in lower case and with underscores.
        optional: The other columns that it reads.
        spellings: For a column that has several names in files, all of them, the preferred one first.
    """

    example: ClassVar[ExampleKind] = "text"
    required: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def parse(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrite an example in another row format of the same kind, such as `prompt`, `chosen` and `rejected`.

        Args:
            columns: The example's values, by the names in `required` and `optional`.

        Raises:
            ValueError: The example is malformed. The user is shown the message, after the file's name and line.
        """
        raise NotImplementedError(f"{type(self).__name__} must define parse.")


def row_formats(example: str | None = None) -> list[RowFormat]:
    """The installed row formats of one kind, or of all. An example has the first whose required columns it has."""
    cache = registry().cache
    if "row_formats" not in cache:
        entries = sorted(registry().entries("row_formats"), key=lambda entry: -entry.description.priority)
        cache["row_formats"] = [_load(registry().unique("row_formats", entry)) for entry in entries]
    return [row_format for row_format in cache["row_formats"] if example in (None, row_format.example)]


def _load(entry: Any) -> RowFormat:
    loaded = entry.load()
    if not (isinstance(loaded, type) and issubclass(loaded, RowFormat) and loaded.required):
        raise PluginError(
            f"In the plugin {entry.plugin}, {entry.description.name} is no subclass of RowFormat with required columns."
        )
    return loaded()


def stamp() -> list[tuple[str, str]]:
    """A fingerprint for the cache key, which changes with the installed row formats and their versions."""
    return [(entry.description.name, entry.plugin.version) for entry in registry().entries("row_formats")]


def row_format_of(columns: Iterable[str]) -> RowFormat | None:
    """The row format that some columns make, with none left over.

    Args:
        columns: Names as the row formats spell them.

    >>> row_format_of(["prompt", "completion", "system"]).example, row_format_of(["prompt"])
    ('text', None)
    """
    given = set(columns)
    for row_format in row_formats():
        if set(row_format.required) <= given <= {*row_format.required, *row_format.optional}:
            return row_format
    return None


def suited_objectives(example: str) -> str:
    """A clause that names the installed objectives which train on a kind of example."""
    names = []
    for entry in registry().entries("objectives"):
        with suppress(MeshwrightError):  # A broken one must not hide the mistake that is being explained.
            if getattr(entry.load(), "example", None) == example:
                names.append(entry.description.name)
    first, *others = names
    alternatives = f" (or {', '.join(others)})" if others else ""
    return f'objective.name = "{first}"{alternatives}'
