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
from meshwright_layers.generation.images import ImageOptions
from meshwright_train.finetune.data.row_formats import ANSWER_COLUMNS, RowFormat, row_format_of, row_formats

#: The name of the template that comes with the package.
CHATML = "chatml"
#: The file formats that a plan can name.
FileFormat = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npy", "uint16", "uint32"]

_MODEL_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")
_HUB_URL = re.compile(r"hf://datasets/([^/@*]+/[^/@*]+)")


def is_template(text: str) -> bool:
    """Whether a text is a Jinja template, and not a name or a path.

    Args:
        text: A value of `data.chat_template`, or a file's content.
    """
    return "{{" in text or "{%" in text


def _check_columns(columns: dict[str, str]) -> dict[str, str]:
    answers = [ANSWER_COLUMNS[column] for column in columns if column in ANSWER_COLUMNS]
    if not columns or row_format_of(columns) is not None or row_format_of([*columns, *answers]) is not None:
        return columns
    known = {column for row_format in row_formats() for column in row_format.required + row_format.optional}
    if unknown := sorted(columns.keys() - known):
        raise ValueError(f"{unknown[0]} is no part of a row. {suggest(unknown[0], known)[:-1]}")
    related = [row_format for row_format in row_formats() if columns.keys() & set(row_format.required)]
    nearest_first = sorted(related or row_formats("text"), key=lambda row_format: len(row_format.required))
    raise ValueError(f"it should have {'; or '.join(map(_describe_row_format, nearest_first))}")


def _describe_row_format(row_format: RowFormat) -> str:
    description = " and ".join(row_format.required)
    if row_format.optional:
        description += f" (with {', '.join(row_format.optional)})"
    return description


_Columns = Annotated[dict[str, Annotated[str, Field(min_length=1)]], AfterValidator(_check_columns)]


class Source(Options):
    """One of the sources in `data.train` or `data.eval`."""

    path: PlanPlace
    """A file, a folder, a glob, a URL, or `hf://datasets/OWNER/NAME`."""
    weight: float | None = Field(None, gt=0)
    """Its weight in a data mixture: its share of an epoch's tokens, relative to the other sources' weights. Without
    weights, each source is taken once."""
    columns: _Columns = Field(default_factory=dict)
    """The column mapping of this source, in the place of `data.columns`."""
    format: FileFormat | None = None
    """The file format of this source, in the place of `data.format`."""
    subset: str | None = None
    """The subset (configuration) of a Hub dataset that has several."""
    split: str | None = None
    """The split of a Hub dataset, such as `test` or `train[:10%]`. Absent, it is `train`."""
    revision: str | None = None
    """The revision of a Hub dataset: a branch, a tag or a commit."""

    @property
    def hub_name(self) -> str | None:
        """`OWNER/NAME`, if this is a Hub dataset."""
        match = _HUB_URL.fullmatch(str(self.path))
        return match[1] if match else None

    @model_validator(mode="after")
    def _check_hub_keys(self) -> Self:
        if self.hub_name:
            if self.format is not None:
                raise ValueError("format is not for a Hub data set, so remove it")
            return self
        for key in ("subset", "split", "revision"):
            if getattr(self, key) is not None:
                raise ValueError(f"{key} is only for a Hub data set, so remove it")
        return self


def _to_sources(value: Any) -> Any:
    """A lone path stays a path. Anything else becomes a tuple of sources."""
    if isinstance(value, str | Path):
        return to_place(value)
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError("it should name at least one source")
    tables = (item if isinstance(item, Source | Mapping) else {"path": item} for item in items)
    try:
        sources = tuple(map(Source.model_validate, tables))
    except ValidationError as error:
        reason = str(explain(error, Source))[:-1].replace("The plan", "the table")
        raise ValueError(f"in a source, {reason}") from None
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("either all of its sources have a weight, or none")
    return sources


_Sources = Annotated[
    Path | str | tuple[Source, ...],
    BeforeValidator(_to_sources, json_schema_input_type=str | Source | list[str | Source]),
]


class DataOptions(Options):
    """The training and evaluation data, and how they are tokenized, packed into sequences and batched."""

    alternatives = (("eval", "held_out"),)
    # The keys that only say where the tokens come from may change on a resume, since the tokens are compared.

    train: _Sources | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The training data: a file, a folder, a glob, a URL or a Hub dataset. A list of those is a mixture, in which each
    may be a source's table."""
    eval: _Sources | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The evaluation (validation) data, which are held out. They are given in the same way as `data.train`."""
    held_out: float | None = Field(None, gt=0, lt=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The validation split: the fraction of `data.train` that is held out, to serve as `data.eval`."""
    columns: _Columns = Field(default_factory=dict, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The column mapping: which of the files' columns hold the prompt, the completion and so on, such as
    `{ prompt = "question", completion = "answer" }`. Absent, the row format is recognised by the columns' names."""
    format: FileFormat | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The file format. Absent, the files' names say it."""
    seq_len: int | None = Field(None, ge=2, le=2**24)
    """The sequence length: tokens in one packed or padded sequence. Absent, it is 512, doubled up to 4,096 until it
    holds nine in ten examples."""
    longest: int | None = Field(None, ge=2, le=2**24)
    """The maximum length of an example. One that is longer than `seq_len` gets a sequence of its own, and is truncated
    only at this length. Absent, it is the model's context length, or `seq_len` if that is set."""
    batch_size: int = Field(8, gt=0)
    """The global batch size: sequences in one optimizer step, over all devices, or examples for an objective that
    trains on pairs, labels or prompts. If they do not fit at once, gradient accumulation splits them into
    micro-batches. An epoch's last batch may be smaller."""
    micro_batch_size: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The micro-batch size per device: the most sequences that it computes at a time. Gradient accumulation makes up
    the global batch, so this does not change the result. Absent, it is about 1,024 tokens' worth on a CPU, and 4,096
    elsewhere, or as many as fit. Pairs and labelled examples are packed into so many times `seq_len` tokens."""
    pack: bool = True
    """Sequence packing: let several documents share a sequence. Data with images are not packed."""
    shuffle: bool = True
    """Shuffle the sequences in each epoch, and pack the documents in a seeded order."""
    chat_template: str | None = Field(None, min_length=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The chat template: `chatml`, the name or folder of a model that has one, Jinja text, or a file of it. It replaces
    all of the model's own. Absent, it is the tokenizer's."""
    template_variables: dict[str, JsonValue] = Field(default_factory=dict, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Keyword arguments of the chat template, as in `{ enable_thinking = false }`. An example's `chat_template_kwargs`
    override them."""
    chat: bool | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Whether the chat template is applied to a prompt-completion or Alpaca example, which is otherwise plain text.
    Absent, it is applied if there is one and the prompt has not been through it."""
    image_options: ImageOptions = Field(default_factory=dict)
    """Keyword arguments of the model's image processor, such as `{ do_image_splitting = false }` or a `size`. They
    decide how many tokens an image takes. Absent, they are those that the model was tuned with, if any."""
    processes: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """How many processes tokenize a large source. Absent, one for each core, up to 16."""

    def sources(self, key: str) -> list[Source]:
        """The sources under a key, with the section's columns and format where they have none of their own.

        Args:
            key: "train" or "eval".
        """
        setting = getattr(self, key) or ()
        sources = setting if isinstance(setting, tuple) else [Source(path=setting)]
        return [self._with_defaults(source) for source in sources]

    def _with_defaults(self, source: Source) -> Source:
        defaults = {"columns": source.columns or self.columns, "format": source.format or self.format}
        return source.model_copy(update=defaults)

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
        path = locate(value)
        return str(value) if may_be_model and not path.exists() else str(path)
