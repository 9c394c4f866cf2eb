"""Each objective, through the command, against TRL's or transformers' loss on the same tokens."""

import json
import math
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import preferences
import tiny
from choosing import slow
from commands import log_of
from meshwright.runtime.seeds import generator

STEPS = 3
BATCH_SIZE = 4
# The last batch is short.
EXAMPLES = 11
LR = 0.02
# With plain SGD, the weights' change is the sum of the raw gradients.
PLAIN = {
    "precision__name": "32-true",
    "optimizer__name": "sgd",
    "optimizer__lr": LR,
    "optimizer__clip_norm": 0,
    "data__shuffle": False,
    "data__batch_size": BATCH_SIZE,
    "data__seq_len": 128,
    "data__micro_batch_size": 1,
    "train__steps": STEPS,
    "checkpoint__enabled": False,
}
CASES = {
    "dpo": {"name": "dpo"},
    "hinge": {"name": "dpo", "loss": "hinge", "beta": 0.3},
    "ipo": {"name": "dpo", "loss": "ipo"},
    "smoothed": {"name": "dpo", "label_smoothing": 0.2, "sft_weight": 0.5},
    "simpo": {"name": "simpo"},
    "orpo": {"name": "orpo"},
    "kto": {"name": "kto", "undesirable_weight": 1.5},
    "reward": {"name": "reward"},
    "classify": {"name": "classify"},
    "distill": {"name": "distill", "temperature": 2},
    "reverse": {"name": "distill", "direction": "reverse"},
}
FIRST_LOSSES = {"dpo": math.log(2), "hinge": 1, "ipo": 25}
IN_JAX_TOO = ("dpo", "kto", "classify", "distill")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The window is shorter than any prompt, so it must count positions."""
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "base", "mistral", initializer_range=0.1)
    tiny.save(folder / "teacher", "gemma2", hidden_size=32, vocab_size=tiny.VOCAB + 5)
    return folder


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def documents(row):
    """Of a row of `meshwright data --json`: each document's ids and labels."""
    ids, labels, segments = (np.array(row[key]) for key in ("input_ids", "labels", "segment_ids"))
    return [(ids[segments == n].tolist(), labels[segments == n].tolist()) for n in range(1, segments.max() + 1)]


def prompt_and_answer(document):
    """Without the newline after the end of the turn, which TRL would train."""
    ids, labels = document
    trained = np.flatnonzero(np.array(labels) >= 0)
    return ids[: trained[0]], ids[trained[0] : trained[-1] + 1]


def trl_trainer(kind, config, model, row, folder, **settings):
    from datasets import Dataset

    arguments = config(folder, bf16=False, use_cpu=True, gradient_checkpointing=False, max_length=200, **settings)
    others = {"ref_model": opened(model.name_or_path)} if kind.__name__ in ("DPOTrainer", "KTOTrainer") else {}
    dataset = Dataset.from_list([row] * 2)
    return kind(model, args=arguments, train_dataset=dataset, processing_class=tiny.tokenizer(), **others)


def dpo_loss(model, rows, options, folder):
    from trl import DPOConfig, DPOTrainer

    settings = {"loss_type": [options.get("loss", "sigmoid")], "beta": options.get("beta", 0.1)}
    trainer = trl_trainer(DPOTrainer, DPOConfig, model, preferences.pairs(1)[0], folder, **settings)

    def loss_of(batch, loss_types, order=1):
        examples = []
        for row in batch:
            (prompt, chosen), (_, rejected) = map(prompt_and_answer, documents(row)[::order])
            examples.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
        trainer.loss_types = loss_types
        return trainer.compute_loss(model, trainer.data_collator(examples))

    def loss(batch):
        total = loss_of(batch, settings["loss_type"])
        if smoothing := options.get("label_smoothing"):  # That share of the pairs is the wrong way round.
            total = (1 - smoothing) * total + smoothing * loss_of(batch, ["sigmoid"], -1)
            total += options["sft_weight"] * loss_of(batch, ["sft"])
        return total

    return loss


def padded(rows, fill):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=fill)


def side_by_side(batch):
    """The batch of TRL's CPO and ORPO trainers."""
    arrays = {}
    for index, side in enumerate(("chosen", "rejected")):
        ids, labels = zip(*(documents(row)[index] for row in batch), strict=True)
        arrays[f"{side}_input_ids"] = padded(ids, 1)
        arrays[f"{side}_attention_mask"] = padded([[1] * len(row) for row in ids], 0)
        arrays[f"{side}_labels"] = padded(labels, -100)
    return arrays


def simpo_loss(model, rows, options, folder):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    settings = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.5}
    trainer = trl_trainer(CPOTrainer, CPOConfig, model, preferences.pairs(1)[0], folder, **settings)
    return lambda batch: trainer.compute_loss(model, side_by_side(batch))


def orpo_loss(model, rows, options, folder):
    """TRL's first term counts the prompt, so that one is the paper's."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer = trl_trainer(ORPOTrainer, ORPOConfig, model, preferences.pairs(1)[0], folder)

    def loss(batch):
        chosen, rejected, *_ = trainer.concatenated_forward(model, side_by_side(batch))
        return -(chosen + trainer.odds_ratio_loss(chosen, rejected)[0]).mean()

    return loss


def kto_loss(model, rows, options, folder):
    from trl import KTOConfig, KTOTrainer

    row = preferences.labelled_answers(1)[0]
    trainer = trl_trainer(KTOTrainer, KTOConfig, model, row, folder, undesirable_weight=options["undesirable_weight"])
    cycle = generator(0, "mismatches").permutation(len(rows)).tolist()

    def example(row):
        prompt, answer = prompt_and_answer(*documents(row))
        partner = rows[cycle[cycle.index(rows.index(row)) - 1]]
        _, other = prompt_and_answer(*documents(partner))
        return {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": other, "label": bool(row["label"])}

    return lambda batch: trainer.compute_loss(model, trainer.data_collator(list(map(example, batch))))


def reward_loss(model, rows, options, folder):
    from trl import RewardConfig, RewardTrainer

    trainer = trl_trainer(RewardTrainer, RewardConfig, model, preferences.pairs(1)[0], folder)

    def example(row):
        (chosen, _), (rejected, _) = documents(row)
        return {"chosen_ids": chosen, "rejected_ids": rejected}

    return lambda batch: trainer.compute_loss(model, trainer.data_collator(list(map(example, batch))))


def classify_loss(model, rows, options, folder):
    def loss(batch):
        ids = [row["input_ids"] for row in batch]
        labels = torch.tensor([row["label"] for row in batch])
        return model(input_ids=padded(ids, model.config.pad_token_id), labels=labels).loss

    return loss


def distill_loss(model, rows, options, folder):
    from trl.experimental.gkd import GKDTrainer

    teacher = opened(options["teacher"]).requires_grad_(False)
    settings = {"beta": int(options.get("direction") == "reverse"), "temperature": options.get("temperature", 1)}

    def loss(batch):
        ids, labels = zip(*(document for row in batch for document in documents(row)), strict=True)
        logits = (each(padded(ids, 1)).logits[:, :-1, : tiny.VOCAB] for each in (model, teacher))
        return GKDTrainer.generalized_jsd_loss(*logits, padded(labels, -100)[:, 1:], **settings)

    return loss


@cache
def oracle(base, rows, options, folder):
    """Each step's loss and gradient norm, and the last weights. The rows and the options are JSON."""
    rows, options = json.loads(rows), json.loads(options)
    if options["name"] in ("reward", "classify"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, attn_implementation="eager")
    else:
        model = opened(base)
    loss_of = globals()[f"{options['name']}_loss"](model, rows, options, str(folder))
    optimizer = torch.optim.SGD(model.parameters(), LR)
    steps = []
    for start in range(0, STEPS * BATCH_SIZE, BATCH_SIZE):
        optimizer.zero_grad()
        loss = loss_of(rows[start : start + BATCH_SIZE])
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()])
        optimizer.step()
    return steps, {name: value.detach().numpy() for name, value in model.named_parameters()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "framework"),
    [
        *((case, "torch") for case in CASES),
        *((case, "jax") if case in IN_JAX_TOO else slow(case, "jax") for case in CASES),
    ],
)
def test_losses_and_gradients_equal_the_oracle(command, models, tmp_path, case, framework):
    options = dict(CASES[case])
    name = options["name"]
    if name == "distill":
        options["teacher"] = str(models / "teacher")
    settings = PLAIN | {f"objective__{key}": value for key, value in options.items()}
    data = preferences.write(tmp_path / "rows.jsonl", name, 40 if name == "distill" else EXAMPLES)

    base = models / "base"
    if name in ("reward", "classify"):  # Both sides begin with one head, which a run that learns nothing writes.
        arguments = "--model", base, "--data", data, "--out", models / name
        if not (models / name).exists():
            command("train", *arguments, **settings | {"optimizer__lr": 0, "train__steps": 1})
        base = models / name / "model"
    arguments = "--model", base, "--data", data, "--framework", framework
    rows = command("data", *arguments, "--json", **settings)
    command("train", *arguments, "--out", tmp_path / "run", **settings)

    steps, weights = oracle(base, json.dumps(rows), json.dumps(options), models / "trl")
    log = log_of(tmp_path / "run")
    np.testing.assert_allclose([[line["loss"], line["grad_norm"]] for line in log], steps, rtol=1e-4)
    first, last = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "run/model"))
    assert last.keys() == weights.keys()
    for key, wanted in weights.items():
        error = np.linalg.norm(last[key] - wanted)
        rounding = STEPS * np.finfo(np.float32).eps * np.linalg.norm(wanted)
        assert error <= 1e-4 * np.linalg.norm(wanted - first[key]) + rounding, key
    if case in FIRST_LOSSES:
        assert log[0]["loss"] == pytest.approx(FIRST_LOSSES[case], rel=1e-5)


def test_the_first_losses_of_kto_and_of_a_model_that_teaches_itself(command, models, tmp_path):
    base = models / "base"
    for name, extra, wanted in (("kto", {}, 0.5), ("distill", {"objective__teacher": base}, 0)):
        data = preferences.write(tmp_path / f"{name}.jsonl", name, 4)
        arguments = "--model", base, "--data", data, "--out", tmp_path / name, "--json"
        result = command("train", *arguments, **PLAIN | extra | {"objective__name": name, "train__steps": 1})
        assert result["loss"] == pytest.approx(wanted, abs=1e-6)
