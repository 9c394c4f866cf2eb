"""`meshwright data`."""

import itertools
import json

import click

from meshwright import Plan
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_train.commands import quieten_libraries
from meshwright_train.job import Job

_SHOWN_CHARACTERS = 600


@click.command()
@plan_flags("data.train", writes=False)
@json_flag
def data(plan: Plan, as_json: bool) -> None:
    """Show the rows of the first epoch as they would be trained. No weights are loaded."""
    quieten_libraries()
    job = Job(plan.replace({"mesh": None, "sharding": None}), "train")
    rows = job.rows["train"]
    if as_json:
        for index, row in enumerate(rows.epoch(0, 1)):
            click.echo(
                ("," if index else "[") + json.dumps({key: value[0].tolist() for key, value in vars(row).items()})
            )
        click.echo("]")
        return
    documents = list(itertools.chain(*rows.rows))
    tokens, targets = sum(len(d.tokens) for d in documents), sum(int(d.trained.sum()) for d in documents)
    click.echo(f"{len(documents):,} documents in {len(rows):,} rows of {rows.seq_len} tokens")
    padding = 1 - tokens / (len(rows) * rows.seq_len)
    click.echo(f"{tokens:,} tokens, {targets:,} of them trained; {padding:.0%} of the rows is padding")
    click.echo("\nThe first document, with its trained tokens in ⟦ ⟧:")
    for trained, run in itertools.groupby(
        zip(documents[0].trained, documents[0].tokens, strict=True), key=lambda pair: pair[0]
    ):
        text = job.pretrained.tokenizer.decode([int(token) for _, token in run])
        text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        # Control characters in the data must not drive the terminal.
        text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
        click.echo(click.style(f"⟦{text}⟧", fg="green") if trained else text, nl=False)
    click.echo()
