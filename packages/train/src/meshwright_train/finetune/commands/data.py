"""`meshwright data`."""

import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.data.dataset import Dataset
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.records import inert
from meshwright_train.finetune.job import Job

_SHOWN_CHARACTERS = 600
_SHOWN_DOCUMENTS = 3
_BAR = 40


@click.command()
@plan_flags("data.train", uses_out=False)
@click.option("--samples", type=click.IntRange(0), metavar="N", help=f"Documents to show. Default: {_SHOWN_DOCUMENTS}.")
@json_flag
def data(plan: Plan, samples: int | None, as_json: bool) -> None:
    """Show what would be trained: samples, lengths, and what is cut or dropped. No weights are loaded."""
    if as_json and samples is not None:
        raise UsageError("--json prints every row of the first epoch. Remove --samples.")
    quieten_libraries()
    job = Job(plan.replace({"mesh": None, "sharding": None}), "train")
    dataset = job.data["train"]
    if as_json:
        for index, row in enumerate(dataset.rows.epoch(0, 1)):
            values = {key: value[0].tolist() for key, value in vars(row).items()}
            click.echo(("," if index else "[") + json.dumps(values))
        click.echo("]")
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    _show_samples(console, dataset, job.pretrained.tokenizer, _SHOWN_DOCUMENTS if samples is None else samples)
    _show_lengths(console, dataset)
    _show_sources(console, dataset)


def _show_samples(console: Console, dataset: Dataset, tokenizer: Any, count: int) -> None:
    """The first document of rows at even distances."""
    rows = dataset.rows.rows
    count = min(count, sum(len(rows[index]) for index in range(min(count, len(rows)))))
    per_row = range(len(rows)) if count > len(rows) else (len(rows) * index // count for index in range(count))
    documents = itertools.chain.from_iterable(rows[index][: None if count > len(rows) else 1] for index in per_row)
    for number, document in enumerate(itertools.islice(documents, count), 1):
        heading = f"Sample {number}: {len(document.tokens):,} tokens, of which the {document.trained.sum():,} in ⟦ ⟧"
        console.print(f"{heading} are trained", style="bold")
        console.print(_coloured(document, tokenizer), end="\n\n")


def _coloured(document: Document, tokenizer: Any) -> Text:
    shown = Text()
    for trained, run in itertools.groupby(
        zip(document.trained, document.tokens, strict=True), key=lambda pair: pair[0]
    ):
        text = tokenizer.decode([int(token) for _, token in run], clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS * 2 // 3]} … {text[-_SHOWN_CHARACTERS // 3 :]}"
        shown.append(f"⟦{inert(text)}⟧" if trained else inert(text), "green" if trained else "dim")
    return shown


def _show_lengths(console: Console, dataset: Dataset) -> None:
    found = sum((Counter(dict(tally.lengths)) for tally in dataset.tallies), Counter[int]())
    lengths, counts = np.array(sorted(found.items())).T
    median, most = (lengths[np.searchsorted(counts.cumsum(), share * counts.sum())] for share in (0.5, 0.99))
    figures = f"least {lengths[0]:,}, median {median:,}, 99% up to {most:,}, most {lengths[-1]:,}"
    console.print(f"Tokens in a document, before it is cut or split: {figures}", style="bold")
    seq_len = dataset.rows.seq_len
    bins = Counter[int]()
    for length, count in found.items():  # The bins double, and one ends at the length of a row.
        bins[int(np.ceil(np.log2(max(length, 1) / seq_len)))] += count
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for power, count in sorted(bins.items()):
        bar = Text("█" * round(_BAR * count / max(bins.values())) or "▏", "yellow" if power > 0 else "cyan")
        table.add_row(f"up to {int(seq_len * 2.0**power):,}", f"{count:,}", bar)
    console.print(table)


def _show_sources(console: Console, dataset: Dataset) -> None:
    rows = dataset.rows
    total = sum(tally.tokens * tally.repeats for tally in dataset.tallies)
    for tally in dataset.tallies:
        console.print(f"\n{inert(tally.name)}", style="bold")
        share = f", {tally.tokens * tally.repeats / total:.1%} of an epoch" * (len(dataset.tallies) > 1)
        repeats = f", taken {tally.repeats:.2f} times" * (round(tally.repeats, 2) > 1)
        console.print(f"  read     {tally.records:,}")
        console.print(f"  kept     {tally.documents:,} documents with {tally.tokens:,} tokens{repeats}{share}")
        if tally.held_out:
            console.print(f"  held out {tally.held_out:,} documents")
        lost = f", by {tally.cut_tokens:,} tokens in all" * bool(tally.cut)
        for line, places in (
            (f"  cut      {tally.cut:,}{lost}", tally.first_cut),
            (f"  dropped  {tally.dropped:,}" + ", with nothing to train" * bool(tally.dropped), tally.first_dropped),
        ):
            first = "; ".join(
                place.removeprefix(f"{tally.name}, ").removeprefix(f"{Path(tally.name).parent}/") for place in places
            )
            console.print(inert(line + f" (first: {first})" * bool(places)), style="yellow" if places else None)
    padding = max(0.0, 1 - dataset.tokens / (len(rows) * rows.seq_len))
    console.print(
        f"\nAn epoch has {len(rows):,} rows of {rows.seq_len} tokens: {dataset.tokens:,} tokens, "
        f"{dataset.targets:,} of them trained, and {padding:.0%} padding.",
        style="bold",
    )
