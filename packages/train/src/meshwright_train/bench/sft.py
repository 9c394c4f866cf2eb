"""`meshwright bench sft`: the whole command, from its start to the saved adapter, beside TRL's `SFTTrainer`."""

import itertools
import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, instruct_model_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import TUNED_MALLOC, Config, prepared_config, report_header
from meshwright_train.bench.whole_process import Finished, run_python
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Chat, Notes

_CHATS_IN_A_STEP = 8
_LR = 2e-4
_LORA_RANK = 16
_FIRST_STEP = "step 1/"
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
# As TRL's documentation sets QLoRA up. A prompt and a completion make it train the reply alone.
_TRL_SCRIPT = """
import json, sys
import datasets, peft, torch, transformers, trl

model, data, dtype, rank, settings = json.loads(sys.argv[1])

class FirstStep(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}/", file=sys.stderr, flush=True)

nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
device = "cpu" if settings["use_cpu"] else 0
trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, quantization_config=nf4, device_map=device),
    args=trl.SFTConfig(**settings),
    train_dataset=datasets.load_dataset("json", data_files=data, split="train"),
    peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[FirstStep()],
)
trainer.train()
trainer.save_model()
"""
# The least padding. One chat at a time, and TRL's batches without padding, were slower.
_TUNED = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "train_sampling_strategy": "group_by_length",
    "pad_to_multiple_of": None,
}

#: Runs a variant, given its folder and the most steps. Without those it takes one epoch.
_Train = Callable[[Path, int | None], Finished]


@click.command()
@instruct_model_flag
@click.option("--data", type=Path, required=True, metavar="FILE", help="Chats that each end with their only reply.")
@frameworks_flag
@click.option("--chats", type=click.IntRange(1), default=160, show_default=True, help="Train on so many of the first.")
@click.option("--held-out", type=click.IntRange(1), default=32, show_default=True, help="Evaluate on so many more.")
@click.option("--tuned", is_flag=True, help="Also run TRL at the fastest settings that are known for it.")
@json_flag
def sft(
    model: str, data: Path, frameworks: tuple[str, ...], chats: int, held_out: int, tuned: bool, as_json: bool
) -> None:
    """Time an epoch of QLoRA (rank 16 on every linear layer), from the start to the saved adapter, beside TRL."""
    require_baselines("torch", "peft", "bitsandbytes", "trl")
    with tempfile.TemporaryDirectory() as folder:
        train_file = Path(folder, "train.jsonl")
        held_out_file = Path(folder, "held-out.jsonl")
        _write_chats(data, {train_file: chats, held_out_file: held_out})
        with prepared_config(model, frameworks, seq_len=2, nf4=True, lora=True) as config:
            variants = _variants(config, train_file, math.ceil(chats / _CHATS_IN_A_STEP), tuned=tuned)
            results: list[dict[str, Any]] = []
            for number, (name, train) in enumerate(variants.items()):
                click.echo(f"Running {name.strip()}", err=True)
                results.append({"name": name} | _measure(train, Path(folder, str(number)), held_out_file))
    for result in results:
        result["speed_ratio"] = results[0]["seconds"] / result["seconds"]
        result["memory_ratio"] = result["peak_bytes"] / results[0]["peak_bytes"]
        result["first_step_ratio"] = result["seconds_to_first_step"] / results[0]["seconds_to_first_step"]
    report = report_header(config, "peft", "bitsandbytes", "trl") | {"chats": chats, "results": results}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _write_chats(source: Path, counts: dict[Path, int]) -> None:
    """As prompts and completions, which both stacks read."""
    records = iter(Reader(Source(path=source.absolute())).records(Notes()))
    for path, count in counts.items():
        lines = []
        for chat in itertools.islice(records, count):
            if not isinstance(chat, Chat) or chat.trained_indices != [len(chat.messages) - 1]:
                raise UsageError(f"{chat.where}: the benchmark takes chats that end with their only reply.")
            lines.append(json.dumps({"prompt": chat.messages[:-1], "completion": chat.messages[-1:]}) + "\n")
        if len(lines) < count:
            raise UsageError(f"{source} has fewer than {sum(counts.values())} chats. Lower --chats or --held-out.")
        path.write_text("".join(lines), encoding="utf-8")


def _variants(config: Config, data: Path, steps: int, *, tuned: bool) -> dict[str, _Train]:
    """By name. Ours take as many packed rows at a time as make about as many steps as TRL's."""
    variants: dict[str, _Train] = {"TRL": partial(_train_with_trl, config, data, {}, {})}
    if tuned:
        variants["  at its fastest"] = partial(_train_with_trl, config, data, _TUNED, TUNED_MALLOC)
    preview = ["-m", "meshwright", "data", "--model", config["model"], "--data", str(data), "--json"]
    rows = len(json.loads(run_python(preview, Path(config["scratch"]), _OFFLINE).stdout))
    for framework in config["frameworks"]:
        settings = {"framework": framework, "data.batch_size": max(1, round(rows / steps))}
        variants[f"meshwright, {framework}"] = partial(_train_with_meshwright, config, data, settings)
    return variants


def _train_with_trl(
    config: Config, data: Path, tuning: dict[str, Any], environment: dict[str, str], out: Path, steps: int | None
) -> Finished:
    settings = {
        "output_dir": str(out / "model"),
        "per_device_train_batch_size": _CHATS_IN_A_STEP,
        "gradient_checkpointing": False,
        "bf16": config["dtype"] == "bfloat16",
        "use_cpu": not config["has_gpu"],
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "num_train_epochs": 1,
        "max_steps": steps or -1,
        "save_strategy": "no",
    }
    arguments = json.dumps([config["model"], str(data), config["dtype"], _LORA_RANK, settings | tuning])
    return run_python(["-c", _TRL_SCRIPT, arguments], out.parent, _OFFLINE | environment, _FIRST_STEP)


def _train_with_meshwright(config: Config, data: Path, own: dict[str, Any], out: Path, steps: int | None) -> Finished:
    settings = own | {"quant.name": "nf4", "lora.rank": _LORA_RANK, "optimizer.lr": _LR, "schedule.name": "constant"}
    settings |= {"train.steps": steps} if steps else {"train.epochs": 1}
    flags = ["--model", config["model"], "--data", str(data), "--out", str(out), *_as_flags(settings)]
    return run_python(["-m", "meshwright", "train", *flags], out.parent, _OFFLINE, _FIRST_STEP)


def _as_flags(settings: dict[str, Any]) -> list[str]:
    return [flag for key, value in settings.items() for flag in ("--set", f"{key}={value}")]


def _measure(train: _Train, folder: Path, held_out: Path) -> dict[str, Any]:
    """An epoch with empty caches, and then one step with full ones. One judge evaluates every adapter, in f32."""
    epoch = train(folder / "epoch", None)
    again = train(folder / "step", 1)
    flags = ["--model", str(folder / "epoch/model"), "--data", str(held_out), "--json"]
    flags += _as_flags({"quant.name": "nf4", "precision.name": "32-true"})
    evaluation = json.loads(run_python(["-m", "meshwright", "eval", *flags], folder, _OFFLINE).stdout)
    return {
        "seconds": epoch.seconds,
        "peak_bytes": epoch.peak_bytes,
        "seconds_to_first_step": again.seconds_to_marker,
        "held_out_loss": evaluation["loss"],
    }


def _print(report: dict[str, Any]) -> None:
    table = Table("", box=None, pad_edge=False)
    for heading in ("seconds", "x peer's speed", "peak MB", "x peer", "first step, again", "x peer", "held-out loss"):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        table.add_row(
            result["name"],
            f"{result['seconds']:,.1f}",
            f"{result['speed_ratio']:.2f}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            f"{result['seconds_to_first_step']:.1f} s",
            f"{result['first_step_ratio']:.2f}",
            f"{result['held_out_loss']:.4f}",
        )
    console = Console(highlight=False, markup=False, width=130)
    console.print(f"{report['model']}, QLoRA on {report['chats']} chats, {report['dtype']}, {report['hardware']}")
    console.print(format_versions(report["versions"]), end="\n\n")
    console.print(table)
