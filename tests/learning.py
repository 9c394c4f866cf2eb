"""Held-out accuracy after real training, beside TRL's and transformers' with the same data and settings.

    python tests/learning.py dpo|classify torch|jax|peer FOLDER

FOLDER holds train.jsonl and held-out.jsonl: pairs of `prompt`, `chosen` and `rejected` texts, or `text` and `label`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
# The batch size and the constant learning rate of one epoch.
SETTINGS = {"dpo": (8, 2e-5), "classify": (16, 5e-4)}


def ours(objective, framework, folder, out):
    batch_size, lr = SETTINGS[objective]
    settings = {"objective.name": objective, "data.eval": folder / "held-out.jsonl", "data.batch_size": batch_size}
    settings |= {"lora.rank": RANK, "optimizer.lr": lr}
    command = [sys.executable, "-m", "meshwright", "train", "--json", f"--framework={framework}", f"--model={MODEL}"]
    command += [f"--data={folder / 'train.jsonl'}", f"--out={out}"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def read(folder, convert):
    from datasets import Dataset

    files = [(folder / name).read_text(encoding="utf-8") for name in ("train.jsonl", "held-out.jsonl")]
    return [Dataset.from_list([convert(json.loads(line)) for line in text.splitlines()]) for text in files]


def peer_arguments(objective, out):
    batch_size, lr = SETTINGS[objective]
    arguments = {"per_device_train_batch_size": batch_size, "learning_rate": lr, "lr_scheduler_type": "constant"}
    return arguments | {"output_dir": out, "num_train_epochs": 1, "use_cpu": True, "bf16": True, "save_strategy": "no"}


def lora(task):
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type=task)


def trl_dpo(folder, out):
    from trl import DPOConfig, DPOTrainer

    def as_messages(row):
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}

    train, held_out = read(folder, as_messages)
    config = DPOConfig(**peer_arguments("dpo", out), gradient_checkpointing=False)
    trainer = DPOTrainer(MODEL, args=config, train_dataset=train, eval_dataset=held_out, peft_config=lora("CAUSAL_LM"))
    trainer.train()
    trainer.evaluate()
    return trainer.state.log_history[-1]


def transformers_classifier(folder, out):
    import transformers
    from peft import get_peft_model
    from sklearn.metrics import accuracy_score, f1_score

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    train, held_out = read(folder, lambda row: {**tokenizer(row["text"]), "name": row["label"]})
    names = sorted(set(train["name"]))
    train, held_out = (rows.map(lambda row: {"label": names.index(row["name"])}) for rows in (train, held_out))
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(names), dtype="float32"
    )

    def metrics(result):
        predicted = result.predictions.argmax(-1)
        f1 = f1_score(result.label_ids, predicted, average="macro")
        return {"accuracy": accuracy_score(result.label_ids, predicted), "macro_f1": f1}

    trainer = transformers.Trainer(
        get_peft_model(model, lora("SEQ_CLS")),
        transformers.TrainingArguments(**peer_arguments("classify", out)),
        train_dataset=train,
        processing_class=tokenizer,
        compute_metrics=metrics,
    )
    trainer.train()
    return trainer.evaluate(held_out)


if __name__ == "__main__":
    objective, trainer, folder = sys.argv[1:]
    with tempfile.TemporaryDirectory() as out:
        if trainer == "peer":
            result = {"dpo": trl_dpo, "classify": transformers_classifier}[objective](Path(folder), out)
        else:
            result = ours(objective, trainer, Path(folder), out)
    print(json.dumps(result))
