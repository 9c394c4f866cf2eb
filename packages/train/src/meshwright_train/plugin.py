"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Choice, Command, Section

MESHWRIGHT_API = 1

# By their names in a plan: where each is, and the optional modules that it needs.
_EXTENSIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "accumulate": ("accumulators:Accumulate", ()),
    "early_stopping": ("stopping:EarlyStopping", ()),
    "evaluation": ("evaluation:Evaluator", ()),
    "log": ("log:Log", ()),
    "mlflow": ("trackers:MLflow", ("mlflow",)),
    "parameter_statistics": ("parameters:ParameterStatistics", ()),
    "plateau": ("rates:Plateau", ()),
    "plots": ("plots:Plots", ("matplotlib",)),
    "profile_summary": ("profiling:ProfileSummary", ()),
    "profiler": ("profiling:Profiler", ()),
    "progress": ("progress:ProgressBar", ()),
    "scheduler": ("rates:Scheduler", ()),
    "snapshot": ("snapshot:Snapshot", ()),
    "stop": ("stopping:Stop", ()),
    "stop_on_non_finite": ("stopping:StopOnNonFinite", ()),
    "table": ("table:Table", ()),
    "tensorboard": ("trackers:TensorBoard", ("tensorboard",)),
    "trace": ("profiling:Trace", ()),
    "utilisation": ("utilisation:Utilisation", ()),
    "wandb": ("trackers:WandB", ("wandb",)),
}


@hookimpl
def meshwright_optimizers() -> Iterator[Choice]:
    for kind in ("AdamW", "Adafactor", "Lion", "Muon", "RMSProp", "SGD"):
        yield Choice(kind.lower(), f"meshwright_train.optimizers:{kind}")


@hookimpl
def meshwright_schedules() -> Iterator[Choice]:
    for kind in ("Constant", "Linear", "Cosine", "Custom"):
        yield Choice(kind.lower(), f"meshwright_train.schedules:{kind}")
    yield Choice("wsd", "meshwright_train.schedules:WarmupStableDecay")


@hookimpl
def meshwright_extensions() -> Iterator[Choice]:
    for name, (home, requires) in _EXTENSIONS.items():
        yield Choice(name, f"meshwright_train.extensions.{home}", requires=requires)


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("data", "meshwright_train.finetune.data.options:DataOptions")
    yield Section("optimizer", "meshwright.interfaces:Optimizer", choices="optimizers", default="adamw")
    yield Section("schedule", "meshwright.interfaces:Schedule", choices="schedules", default="constant")
    yield Section("train", "meshwright_train.options:TrainOptions", affects_result=False)


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("train", "meshwright_train.finetune.commands.train:train", summary="Fine-tune a Hugging Face model.")
    yield Command(
        "eval", "meshwright_train.finetune.commands.evaluate:evaluate", summary="Measure a model's loss on a file."
    )
    yield Command(
        "generate", "meshwright_train.finetune.commands.generate:generate", summary="Print a model's answers."
    )
    yield Command(
        "data", "meshwright_train.finetune.commands.data:data", summary="Show the rows that would be trained."
    )
    yield Command(
        "plan", "meshwright_train.finetune.commands.plan:plan_command", summary="Say what fits on which devices."
    )
    yield Command("doctor", "meshwright_train.finetune.doctor:doctor", summary="Check that this machine can train.")
    yield Command(
        "export", "meshwright_train.finetune.commands.export:export", summary="Write a run or a step as a plain model."
    )
    yield Command(
        "quantize", "meshwright_train.finetune.commands.quantize:quantize", summary="Write a quantized model."
    )
    yield Command("bench formats", "meshwright_train.bench.formats:formats", summary="compare the weight formats.")
    yield Command("bench context", "meshwright_train.bench.context:context", summary="measure memory on long rows.")
    yield Command("bench generate", "meshwright_train.bench.generate:generate", summary="time decoding in NF4.")
    yield Command("bench data", "meshwright_train.bench.data:data", summary="time tokenizing as a file grows.")
    yield Command("bench loop", "meshwright_train.bench.loop:loop", summary="time the manager beside its peers.")
    yield Command("bench fsdp", "meshwright_train.bench.fsdp:fsdp", summary="time FSDP beside fully_shard by hand.")
    summary = "write a model of random weights to time."
    yield Command("bench random-model", "meshwright_train.bench.random_model:random_model", summary=summary)
    yield Command("bench finetune", "meshwright_train.bench:finetune", summary="time QLoRA beside the usual stack.")
