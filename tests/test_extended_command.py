"""`meshwright train` with other optimizers, extensions and compilation, and `export --to onnx`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tiny
from choosing import slow
from commands import assert_same_log, log_of
from oracles import stock

pytestmark = pytest.mark.usefixtures("forked_workers")

SETTINGS = {"precision__name": "32-true", "data__seq_len": 64, "data__batch_size": 3, "optimizer__lr": 0.003}


@pytest.fixture
def train(command, files, tmp_path):
    def run(out, steps, family="llama", status=0, **settings):
        if not (base := tmp_path / family).exists():
            tiny.save(base, family, **{"num_local_experts": 4} if family == "mixtral" else {})
        settings = SETTINGS | {"model__name": base, "data__train": files[0], "train__steps": steps} | settings
        return command("train", "--out", tmp_path / out, status=status, **settings)

    return run


ADAFACTOR = {"optimizer__name": "adafactor", "optimizer__min_factored": 32, "optimizer__eps": 1e-8}
MUON = {"optimizer__name": "muon", "optimizer__eps": 1e-4}


@pytest.mark.parametrize(
    ("family", "optimizer", "second"),
    [
        ("mixtral", ADAFACTOR, {}),
        slow("gpt2", MUON, {}),
        slow("mixtral", MUON, {"executor__workers": 2, "mesh": "ep:2"}),
        slow("gpt2", ADAFACTOR, {"executor__workers": 2, "mesh": "tp:2"}),
    ],
)
def test_statistics_are_per_tensor_of_the_checkpoint_in_fused_stacked_and_transposed_weights(
    train, tmp_path, family, optimizer, second
):
    settings = optimizer | {"optimizer__weight_decay": 0.1, "optimizer__no_decay": "*attn"}
    train("whole", 7, family, **settings)
    for steps, leg in ((2, {}), (4, {"framework": "jax"} | second), (7, second)):
        train("moved", steps, family, **settings, **leg)
    assert_same_log(log_of(tmp_path / "moved"), log_of(tmp_path / "whole"))


def test_a_plan_names_extensions(command, train, files, tmp_path):
    named = {
        "plateau__patience": 1,
        "early_stopping__patience": 2,
        "evaluation__trigger": 2,
        "table__keys": "lr",
        "trace__file": "t.json",
    }
    settings = {f"train__extensions__{key}": value for key, value in named.items()}
    settings |= {"train__extensions__plateau__min_delta": 9, "train__extensions__early_stopping__min_delta": 9}
    settings |= {"train__extensions__utilisation__peak_flops": 1e9, "schedule__name": "linear", "schedule__end": 0.5}
    assert "needs held-out data" in train("out", 10, **settings, status=2).stderr
    done = train("out", 10, data__eval=files[1], **settings)
    assert "Trained 6 steps" in done.stdout
    assert "early_stopping ends the run after step 6" in done.stderr
    log = log_of(tmp_path / "out")
    assert [line["lr"] for line in log] == pytest.approx(
        [0.003 * (1 - n / 20) * (0.1 if n > 4 else 1) for n in range(1, 7)]
    )
    weights = sum(x.numel() for x in stock(tmp_path / "llama").parameters())
    assert log[-1]["mfu"] == pytest.approx(6 * weights * log[-1]["tokens_per_second"] / 1e9)
    assert {"step", "evaluation", "snapshot"} <= {
        it["name"] for it in json.loads((tmp_path / "out/t.json").read_text())
    }
    assert "already finished" in command("train", tmp_path / "out/plan.json").stderr


def test_a_saved_step_that_becomes_the_last_is_evaluated(train, files, tmp_path):
    train("whole", 2, data__eval=files[1])
    train("out", 3, data__eval=files[1], checkpoint__every=2)
    for folder in ("model", "checkpoints/step-3"):
        (tmp_path / "out" / folder).rename(tmp_path / folder.replace("/", "-"))
    train("out", 2, data__eval=files[1], checkpoint__every=2)
    assert_same_log(log_of(tmp_path / "out"), log_of(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("backend", "method"),
    [
        ("aot_eager", {"quant__name": "nf4", "lora__rank": 2}),
        slow("true", {}),
        *(slow("aot_eager", {"executor__workers": 2, "mesh": f"{axis}:2"}) for axis in ("dp", "fsdp", "tp", "sp")),
    ],
)
def test_a_compiled_run_equals_the_eager_one(train, tmp_path, backend, method):
    torch.compiler.reset()
    train("eager", 4, optimizer__eps=1e-4, **method)
    train("compiled", 4, optimizer__eps=1e-4, train__compile=backend, **method)
    assert_same_log(log_of(tmp_path / "compiled"), log_of(tmp_path / "eager"))


@pytest.mark.parametrize(
    ("family", "method", "flags"),
    [
        ("llama", {"quant__name": "int8", "lora__rank": 2}, ["--step=1"]),
        slow("gpt2", {"framework": "jax"}, []),
        slow("gpt2", {"quant__name": "fp8", "lora__rank": 2}, []),
    ],
)
def test_onnxruntime_gives_the_merged_models_logits_at_any_size(command, train, tmp_path, family, method, flags):
    train("out", 2, family, **method, optimizer__lr=0.05, checkpoint__every=1)
    for to in ("onnx", "merged"):
        command("export", tmp_path / "out", "--to", to, "--out", tmp_path / to, *flags)
    assert {"config.json", "tokenizer.json", "test_data_set_0"} <= {path.name for path in (tmp_path / "onnx").iterdir()}
    narrow = [it for it in onnx.load(tmp_path / "onnx/model.onnx").graph.initializer if it.data_type in (3, 17)]
    assert len(narrow) == {"llama": 14, "gpt2": 8}[family] * ("quant__name" in method)
    session, wanted = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"), stock(tmp_path / "merged")
    for shape in ((1, 1), (3, 20)):
        ids, mask = np.random.default_rng(0).integers(0, tiny.VOCAB, shape), np.ones(shape, np.int64)
        mask[1:, :4] = 0
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        for row, own, kept in zip(ids, logits, mask.astype(bool), strict=True):
            np.testing.assert_allclose(own[kept], wanted(torch.tensor(row[kept][None])).logits[0].detach(), atol=2e-4)
