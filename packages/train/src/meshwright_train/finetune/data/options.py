"""The plan's section [data]."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from meshwright.errors import suggest
from meshwright.options import MAY_CHANGE_ON_RESUME, Options, PlanPlace, explain, locate, to_place
from meshwright_train.finetune.data.columns import FORMS, form_with

#: The name of the template that comes with the package.
CHATML = "chatml"
_MODEL_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npy", "uint16", "uint32"]
_HUB = re.compile(r"hf://datasets/([^/@*]+/[^/@*]+)")


def _check_columns(columns: dict[str, str]) -> dict[str, str]:
    if columns and form_with(columns) is None:
        known = {part for needs, may in FORMS.values() for part in needs + may}
        if unknown := sorted(columns.keys() - known):
            raise ValueError(f"{unknown[0]} is no part of a row. {suggest(unknown[0], known)[:-1]}")
        forms = (" and ".join(needs) + f" (with {', '.join(may)})" * bool(may) for needs, may in FORMS.values())
        raise ValueError(f"it should have {'; or '.join(forms)}")
    return columns


_Columns = Annotated[dict[str, Annotated[str, Field(min_length=1)]], AfterValidator(_check_columns)]


class Source(Options):
    """One of the sources in `data.train` or `data.eval`."""

    path: PlanPlace
    """A file, a folder, a glob, a URL, or `hf://datasets/OWNER/NAME`."""
    weight: float | None = Field(None, gt=0)
    """Its share of an epoch's tokens, relative to the other sources' weights. Without weights, each is taken once."""
    columns: _Columns = Field(default_factory=dict)
    """In the place of `data.columns`."""
    format: Format | None = None
    """In the place of `data.format`."""
    subset: str | None = None
    """Of a Hub data set that has several."""
    split: str | None = None
    """Of a Hub data set, such as `test` or `train[:10%]`. Absent, it is `train`."""
    revision: str | None = None
    """Of a Hub data set: a branch, a tag or a commit."""

    @property
    def hub_name(self) -> str | None:
        found = _HUB.fullmatch(str(self.path))
        return found[1] if found else None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        for key in ("format",) if self.hub_name else ("subset", "split", "revision"):
            if getattr(self, key) is not None:
                raise ValueError(f"{key} is {'not' if self.hub_name else 'only'} for a Hub data set, so remove it")
        return self


def _to_sources(value: Any) -> Any:
    """A lone path stays one."""
    if isinstance(value, str | Path):
        return to_place(value)
    if not (items := value if isinstance(value, list | tuple) else [value]):
        raise ValueError("it should name at least one source")
    tables = (item if isinstance(item, Source | Mapping) else {"path": item} for item in items)
    try:
        sources = tuple(map(Source.model_validate, tables))
    except ValidationError as error:
        raise ValueError(f"in a source, {str(explain(error, Source))[:-1]}".replace("The plan", "the table")) from None
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("either all of its sources have a weight, or none")
    return sources


_Sources = Annotated[
    Path | str | tuple[Source, ...],
    BeforeValidator(_to_sources, json_schema_input_type=str | Source | list[str | Source]),
]


class DataOptions(Options):
    """What is trained, and how it is put into rows and batches."""

    alternatives = (("eval", "held_out"),)
    # The keys that only say where the tokens come from may change on a resume, since the tokens are compared.

    train: _Sources | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A file, a folder, a glob, a URL or a Hub data set; or a list of those, in which each may be a source's table."""
    eval: _Sources | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Held-out data, given in the same way."""
    held_out: float | None = Field(None, gt=0, lt=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The share of `data.train` that is split off, to serve as `data.eval`."""
    columns: _Columns = Field(default_factory=dict, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Which column is which part of a row, such as `{ prompt = "question", completion = "answer" }`. Absent, they are
    recognised by their names."""
    format: Format | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The files' format. Absent, their names say it."""
    seq_len: int | None = Field(None, ge=2, le=2**24)
    """Tokens in a row. Absent, it is 512, doubled up to 4,096 until it holds nine in ten examples."""
    longest: int | None = Field(None, ge=2, le=2**24)
    """An example that is longer than a row gets one of its own, and is cut only at this length. Absent, it is the
    model's context, or `seq_len` if that is set."""
    batch_size: int = Field(8, gt=0)
    """Rows in an optimizer step, over all devices. An epoch's last step may have fewer."""
    micro_batch_size: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The most rows that a device computes at a time, which does not change the result. Absent, it is about 1,024
    tokens' worth on a CPU, and 4,096 elsewhere, or as many as fit."""
    pack: bool = True
    """Let documents share a row."""
    shuffle: bool = True
    """Pack in a seeded order, and shuffle the rows in each epoch."""
    chat_template: str | None = Field(None, min_length=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """`chatml`, the name or folder of a model that has one, Jinja text, or a file of it. It replaces all of the model's
    own. Absent, it is the tokenizer's."""
    template_variables: dict[str, JsonValue] = Field(default_factory=dict, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Given to the chat template, as in `{ enable_thinking = false }`. A row's `chat_template_kwargs` override them."""
    chat: bool | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Whether a prompt with its completion, or an Alpaca row, is a chat or plain text. Absent, it is a chat if there
    is a chat template and the prompt has not been through it."""
    processes: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """How many processes tokenize a large source. Absent, one for each core, up to 16."""

    def sources(self, key: str) -> list[Source]:
        """Of "train" or "eval", with the section's columns and format where they have none."""
        given = getattr(self, key) or ()
        return [
            each.model_copy(update={"columns": each.columns or self.columns, "format": each.format or self.format})
            for each in (given if isinstance(given, tuple) else [Source(path=given)])
        ]

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if any(source.weight is not None for source in self.sources("eval")):
            raise ValueError("data.eval has weights, but every held-out row counts once. Remove them.")
        return self

    @field_validator("chat_template", mode="before")
    @classmethod
    def _locate_file(cls, value: Any) -> Any:
        """A file or a folder becomes an absolute path. Jinja text and names stay as they are."""
        if isinstance(value, Path):
            return str(locate(value))
        if not isinstance(value, str) or value in ("", CHATML) or is_template(value):
            return value
        may_be_model = _MODEL_NAME.fullmatch(value) and not value.endswith(_TEMPLATE_SUFFIXES)
        return str(value) if may_be_model and not locate(value).exists() else str(locate(value))
