"""What each process of `bench dpo` does. All train on one file, in TRL's row format, and in its order."""

import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError, start
from meshwright_train.bench.processes import Config
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Answers, Chat, Notes

_LORA_RANK = 16
_LR = 1e-5


def set_up(config: Config) -> dict[str, Any]:
    """Fetch the model, rewrite the pairs, and describe the machine."""
    from meshwright_layers import Pretrained
    from meshwright_train.bench.torch import describe_machine

    records = Reader(Source(path=Path(config["data"])), example="preference").records(Notes())
    pairs = (record for record in records if isinstance(record, Answers))
    with _pairs_file(config).open("w", encoding="utf-8") as file:
        for pair in itertools.islice(pairs, config["pairs"]):
            file.write(json.dumps(_as_messages(pair)) + "\n")
    for framework in config["frameworks"]:
        pretrained = Pretrained(_plan(config, framework))  # It refuses a model that the framework does not have.
    Pretrained.download(pretrained.plan)
    return describe_machine(Pretrained(_plan(config, "torch")).device)


def train_with_meshwright(config: Config) -> dict[str, Any]:
    """As `meshwright train` does. The time includes loading the weights, and in JAX compiling."""
    from meshwright_train.finetune import loading
    from meshwright_train.finetune.engine import Engine
    from meshwright_train.finetune.job import Job
    from meshwright_train.finetune.reference import ReferenceLogProbs
    from meshwright_train.finetune.stepping import planned_steps
    from meshwright_train.finetune.training import trainer_for

    plan = _plan(config, config["role"])
    losses = []
    with start(plan):
        keep_freed_memory(config["role"])
        job = Job(plan, "train", chosen={})
        pairs = job.rows["train"]
        start_time = time.perf_counter()
        model, task = loading.load(job, ReferenceLogProbs({}), planned_steps(job.plan, pairs))
        engine = Engine.create(model, job.plan, job.open_keys, task)
        trainer_for(engine, pairs, None, None, lambda manager: losses.append(manager.values.only("loss"))).run()
        seconds = time.perf_counter() - start_time
    return {"pairs": len(pairs), "seconds": seconds, "mean_loss": statistics.mean(each["loss"] for each in losses)}


def train_with_trl(config: Config) -> dict[str, Any]:
    """With its defaults, on a base in the matmuls' dtype. The time is that of `train` alone."""
    from importlib import import_module

    import peft

    trl = import_module("trl")
    datasets = import_module("datasets")
    settings = {"per_device_train_batch_size": config["rows"]}
    if config.get("tuned"):
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": config["rows"]}
        settings["gradient_checkpointing"] = False
    arguments = trl.DPOConfig(
        config["scratch"],
        model_init_kwargs={"dtype": config["dtype"]},
        bf16=config["dtype"] == "bfloat16",
        use_cpu=not config["has_gpu"],
        max_length=config["seq_len"],
        learning_rate=_LR,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        **settings,
    )
    rows = list(map(json.loads, _pairs_file(config).read_text(encoding="utf-8").splitlines()))
    lora = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.DPOTrainer(
        config["model"], args=arguments, train_dataset=datasets.Dataset.from_list(rows), peft_config=lora
    )
    start_time = time.perf_counter()
    mean_loss = trainer.train().training_loss
    return {"pairs": len(trainer.train_dataset), "seconds": time.perf_counter() - start_time, "mean_loss": mean_loss}


def _plan(config: Config, framework: str) -> Plan:
    return Plan(
        framework=framework,
        model={"name": config["model"]},
        objective={"name": "dpo"},
        lora={"rank": _LORA_RANK},
        optimizer={"lr": _LR},
        data={
            "train": _pairs_file(config),
            "batch_size": config["rows"],
            "longest": config["seq_len"],
            "shuffle": False,
        },
    )


def _pairs_file(config: Config) -> Path:
    return Path(config["scratch"], "pairs.jsonl")


def _as_messages(pair: Answers) -> dict[str, Any]:
    chosen, rejected = pair.answers
    if not (isinstance(chosen, Chat) and isinstance(rejected, Chat) and chosen.trained_indices):
        raise UsageError(f"{pair.where}: the benchmark takes pairs of a prompt and two replies.")
    prompt_length = chosen.trained_indices[0]
    return {
        "prompt": chosen.messages[:prompt_length],
        "chosen": chosen.messages[prompt_length:],
        "rejected": rejected.messages[prompt_length:],
    }
