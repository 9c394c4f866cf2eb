"""What each process of `bench predict` does. All get the same token ids, and give the answers' texts."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError, start
from meshwright.runtime.seeds import generator
from meshwright_train.bench.processes import Config
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.data.records import Notes


def set_up(config: Config) -> dict[str, Any]:
    """Fetch the model, make the prompts, and describe the machine."""
    from meshwright_layers import Pretrained
    from meshwright_layers.generation import stop_tokens
    from meshwright_train.bench.torch import describe_machine
    from meshwright_train.finetune.prediction.questions import Questioner
    from meshwright_train.finetune.sources import records_to_answer

    for framework in config["frameworks"]:
        Pretrained(_plan(config, framework))  # It refuses a model that the framework does not have.
    pretrained = Pretrained(_plan(config, "torch"))
    if pretrained.plan.lora is not None or pretrained.labels is not None:
        raise UsageError("This benchmark takes a whole language model. Export an adapter with --to merged.")
    Pretrained.download(pretrained.plan)
    records = list(records_to_answer(pretrained.plan, Notes(), None))
    drawn = generator(0, "prompts to time").permutation(len(records))[: config["prompts"]]
    questioner = Questioner(pretrained, pretrained.plan, None)
    questions = [questioner.ask(records[index]) for index in drawn]
    if any(question.image_chat for question in questions):
        raise UsageError("This benchmark takes no images. Give it rows of text.")
    _questions_file(config).write_text(json.dumps(list(map(asdict, questions))))
    return describe_machine(pretrained.device) | {"stop_tokens": sorted(stop_tokens(pretrained))}


def with_meshwright(config: Config) -> dict[str, Any]:
    """As `meshwright predict` does. In JAX, the time includes compiling."""
    from meshwright_layers import Pretrained
    from meshwright_train.finetune.prediction.answering import Census, answer
    from meshwright_train.finetune.prediction.questions import Question, Questioner

    plan = _plan(config, config["role"])
    questions = [Question(**fields) for fields in json.loads(_questions_file(config).read_text())]
    with start(plan):
        keep_freed_memory(config["role"])
        pretrained = Pretrained(plan, trains=False)
        questioner = Questioner(pretrained, plan, None)
        pretrained.load()
        start_time = time.perf_counter()
        lines = list(answer(pretrained, plan, questioner, questions, Census.of(questions)))
        return {"seconds": time.perf_counter() - start_time, "answers": [line["answer"] for line in lines]}


def with_transformers(config: Config) -> dict[str, Any]:
    """In one of its batched forms, in the same dtype and on the same device."""
    from meshwright_train.bench.torch import batched_answers

    prompts = [fields["sequences"][0] for fields in json.loads(_questions_file(config).read_text())]
    return batched_answers(config, prompts)


def _plan(config: Config, framework: str) -> Plan:
    generate = {"max_new_tokens": config["max_new_tokens"], "batch_size": config["rows"]}
    return Plan(framework=framework, model={"name": config["model"]}, data={"eval": config["data"]}, generate=generate)


def _questions_file(config: Config) -> Path:
    return Path(config["scratch"], "questions.json")
