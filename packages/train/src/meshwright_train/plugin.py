"""What this package registers: objectives, row formats, metrics, exporters, optimizers, commands and more."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Candidate, Choice, Command, Section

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

# By name in a plan: the class, inside `finetune.objectives`. A message suggests the first that suits some data.
_OBJECTIVES = {
    "sft": "imitation:SFT",
    "distill": "imitation:Distill",
    "dpo": "preference:DPO",
    "simpo": "preference:SimPO",
    "orpo": "preference:ORPO",
    "kto": "preference:KTO",
    "grpo": "online:GRPO",
    "rloo": "online:RLOO",
    "reward": "scoring:Reward",
    "classify": "scoring:Classify",
}
# By name: the class, inside `finetune.data.parsers`. An example has the first whose columns it has.
_ROW_FORMATS = {
    "openai-pair": "pairs:OpenAIPair",
    "alpaca-pair": "pairs:AlpacaPair",
    "prompt-pair": "pairs:PromptPair",
    "chat-pair": "pairs:ChatPair",
    "whole-pair": "pairs:WholePair",
    "tokens": "sft:TokenIds",
    "labelled-chat": "labelled:LabelledChat",
    "labelled-completion": "labelled:LabelledCompletion",
    "labelled-alpaca": "labelled:LabelledAlpaca",
    "chat": "sft:Messages",
    "completion": "sft:Completion",
    "alpaca": "sft:Alpaca",
    "exchange": "sft:Exchange",
    "labelled-text": "labelled:ClassifiedText",
    "text": "sft:PlainText",
}
# By name in a plan: the class, inside `finetune.metrics`, and the optional modules that it needs.
_METRICS: dict[str, tuple[str, tuple[str, ...]]] = {
    "exact_match": ("matching:ExactMatch", ()),
    "macro_f1": ("matching:MacroF1", ()),
    "final_number": ("matching:FinalNumber", ()),
    "valid_json": ("matching:ValidJson", ()),
    "rouge_l": ("overlap:RougeL", ("rouge_score",)),
    "chrf": ("overlap:ChrF", ("sacrebleu",)),
}
# By value of `export --to`: the class, inside `finetune.exporters`, and the optional modules that it needs.
_EXPORTERS: dict[str, tuple[str, tuple[str, ...]]] = {
    "merged": ("hugging_face:Merged", ()),
    "adapter": ("hugging_face:PeftAdapter", ()),
    "gguf": ("gguf:Gguf", ()),
    "gguf-adapter": ("gguf:GgufAdapter", ()),
    "onnx": ("onnx:Onnx", ("onnxscript",)),
}
# By name: the click command, inside this package, and its line in `meshwright --help`.
_COMMANDS = {
    "train": ("finetune.commands.train:train", "Fine-tune a Hugging Face model: SFT, DPO, GRPO and more."),
    "eval": ("finetune.commands.evaluate:evaluate", "Measure a model's loss and perplexity on a file."),
    "generate": ("finetune.commands.generate:generate", "Generate a model's answers to prompts."),
    "predict": ("finetune.commands.predict:predict", "Answer every row of a file, and score the answers."),
    "chat": ("finetune.commands.chat:chat", "Talk to a model in the terminal."),
    "report": ("finetune.commands.report:report", "Compare runs, in the terminal or on one page."),
    "data": ("finetune.commands.data:data", "Show the tokenized examples and their loss mask."),
    "plan": ("finetune.commands.plan:plan_command", "Estimate memory, and what fits on which devices."),
    "doctor": ("finetune.doctor:doctor", "Check that this machine can train."),
    "export": ("finetune.commands.export:export", "Export a run as a merged model, an adapter, GGUF or ONNX."),
    "push": ("finetune.commands.push:push", "Upload a result to the Hugging Face Hub."),
    "quantize": ("finetune.commands.quantize:quantize", "Write a quantized model."),
    "bench formats": ("bench.formats:formats", "compare the weight formats."),
    "bench precisions": ("bench.precisions:precisions", "time every precision and quantizer."),
    "bench sft": ("bench.sft:sft", "time the whole command beside TRL."),
    "bench context": ("bench.context:context", "measure memory on long sequences."),
    "bench generate": ("bench.generate:generate", "time decoding in NF4."),
    "bench predict": ("bench.predict:predict", "time answering a file beside transformers."),
    "bench data": ("bench.data:data", "time tokenizing as a file grows."),
    "bench loop": ("bench.loop:loop", "time the manager beside its baselines."),
    "bench fsdp": ("bench.fsdp:fsdp", "time FSDP beside fully_shard by hand."),
    "bench random-model": ("bench.random_model:random_model", "write a model of random weights to time."),
    "bench dpo": ("bench.dpo:dpo", "time DPO beside TRL."),
    "bench grpo": ("bench.grpo:grpo", "time GRPO beside TRL."),
    "bench finetune": ("bench:finetune", "time QLoRA beside transformers + peft."),
}


@hookimpl
def meshwright_objectives() -> Iterator[Choice]:
    for name, target in _OBJECTIVES.items():
        yield Choice(name, f"meshwright_train.finetune.objectives.{target}")


@hookimpl
def meshwright_row_formats() -> Iterator[Candidate]:
    for place, (name, target) in enumerate(_ROW_FORMATS.items(), 1):  # Below 0, so that other plugins' come first.
        yield Candidate(name, f"meshwright_train.finetune.data.parsers.{target}", priority=-place)


@hookimpl
def meshwright_metrics() -> Iterator[Choice]:
    for name, (target, requires) in _METRICS.items():
        yield Choice(name, f"meshwright_train.finetune.metrics.{target}", requires=requires)


@hookimpl
def meshwright_exporters() -> Iterator[Choice]:
    for name, (target, requires) in _EXPORTERS.items():
        yield Choice(name, f"meshwright_train.finetune.exporters.{target}", requires=requires)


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
    yield Section("objective", "meshwright_train.finetune.objectives:Objective", choices="objectives", default="sft")
    yield Section("optimizer", "meshwright.interfaces:Optimizer", choices="optimizers", default="adamw")
    yield Section("schedule", "meshwright.interfaces:Schedule", choices="schedules", default="constant")
    yield Section("train", "meshwright_train.options:TrainOptions", affects_result=False)
    yield Section("metrics", "meshwright_train.finetune.metrics.options:MetricsOptions", affects_result=False)


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    for name, (target, summary) in _COMMANDS.items():
        yield Command(name, f"meshwright_train.{target}", summary=summary)
