"""`meshwright data`: a preview of the tokenized training data, with its loss mask."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_layers.known_model import KnownModel, NotKnownError
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.data.batches import Epochs, PackedSequences
from meshwright_train.finetune.data.dataset import Dataset
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.example_dataset import ExampleDataset
from meshwright_train.finetune.data.examples import Examples, prompt_length
from meshwright_train.finetune.data.records import escape_controls
from meshwright_train.finetune.job import Job
from meshwright_train.finetune.online.prompts import Prompt, Prompts

_Decode = Callable[[list[int]], str]

_SHOWN_CHARACTERS = 600
_SHOWN_DOCUMENTS = 3
# Of the commonest, and of the rarest.
_SHOWN_LABELS = 3
_BAR_WIDTH = 40
# A special token, several times in a row, as an image has it.
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]+>|\[\w+\])\1{2,}")


@click.command()
@plan_flags("data.train", uses_out=False)
@click.option("--samples", type=click.IntRange(0), metavar="N", help=f"Documents to show. Default: {_SHOWN_DOCUMENTS}.")
@json_flag
def data(plan: Plan, samples: int | None, as_json: bool) -> None:
    """Show what would be trained: samples with their loss mask, lengths, packing, and what is truncated or dropped.

    No weights are loaded.
    """
    if as_json and samples is not None:
        raise UsageError("--json prints every row of the first epoch. Remove --samples.")
    quieten_libraries()
    closing = click.get_current_context().with_resource(ExitStack())
    job, decode = _open_job(plan.replace({"mesh": None, "sharding": None}), closing)
    dataset = job.datasets["train"]
    rows = dataset.sequences
    if as_json:
        _print_json(_as_json(rows))
        return

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    count = _SHOWN_DOCUMENTS if samples is None else samples
    if isinstance(rows, Prompts):
        _show_prompts(console, rows, decode, count)
    elif isinstance(dataset, ExampleDataset):
        _show_examples(console, dataset, decode, count)
    else:
        assert isinstance(rows, PackedSequences)
        _show_samples(console, rows, decode, count)
    _show_lengths(console, dataset, job.plan.data.seq_len)
    _show_sources(console, dataset)
    _show_epoch(console, dataset, job.plan.data.seq_len)


def _open_job(plan: Plan, closing: ExitStack) -> tuple[Job, _Decode]:
    """A model that this command has seen before is not built again."""
    known = KnownModel.find(plan, closing)
    try:
        job = Job(plan, "train", known=known)
    except NotKnownError:
        closing.close()
        job = Job(plan, "train")
    if isinstance(job.pretrained, KnownModel):
        return job, job.pretrained.decode
    KnownModel.store(plan, job.pretrained)
    return job, partial(job.pretrained.tokenizer.decode, clean_up_tokenization_spaces=False)


def _print_json(items: Iterable[dict[str, Any]]) -> None:
    """A list, printed an item at a time."""
    for index, item in enumerate(items):
        separator = "," if index else "["
        click.echo(separator + json.dumps(item))
    click.echo("]")


def _as_json(rows: Epochs[Any]) -> Iterator[dict[str, Any]]:
    if isinstance(rows, Prompts):
        return map(_prompt_as_json, itertools.chain.from_iterable(rows.epoch(0, 1)))
    return _examples_as_json(rows) if isinstance(rows, Examples) else _sequences_as_json(rows)


def _prompt_as_json(prompt: Prompt) -> dict[str, Any]:
    (item,) = _sequences_as_json(PackedSequences([[_untrained(prompt.tokens)]], len(prompt.tokens), 0, None))
    return item | {"columns": prompt.columns}


def _untrained(tokens: Array) -> Document:
    return Document(tokens, np.zeros(len(tokens), bool))


def _sequences_as_json(rows: Epochs[Any]) -> Iterator[dict[str, Any]]:
    for batch in rows.epoch(0, 1):
        item = {name: getattr(batch, name)[0].tolist() for name in ("input_ids", "labels", "segment_ids")}
        if batch.images is not None:
            item["images"] = [{"path": image.path or None, "digest": image.digest} for image in batch.images[0].images]
        yield item


def _examples_as_json(rows: Examples) -> Iterator[dict[str, Any]]:
    """Each example as one sequence of its documents, with the answer that each is of, and the label's number."""
    for batch in rows.epoch(0, 1):
        (example,) = batch.examples
        (item,) = _sequences_as_json(PackedSequences([example.documents], example.token_count, 0, None))
        item["answers"] = [index for index, documents in enumerate(example.answers) for _ in documents]
        yield item if example.label < 0 else item | {"label": example.label}


def _show_samples(console: Console, rows: PackedSequences, decode: _Decode, count: int) -> None:
    for number, document in enumerate(_sample_documents(rows, count), 1):
        heading = f"Sample {number}: {len(document.tokens):,} tokens, of which the {document.loss_mask.sum():,} in ⟦ ⟧"
        console.print(f"{heading} are trained", style="bold")
        if document.images is not None:
            names = (image.path or "embedded in the data" for image in document.images.images)
            console.print(escape_controls(f"Images: {'; '.join(names)}"), style="cyan")
        console.print(_with_loss_mask(document, decode), end="\n\n")


def _show_prompts(console: Console, rows: Prompts, decode: _Decode, count: int) -> None:
    """Those at even distances."""
    count = min(count, len(rows))
    for number, prompt in enumerate(rows.batch([len(rows) * number // count for number in range(count)]), 1):
        console.print(f"Sample {number}: a prompt of {len(prompt.tokens):,} tokens", style="bold")
        console.print(_with_loss_mask(_untrained(prompt.tokens), decode))
        for name, value in prompt.columns.items():
            console.print(escape_controls(f"For the rewards, {name} = {value!r:.100}"), style="cyan")
        console.print()


def _show_examples(console: Console, dataset: ExampleDataset, decode: _Decode, count: int) -> None:
    """Those at even distances. A prompt that both answers of a pair begin with is shown once."""
    examples = dataset.sequences.examples
    count = min(count, len(examples))
    for number in range(count):
        example = examples[len(examples) * number // count]
        if len(example.answers) == 1:
            label = escape_controls(dataset.labels[example.label])
            console.print(f"Sample {number + 1}: {example.token_count:,} tokens, labelled {label}", style="bold")
            console.print(*(_with_loss_mask(document, decode) for document in example.documents), sep="\n", end="\n\n")
            continue

        prompt = example.documents[0].tokens[: min(map(prompt_length, example.documents))]
        if any(not np.array_equal(document.tokens[: len(prompt)], prompt) for document in example.documents):
            prompt = prompt[:0]
        console.print(f"Sample {number + 1}: a prompt of {len(prompt):,} tokens", style="bold")
        console.print(_with_loss_mask(_untrained(prompt), decode))
        for side, documents, length in zip(("Chosen", "Rejected"), example.answers, example.lengths, strict=True):
            console.print(f"{side}: the {length:,} tokens in ⟦ ⟧", style="bold")
            for document in documents:
                answer = Document(document.tokens[len(prompt) :], document.loss_mask[len(prompt) :])
                console.print(_with_loss_mask(answer, decode))
        console.print()


def _sample_documents(rows: PackedSequences, count: int) -> Iterator[Document]:
    """The first document of sequences at even distances. If there are too few sequences, the first documents of all."""
    sequences = rows.documents
    if count > len(sequences):
        documents = (document for index in range(len(sequences)) for document in sequences[index])
        return itertools.islice(documents, count)
    return (sequences[len(sequences) * number // count][0] for number in range(count))


def _with_loss_mask(document: Document, decode: _Decode) -> Text:
    """The decoded text, with the tokens that are trained in brackets and in green."""
    shown = Text()
    masked_tokens = zip(document.loss_mask, document.tokens, strict=True)
    for is_trained, span in itertools.groupby(masked_tokens, key=lambda pair: pair[0]):
        text = decode([int(token) for _, token in span])
        if document.images is not None:
            text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1]):,}", text)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS * 2 // 3]} … {text[-_SHOWN_CHARACTERS // 3 :]}"
        if is_trained:
            shown.append(f"⟦{escape_controls(text)}⟧", "green")
        else:
            shown.append(escape_controls(text), "dim")
    return shown


def _show_lengths(console: Console, dataset: Dataset, seq_len: int) -> None:
    histogram = sum((Counter(dict(tally.lengths)) for tally in dataset.tallies), Counter[int]())
    lengths, counts = np.array(sorted(histogram.items())).T

    def quantile(share: float) -> int:
        return int(lengths[np.searchsorted(counts.cumsum(), share * counts.sum())])

    figures = f"least {lengths[0]:,}, median {quantile(0.5):,}, 99% up to {quantile(0.99):,}, most {lengths[-1]:,}"
    console.print(f"Tokens in a document, before it is cut or split: {figures}", style="bold")
    console.print(_bar_chart(histogram, seq_len))


def _bar_chart(histogram: Counter[int], seq_len: int) -> Table:
    """Of the documents' lengths. The bins double, and one ends at the sequence length."""
    bins = Counter[int]()
    for length, count in histogram.items():
        power = int(np.ceil(np.log2(max(length, 1) / seq_len)))
        bins[power] += count
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for power, count in sorted(bins.items()):
        width = round(_BAR_WIDTH * count / max(bins.values()))
        bar = Text("█" * width or "▏", "yellow" if power > 0 else "cyan")
        table.add_row(f"up to {int(seq_len * 2.0**power):,}", f"{count:,}", bar)
    return table


def _show_sources(console: Console, dataset: Dataset) -> None:
    unit = "examples" if isinstance(dataset, ExampleDataset) else "documents"
    epoch_tokens = sum(tally.tokens * tally.repeats for tally in dataset.tallies)
    for corpus, tally in zip(dataset.corpora, dataset.tallies, strict=True):
        console.print(f"\n{escape_controls(tally.name)}", style="bold")
        console.print(f"  read     {tally.records:,}")
        kept = f"  kept     {tally.documents:,} {unit} with {tally.tokens:,} tokens"
        if round(tally.repeats, 2) > 1:
            kept += f", taken {tally.repeats:.2f} times"
        if len(dataset.tallies) > 1:
            kept += f", {tally.tokens * tally.repeats / epoch_tokens:.1%} of an epoch"
        console.print(kept)
        if corpus.images is not None:
            console.print(f"  images   {corpus.images.count:,}")
        if tally.held_out:
            console.print(f"  held out {tally.held_out:,} {unit}")
        cut = f"  cut      {tally.cut:,}"
        if tally.cut:
            cut += f", by {tally.cut_tokens:,} tokens in all"
        _show_with_places(console, cut, tally.first_cut, tally.name)
        if tally.dropped:
            dropped = f"  dropped  {tally.dropped:,}, with nothing to train"
            _show_with_places(console, dropped, tally.first_dropped, tally.name)
        elif not tally.equal:
            console.print("  dropped  0")
        if corpus.skipped:
            console.print(f"  empty    {corpus.skipped:,}, which are not among those read", style="yellow")
        if tally.equal:
            equal = f"  dropped  {tally.equal:,}, with two equal answers"
            _show_with_places(console, equal, tally.first_equal, tally.name)
        if tally.labels:
            console.print(escape_controls(f"  labels   {_describe_labels(tally.labels)}"))


def _describe_labels(counts: dict[str, int]) -> str:
    described = [f"{label} ({count:,})" for label, count in Counter(counts).most_common()]
    if len(described) > 2 * _SHOWN_LABELS:
        described[_SHOWN_LABELS:-_SHOWN_LABELS] = ["…"]
    return f"{len(counts):,}: {', '.join(described)}"


def _show_with_places(console: Console, line: str, places: Sequence[str], source_name: str) -> None:
    """A line about some examples, and where in their source the first of them are."""
    if not places:
        console.print(escape_controls(line))
        return
    folder = Path(source_name).parent
    short_places = (place.removeprefix(f"{source_name}, ").removeprefix(f"{folder}/") for place in places)
    console.print(escape_controls(f"{line} (first: {'; '.join(short_places)})"), style="yellow")


def _show_epoch(console: Console, dataset: Dataset, seq_len: int) -> None:
    rows = dataset.sequences
    if isinstance(dataset, ExampleDataset):
        console.print(f"\nAn epoch has {len(rows):,} examples with {dataset.tokens:,} tokens.", style="bold")
        return
    padding = max(0.0, 1 - dataset.tokens / (len(rows) * seq_len))
    console.print(
        f"\nAn epoch has {len(rows):,} rows of {seq_len} tokens: {dataset.tokens:,} tokens, "
        f"{dataset.targets:,} of them trained, and {padding:.0%} padding.",
        style="bold",
    )
