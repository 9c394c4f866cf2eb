"""Precisions and quantizers through the command, in both frameworks. The oracle is the run in f32."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import meshwright as mw
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.training import trainer_for

FRAMEWORKS = ["torch", "jax"]
SMALL = {"data__seq_len": 64, "data__batch_size": 3, "data__micro_batch_size": 2, "optimizer__lr": 0.002}
TRAINED_IN = {
    "16-mixed": {"precision.name": "16-mixed"},
    **{
        name: {"precision": {"name": name, "fallback": "f32"}}
        for name in ("fp8-delayed", "fp8-tensor", "fp8-row", "mxfp8")
    },
    "int8-training": {"quant.name": "int8-training"},
    "adamw-8bit": {"optimizer.name": "adamw-8bit"},
}


@pytest.fixture(scope="module")
def final_loss(tmp_path_factory):
    """Of 200 steps on the bytes of English text, of which none is seen twice. It is the mean of the last 20."""
    from pydoc_data.topics import topics

    folder = tiny.save(tmp_path_factory.mktemp("model"), "llama", initializer_range=0.02)
    tokens = np.frombuffer(" ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode(), np.uint8)
    documents = [Document(row, np.arange(64) > 0) for row in np.int32(tokens[: 800 * 64]).reshape(800, 64)]
    base = {"model.name": folder, "precision.name": "32-true", "optimizer.lr": 0.0007, "schedule.warmup_steps": 20}
    base |= {"data.seq_len": 64, "data.batch_size": 4, "train.steps": 200}

    def train(framework, settings):
        pretrained = Pretrained(mw.Plan(framework=framework).replace(base).replace(settings))
        engine = Engine.create(pretrained.load(), pretrained.plan)
        losses, rows = [], PackedSequences.of(documents, 64, 0, pack=False, shuffle_seed=0)
        trainer_for(engine, rows, None, None, lambda manager: losses.append(manager.values["loss"])).run()
        return np.mean(losses[-20:])

    wanted = train("torch", {})
    assert wanted < 0.5 * math.log(tiny.VOCAB)
    # The comparison means something: this run is not chaotic, as it is at three times the rate, nor is it done.
    assert train("torch", {"optimizer.lr": 0.000707}) == pytest.approx(wanted, rel=0.005)
    assert train("torch", {"optimizer.lr": 0.00035}) > 1.05 * wanted
    return train, wanted


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        slow(f, name, when=f == "jax" or name in ("16-mixed", "fp8-tensor", "fp8-row", "mxfp8"))
        for f in FRAMEWORKS
        for name in TRAINED_IN
    ],
)
def test_200_steps_end_within_2_percent_of_f32(final_loss, framework, name):
    train, wanted = final_loss
    found = train(framework, TRAINED_IN[name])
    print(f"{found:.4f} against {wanted:.4f}: {found / wanted - 1:+.2%}")
    assert 1e-7 < abs(found / wanted - 1) < 0.02


@pytest.fixture
def train(command, files, tmp_path):
    def run(out, steps, family="llama", status=0, **settings):
        if not (base := tmp_path / family).exists():
            tiny.save(base, family, num_hidden_layers=1 + (family == "llama"))
        settings = SMALL | {"model__name": base, "data__train": files[0], "train__steps": steps} | settings
        return command("train", "--out", tmp_path / out, status=status, **settings)

    return run


def tensors(out: Path, step):
    saved = Store(out / "checkpoints").open(step)
    return {name: saved.read(name) for name in saved.shapes if name.startswith(("model/", "optimizer/", "loss_scale/"))}


@pytest.mark.slow
def test_fp8_loss_scale_and_8_bit_state_resume_exactly_and_in_the_other_framework(train, tmp_path, subtests):
    settings = {"precision__name": "fp8-delayed", "precision__fallback": "f16", "precision__history": 4}
    settings |= {"precision__initial_scale": 2**19, "precision__growth_interval": 3, "optimizer__name": "adamw-8bit"}
    settings |= {"schedule__name": "constant"}
    for framework, other in (FRAMEWORKS, FRAMEWORKS[::-1]):
        whole, stopped = tmp_path / f"whole-{framework}", tmp_path / framework
        train(whole.name, 14, framework=framework, **settings)
        for steps in (8, 14):
            train(stopped.name, steps, framework=framework, **settings)
        assert_same_log(log := log_of(stopped), log_of(whole), 0)
        assert any("skipped" in line for line in log[:8])
        assert len({line["loss_scale"] for line in log[8:]}) > 1
        wanted = tensors(whole, 14)
        assert all(any(word in name for name in wanted) for word in ("fp8_amax_history", "first_codes", "loss_scale/"))
        assert {name: x.tobytes() for name, x in tensors(stopped, 14).items()} == {
            name: x.tobytes() for name, x in wanted.items()
        }
        train(stopped.name, 15, framework=other, **settings)
        for name, history in tensors(stopped, 15).items():
            if name.endswith("fp8_amax_history"):
                assert np.array_equal(history[:, 1:], wanted[name][:, :-1]), name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_skipped_step_holds_the_weights_and_the_schedule(train, tmp_path, framework):
    settings = {"framework": framework, "precision__name": "16-mixed", "schedule__warmup_steps": 4}
    train("run", 8, precision__initial_scale=2**34, precision__scale_factor=2**12, **settings)
    log = log_of(tmp_path / "run")
    assert [(line.get("skipped"), line["loss_scale"]) for line in log[:3]] == [
        (True, 2**34),
        (True, 2**22),
        (None, 2**10),
    ]
    assert [line["lr"] for line in log[:4]] == pytest.approx([0.0005] * 3 + [0.001])
    assert log[0]["grad_norm"] is None
    if framework == "torch":
        assert "cannot fall below" in train("stuck", 20, status=1, precision__loss_scale=2**40, **settings).stderr
        assert "nothing was trained" in train("none", 2, status=1, precision__loss_scale=2**40, **settings).stderr


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
@pytest.mark.parametrize(("name", "tolerance"), [("64-true", 1e-5), ("bf16-true", 0.02), ("16-true", 0.004)])
def test_true_precisions_train(train, tmp_path, framework, name, tolerance):
    train("wanted", 3, "qwen2", precision__name="32-true")
    keys = {"precision__loss_scale": 128} if name == "16-true" else {}
    train("found", 3, "qwen2", framework=framework, precision__name=name, **keys)
    found, wanted = ([line["loss"] for line in log_of(tmp_path / out)] for out in ("found", "wanted"))
    assert found == pytest.approx(wanted, rel=tolerance)
    kept = {str(x.dtype) for key, x in tensors(tmp_path / "found", 3).items() if key.endswith("q_proj.weight")}
    assert {"64": "float64", "bf16": "bfloat16", "16": "float16"}[name.partition("-")[0]] in kept


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_trained_through_rounding_keeps_its_loss_when_quantized_or_exported(
    train, command, files, tmp_path, framework
):
    keys = {"framework": framework, "precision__name": "32-true", "data__seq_len": 64}
    train("run", 6, "gpt2", quant__name="fp4", quant__block_size=32, quant__train="true", data__eval=files[1], **keys)
    command("quantize", "--model", tmp_path / "run/model", "--out", tmp_path / "quantized")
    command("export", tmp_path / "run", "--to", "merged", "--out", tmp_path / "merged")
    assert json.loads((tmp_path / "quantized/config.json").read_text())["quantization_config"]["load_in_4bit"]
    for folder in ("run/model", "quantized", "merged"):
        loss = command("eval", "--model", tmp_path / folder, "--data", files[1], "--json", **keys)["loss"]
        assert loss == pytest.approx(log_of(tmp_path / "run")[-1]["eval_loss"], rel=1e-5), folder


def test_delayed_scaling_evaluates_alike_in_the_run_and_after_it(train, command, files, tmp_path):
    keys = {"precision__name": "fp8-delayed", "data__eval": files[1]}
    train("run", 2, **keys)
    found = command("eval", "--model", tmp_path / "run/model", "--json", **SMALL, **keys)
    assert found["loss"] == log_of(tmp_path / "run")[-1]["eval_loss"]
