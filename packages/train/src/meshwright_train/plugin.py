"""The optimizers, schedules, extensions, plan sections and commands that this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Choice, Command, Section

MESHWRIGHT_API = 1

# By name in a plan: the class, inside `extensions`, and the optional modules that it needs.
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

# By name: the click command, inside this package, and its line in `meshwright --help`.
_COMMANDS = {
    "train": ("finetune.commands.train:train", "Fine-tune a Hugging Face model: SFT, LoRA, QLoRA."),
    "eval": ("finetune.commands.evaluate:evaluate", "Measure a model's loss and perplexity on a file."),
    "generate": ("finetune.commands.generate:generate", "Generate a model's answers to prompts."),
    "data": ("finetune.commands.data:data", "Show the tokenized examples and their loss mask."),
    "plan": ("finetune.commands.plan:plan_command", "Estimate memory, and what fits on which devices."),
    "doctor": ("finetune.doctor:doctor", "Check that this machine can train."),
    "export": ("finetune.commands.export:export", "Export a run as a merged model, an adapter or ONNX."),
    "quantize": ("finetune.commands.quantize:quantize", "Write a quantized model."),
    "bench formats": ("bench.formats:formats", "compare the weight formats."),
    "bench context": ("bench.context:context", "measure memory on long sequences."),
    "bench generate": ("bench.generate:generate", "time decoding in NF4."),
    "bench data": ("bench.data:data", "time tokenizing as a file grows."),
    "bench loop": ("bench.loop:loop", "time the manager beside its baselines."),
    "bench fsdp": ("bench.fsdp:fsdp", "time FSDP beside fully_shard by hand."),
    "bench random-model": ("bench.random_model:random_model", "write a model of random weights to time."),
    "bench finetune": ("bench:finetune", "time QLoRA beside transformers + peft."),
}


@hookimpl
def meshwright_optimizers() -> Iterator[Choice]:
    for class_name in ("AdamW", "Adafactor", "Lion", "Muon", "RMSProp", "SGD"):
        yield Choice(class_name.lower(), f"meshwright_train.optimizers:{class_name}")


@hookimpl
def meshwright_schedules() -> Iterator[Choice]:
    for class_name in ("Constant", "Linear", "Cosine", "Custom"):
        yield Choice(class_name.lower(), f"meshwright_train.schedules:{class_name}")
    yield Choice("wsd", "meshwright_train.schedules:WarmupStableDecay")


@hookimpl
def meshwright_extensions() -> Iterator[Choice]:
    for name, (target, requires) in _EXTENSIONS.items():
        yield Choice(name, f"meshwright_train.extensions.{target}", requires=requires)


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("data", "meshwright_train.finetune.data.options:DataOptions")
    yield Section("optimizer", "meshwright.interfaces:Optimizer", choices="optimizers", default="adamw")
    yield Section("schedule", "meshwright.interfaces:Schedule", choices="schedules", default="constant")
    yield Section("train", "meshwright_train.options:TrainOptions", affects_result=False)


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    for name, (target, summary) in _COMMANDS.items():
        yield Command(name, f"meshwright_train.{target}", summary=summary)
