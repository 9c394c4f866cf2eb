"""Pipelines on four devices. test_sharding.py compares their gradients with one device's."""

from functools import cache

import pytest
import torch

import families
import forked
import meshwright as mw
import pipelined
import tiny
from choosing import chosen, slow
from commands import assert_same_log, log_of

pytestmark = pytest.mark.usefixtures("forked_workers")

IN_EVERY_RUN = ("holds_and_reads", "idle_share", "cannot_work")


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    @cache
    def run(framework):
        folder = tmp_path_factory.mktemp(framework)
        # Its embeddings are under a tenth of it.
        tiny.save(folder / "base", "llama", num_hidden_layers=11, tie_word_embeddings=False)
        families.FAMILIES["gemma4_text"].save(folder / "gemma4")
        names = [name for each, name in chosen(request, "framework", "name") if each == framework]
        plan = mw.Plan(
            framework=framework, executor={"workers": 4 if framework == "torch" else 2}, precision={"name": "32-true"}
        )
        return mw.launch(pipelined.run_all, plan, folder, names)

    return run


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        slow(framework, name, when=framework == "jax" or not any(words in name for words in IN_EVERY_RUN))
        for framework in ("torch", "jax")
        for name in pipelined.cases(framework)
    ],
)
def test_case(failures, framework, name):
    for by_name in failures(framework):
        assert by_name[name] is None, by_name[name]


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, {"lora__rank": 4, "quant__name": "nf4"}], ids=["full", "qlora"])
def test_a_run_goes_from_pp_to_fsdp_and_the_other_framework(command, files, tmp_path, method):
    model = tiny.save(tmp_path / "model", "llama", num_hidden_layers=5)
    settings = {"precision__name": "32-true", "data__batch_size": 6, "data__seq_len": 64, "data__eval": files[1]}
    settings |= {"schedule__name": "constant", "optimizer__lr": 1e-3, "optimizer__eps": 1e-4, **method}

    def train(out, steps, **more):
        command(
            "train",
            f"--model={model}",
            f"--data={files[0]}",
            f"--out={tmp_path / out}",
            **settings,
            **more,
            train__steps=steps,
        )

    train("whole", 4, train__eval_every=1)
    legs = [("torch", "pp:3", 3), ("torch", "fsdp:2", 2), ("jax", "pp:2", 2), ("torch", "pp:2", 2)]
    for steps, (framework, mesh, workers) in enumerate(legs, 1):
        train("moved", steps, framework=framework, mesh=mesh, executor__workers=workers)
    for line, wanted in zip(log_of(tmp_path / "moved"), log_of(tmp_path / "whole"), strict=True):
        for key in ("loss", "grad_norm", "eval_loss"):
            assert line[key] == pytest.approx(wanted[key], rel=1e-4), key
    saved = command(
        "eval",
        f"--model={tmp_path / 'moved/model'}",
        f"--data={files[1]}",
        "--json",
        precision__name="32-true",
        data__seq_len=64,
    )
    assert saved["loss"] == pytest.approx(wanted["eval_loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("llama", {"train__compile": "eager", "train__extensions": '["parameter_statistics"]'}, 1e-4),
        ("llama", {"precision__name": "16-mixed", "lora__rank": 4, "lora__targets": "q_proj,lm_head"}, 1e-2),
        ("llama", {"precision__name": "fp8-delayed"}, 5e-2),
        ("lfm2", {}, 1e-4),
        ("lfm2", {"framework": "jax"}, 1e-4),
        ("llama", {"framework": "jax", "precision__name": "fp8-row"}, 5e-2),
    ],
)
def test_it_combines_with_other_features(command, files, tmp_path, family, settings, tolerance):
    layers = {"layer_types": 2 * ["conv", "full_attention"]} if family == "lfm2" else {}
    model = tiny.save(tmp_path / "model", family, num_hidden_layers=4, **layers)
    settings = {"precision__name": "32-true", "data__eval": files[1], "data__seq_len": 64, "train__steps": 3} | settings
    for out, mesh in (("one", {}), ("two", {"mesh": "pp:2", "executor__workers": 2})):
        command("train", f"--model={model}", f"--data={files[0]}", f"--out={tmp_path / out}", **settings, **mesh)
    assert_same_log(log_of(tmp_path / "two"), log_of(tmp_path / "one"), tolerance)


def test_a_model_that_goes_round_its_blocks_gets_an_error_and_no_wrong_loss():
    class ResidualOutside(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return x

    def work():
        with mw.start(plan := mw.Plan(framework="torch", mesh="pp:2")) as run:
            model = mw.prepare(ResidualOutside(), plan)
            run.forward_backward(model, [torch.ones(2, 4)], lambda model, x: model(x).sum())

    with pytest.raises(mw.UsageError, match="with the residual sum included"):
        forked.run(2, work)
