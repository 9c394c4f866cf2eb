"""The flags that several benchmarks have."""

from importlib.util import find_spec

import click

model_flag = click.option("--model", default="HuggingFaceTB/SmolLM2-135M", show_default=True, metavar="NAME_OR_DIR")
instruct_model_flag = click.option(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, metavar="NAME_OR_DIR"
)
frameworks_flag = click.option(
    "--framework",
    "frameworks",
    type=click.Choice(["torch", "jax"]),
    multiple=True,
    default=lambda: ("torch", "jax") if find_spec("flax") else ("torch",),
    help="Default: those installed.",
)
take_turns_flag = click.option(
    "--take-turns",
    is_flag=True,
    help="Keep Meshwright and the baselines in memory and time them in turns, for a machine whose speed drifts.",
)
load_together_flag = click.option(
    "--load-together",
    is_flag=True,
    help="Load Meshwright and the baselines at once, to save time on many cores. Their starts are then not timed.",
)
profile_flag = click.option("--profile", is_flag=True, help="Also profile each run, and list its GPU kernels by time.")
