"""What each process of `bench grpo` does. All take the same prompts in the same order, and sample their own answers."""

import itertools
import json
import mmap
import statistics
import time
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError, start
from meshwright_train.bench.grpo import rewards
from meshwright_train.bench.processes import Config
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Chat, Notes

_LORA_RANK = 16
_LR = 1e-5


def set_up(config: Config) -> dict[str, Any]:
    """Fetch the model, rewrite the problems, and describe the machine."""
    from meshwright_layers import Pretrained
    from meshwright_train.bench.torch import describe_machine

    wanted = config["steps"] * config["rows"]
    records = Reader(Source(path=Path(config["data"])), example="prompt").records(Notes())
    chats = list(itertools.islice((record for record in records if isinstance(record, Chat)), wanted))
    if len(chats) < wanted:
        raise UsageError(f"{config['data']} has {len(chats)} problems, and these steps need {wanted}. Lower --steps.")
    rows = ({"prompt": chat.messages[:-1], "solution": chat.messages[-1]["content"]} for chat in chats)
    _prompts_file(config).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    for framework in config["frameworks"]:
        pretrained = Pretrained(_plan(config, framework))  # It refuses a model that the framework does not have.
    Pretrained.download(pretrained.plan)
    return describe_machine(Pretrained(_plan(config, "torch")).device)


def train_with_meshwright(config: Config) -> dict[str, Any]:
    """As `meshwright train` does. In JAX the time includes compiling. The memory includes the rewards' process."""
    from meshwright_train.finetune import loading
    from meshwright_train.finetune.engine import Engine
    from meshwright_train.finetune.job import Job
    from meshwright_train.finetune.reference import ReferenceLogProbs
    from meshwright_train.finetune.training import trainer_for

    plan = _plan(config, config["role"])
    log = []
    with start(plan):
        keep_freed_memory(config["role"])
        job = Job(plan, "train", chosen={})
        model, task = loading.load(job, ReferenceLogProbs({}), config["steps"])
        engine = Engine.create(model, job.plan, job.open_keys, task)
        trainer_for(engine, job.rows["train"], None, None, lambda manager: log.append(manager.values.scalars())).run()
        child_bytes = _resident_bytes_of_children()
    means = {key: statistics.fmean(line[key] for line in log) for key in ("answer_length", "equal_groups")}
    return {"seconds": [line["seconds"] for line in log], "child_bytes": child_bytes, **means}


def train_with_trl(config: Config) -> dict[str, Any]:
    """With its defaults, on a base in the matmuls' dtype. It samples a step's answers at once, and trains by groups."""
    from importlib import import_module

    import peft
    import transformers

    trl = import_module("trl")
    arguments = trl.GRPOConfig(
        config["scratch"],
        model_init_kwargs={"dtype": config["dtype"]},
        bf16=config["dtype"] == "bfloat16",
        use_cpu=not config["has_gpu"],
        num_generations=config["samples"],
        per_device_train_batch_size=config["samples"],
        gradient_accumulation_steps=config["rows"],
        gradient_checkpointing=not config.get("tuned"),
        max_completion_length=config["max_new_tokens"],
        learning_rate=_LR,
        lr_scheduler_type="constant",
        max_steps=config["steps"],
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
    )
    rows = list(map(json.loads, _prompts_file(config).read_text(encoding="utf-8").splitlines()))
    dataset = import_module("datasets").Dataset.from_list(rows)
    lora = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.GRPOTrainer(config["model"], rewards.right, arguments, dataset, peft_config=lora)
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    trainer.add_callback(Clock())
    trainer.train()
    log = trainer.state.log_history[: config["steps"]]
    return {
        "seconds": [end - begin for begin, end in itertools.pairwise(times)],
        "answer_length": statistics.fmean(line["completions/mean_length"] for line in log),
        "equal_groups": statistics.fmean(line["frac_reward_zero_std"] for line in log),
    }


def _plan(config: Config, framework: str) -> Plan:
    reward = f"{rewards.__file__}:{'right_and_short' if config.get('every_group') else 'right'}"
    return Plan(
        framework=framework,
        model={"name": config["model"]},
        objective={"name": "grpo", "samples": config["samples"], "rewards": [reward]},
        generate={"max_new_tokens": config["max_new_tokens"]},
        lora={"rank": _LORA_RANK},
        optimizer={"lr": _LR},
        data={"train": _prompts_file(config), "batch_size": config["rows"], "shuffle": False},
    )


def _prompts_file(config: Config) -> Path:
    return Path(config["scratch"], "prompts.jsonl")


def _resident_bytes_of_children() -> int:
    """By Linux's account. Elsewhere, 0."""
    children = (pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split())
    pages = sum(int(Path("/proc", pid, "statm").read_text().split()[1]) for pid in children)
    return pages * mmap.PAGESIZE
