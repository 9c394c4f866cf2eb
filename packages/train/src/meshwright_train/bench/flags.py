"""The flags that several benchmarks have."""

from importlib.util import find_spec

import click

model_flag = click.option("--model", default="HuggingFaceTB/SmolLM2-135M", show_default=True, metavar="NAME_OR_DIR")
frameworks_flag = click.option(
    "--framework",
    "frameworks",
    type=click.Choice(["torch", "jax"]),
    multiple=True,
    default=lambda: ("torch", "jax") if find_spec("flax") else ("torch",),
    help="Default: those installed.",
)
turns_flag = click.option(
    "--take-turns",
    is_flag=True,
    help="Keep all contenders in memory at once and time them in turns, for a machine whose speed drifts.",
)
