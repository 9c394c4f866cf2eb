"""The commands on the rehearsal device, which `pytest -p rehearsal` makes the best one. The oracle is the CPU."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import meshwright as mw
import meshwright_layers as ml
import rehearsal
import rewarded
import tiny
import tiny_hybrids
from commands import assert_same_log, log_of
from meshwright.arrays.torch.host_copies import derived, host_value, uploaded
from meshwright.kernels import dispatch
from meshwright.registry import registry
from meshwright.testing import KernelCase, check_kernel
from meshwright_checkpoint import Store
from meshwright_layers.kernels.torch import attention as portable_attention
from meshwright_train.finetune import stepping
from meshwright_train.finetune import training as fine_tuning
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine import Engine

SETTINGS = {"precision__name": "32-true", "data__seq_len": 64, "data__batch_size": 2, "train__steps": 3}
SETTINGS |= {"optimizer__lr": 0.001, "framework": "torch"}
METHODS = {"qlora": {"quant__name": "nf4", "lora__rank": 4}, "lora": {"lora__rank": 4}, "full": {}}


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base", "llama", num_hidden_layers=1)


@pytest.fixture
def both(command, base, files, tmp_path):
    """Trains on the device and on the CPU, and compares."""

    def run(tolerance=1e-4, **settings):
        job = "train", "--model", base, "--data", files[0], "--out"
        assert f"({rehearsal.NAME})" in command(*job, tmp_path / "device", **SETTINGS | settings).stderr
        command(*job, tmp_path / "cpu", **SETTINGS | settings, device="cpu")
        assert_same_log(log_of(tmp_path / "device"), log_of(tmp_path / "cpu"), tolerance)

    return run


@pytest.mark.parametrize("kernels", ["portable", "triton"])
@pytest.mark.parametrize("method", METHODS)
def test_it_trains_as_the_cpu_does(both, monkeypatch, method, kernels):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", str(int(kernels == "triton")))
    rehearsal.launches.clear()
    both(**METHODS[method], train__cuda_graphs=False, train__steps=2)
    assert ("attention_dkv" in rehearsal.launches) == (kernels == "triton")


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["portable", "triton"])
def test_a_hybrid_trains_as_on_the_cpu(both, base, monkeypatch, kernels):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", str(int(kernels == "triton")))
    tiny_hybrids.save(base, "qwen3_5_text")
    rehearsal.launches.clear()
    both(**METHODS["qlora"], train__cuda_graphs=False, train__steps=2)
    assert ({"delta_backward", "convolution_backward"} <= set(rehearsal.launches)) == (kernels == "triton")


@pytest.mark.parametrize("name", registry().names("quantizers"))
def test_every_quantizer(both, name):
    both(0.02 if "training" in name else 1e-4, quant__name=name, **{} if "training" in name else {"lora__rank": 4})


@pytest.mark.parametrize("name", [name for name in registry().names("precisions") if name not in ("auto", "custom")])
def test_every_precision(both, name):
    both(
        0.1 if "fp8" in name else 0.02,
        precision__name=name,
        **{"precision__initial_scale": 8} if name in ("16-mixed", "fp16-mixed", "16-true") else {},
    )


@pytest.mark.parametrize("name", registry().names("optimizers"))
def test_every_optimizer(both, name):
    both(1e-3, optimizer__name=name)


def test_the_blocks_inputs_are_saved_on_the_host(both, monkeypatch):
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks

    def save_on_cpu(pin_memory, device_type):  # The host has no pinned memory here.
        return hooks(lambda x: (saved.append(x.shape), x.device, x.cpu())[1:], lambda packed: packed[1].to(packed[0]))

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", save_on_cpu)
    both(1e-4, model__remat="offload")
    assert [shape for shape in saved if shape.numel()] == [(2, 64, 64)] * SETTINGS["train__steps"]


@pytest.mark.parametrize(("method", "to_disk"), [("qlora", False), ("full", True)])
def test_offload(command, base, files, tmp_path, method, to_disk):
    offload = {"sharding__offload_folder": tmp_path / "offload"} if to_disk else {"sharding__offload": True}
    job, settings = ("train", "--model", base, "--data", files[0], "--out"), SETTINGS | METHODS[method]
    try:
        command(*job, tmp_path / "device", **settings, **offload)
    finally:
        torch.distributed.destroy_process_group()
    command(*job, tmp_path / "cpu", **settings, device="cpu")
    assert_same_log(log_of(tmp_path / "device"), log_of(tmp_path / "cpu"), 1e-4)


def test_grpo_samples_and_trains_as_the_cpu_does(command, tmp_path):
    model = rewarded.save_model(tmp_path / "model", "llama", num_hidden_layers=1)
    settings = METHODS["qlora"] | {"objective__beta": 0.1, "train__steps": 2, "framework": "torch"}
    for device in (rehearsal.NAME, "cpu"):
        command(*rewarded.arguments(model, tmp_path, device, **settings, device=device))
    for line, wanted in zip(log_of(tmp_path / rehearsal.NAME), log_of(tmp_path / "cpu"), strict=True):
        assert line | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, rel=1e-4, abs=1e-6)


def test_it_resumes_evaluates_and_generates_as_the_cpu_does(command, base, files, tmp_path):
    job = "train", "--model", base, "--data", files[0], "--out"
    settings = SETTINGS | METHODS["qlora"] | {"lora__dropout": 0.1}
    command(*job, tmp_path / "whole", **settings)
    for steps in (2, 3):
        command(*job, tmp_path / "resumed", **settings | {"train__steps": steps})
    assert_same_log(log_of(tmp_path / "resumed"), log_of(tmp_path / "whole"), 0)
    model, exact = ("--model", tmp_path / "whole/model"), {"precision__name": "32-true", "framework": "torch"}
    losses, answers = [], []
    for device in (rehearsal.NAME, "cpu"):
        losses.append(command("eval", *model, "--data", files[1], "--json", **exact, device=device)["loss"])
        answers.append(command("generate", *model, "--prompt=red", "--max-new-tokens=6", **exact, device=device).stdout)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert answers[0] == answers[1]


@pytest.fixture
def counting(monkeypatch):
    """Gives an engine whose Triton kernels are only counted, and rows of 64 tokens with two documents."""
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
    monkeypatch.setattr(rehearsal, "interprets", False)
    monkeypatch.setattr(dispatch, "failure", lambda *_: None)
    monkeypatch.setattr(registry(), "cache", {})

    def start(folder, method, settings):
        plan = mw.Plan(framework="torch", model={"name": str(folder)}, data={"micro_batch_size": 2, "batch_size": 4})
        own = {key.replace("__", "."): it for key, it in METHODS[method].items()}
        pretrained = ml.Pretrained(plan.replace(own | settings))
        ids = np.random.default_rng(0).integers(4, tiny.VOCAB, (8, 32), np.int32)
        rows = PackedSequences.of(
            [Document(row, np.arange(32) > 15) for row in ids], 64, 0, pack=True, shuffle_seed=None
        )
        return Engine.create(pretrained.load(), pretrained.plan), rows

    return start


@pytest.mark.parametrize("kernels", ["portable", "triton", "triton in a graph"])
@pytest.mark.parametrize("method", METHODS)
def test_the_host_waits_only_for_the_step_before(counting, base, monkeypatch, method, kernels):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", str(int("triton" in kernels)))
    monkeypatch.setattr(stepping, "check_finite", lambda *_: None)  # Kernels that are only counted write nothing.
    engine, rows = counting(base, method, {"train.cuda_graphs": "graph" in kernels, "train.steps": 3})
    seen = []

    def note(manager):
        seen.append((set(rehearsal.waits), rehearsal.launches["graph"]))
        rehearsal.waits.clear()

    rehearsal.launches.clear()
    fine_tuning.trainer_for(engine, rows, None, None, note).run()
    assert seen[-1] == ({"behind later work"}, 4 if "graph" in kernels else 0)


def test_the_whole_command_runs_a_step_ahead(command, base, files, tmp_path, monkeypatch):
    accumulate, seen = Engine.accumulate, []

    def noting(engine, batch):
        seen.append(set(rehearsal.waits))
        rehearsal.waits.clear()
        return accumulate(engine, batch)

    monkeypatch.setattr(Engine, "accumulate", noting)
    settings = SETTINGS | METHODS["qlora"] | {"train__steps": 5, "train__cuda_graphs": False}
    command("train", "--model", base, "--data", files[0], "--out", tmp_path / "run", **settings)
    assert seen[-2:] == [{"behind later work"}] * 2
    assert [line["step"] for line in log_of(tmp_path / "run")] == [1, 2, 3, 4, 5]


def test_a_qlora_block_takes_at_most_80_launches(counting, tmp_path):
    def launches(blocks):
        folder = tiny.save(tmp_path / f"{blocks}", "llama", num_hidden_layers=blocks)
        engine, rows = counting(folder, "qlora", {"train.cuda_graphs": False})
        engine.accumulate(rows.batch([0, 1]))
        rehearsal.launches.clear()
        engine.accumulate(rows.batch([0, 1]))
        return rehearsal.launches.copy()

    in_a_block = launches(3) - launches(2)
    assert in_a_block["expand_adapted"] == 14
    assert in_a_block.total() <= 80, in_a_block


@pytest.mark.parametrize("steps", [2, 4])
def test_a_step_that_is_not_finite_is_read_late_and_changes_nothing(command, base, files, tmp_path, monkeypatch, steps):
    job = "train", "--model", base, "--data", files[0], "--out"
    settings = SETTINGS | {"train__steps": steps}
    command(*job, tmp_path / "one", **settings | {"train__steps": 1})
    accumulate, calls = Engine.accumulate, []

    def spoilt(engine, batch):
        accumulated = accumulate(engine, batch)
        calls.append(batch)
        if len(calls) == 2:
            next(iter(engine.trained.values())).grad.fill_(torch.inf)
        return accumulated

    monkeypatch.setattr(Engine, "accumulate", spoilt)
    for _ in range(2):  # The same command does not go on from there.
        errors = command(*job, tmp_path / "run", status=1, **settings).stderr
        assert "The gradient is not finite (inf) at step 2" in errors
    assert not (tmp_path / "run/model").exists()
    kept, wanted = Store(tmp_path / "run/checkpoints").open(2), Store(tmp_path / "one/checkpoints").open(1)
    names = [name for name in wanted.shapes if name.startswith(("model/", "optimizer/"))]
    assert names
    assert all(np.array_equal(kept.read(name), wanted.read(name)) for name in names)


@pytest.mark.parametrize("name", registry().names("optimizers"))
def test_an_optimizers_launches_do_not_grow_with_the_blocks(counting, tmp_path, name):
    def launches(blocks):
        folder = tiny.save(tmp_path / f"{blocks}", "llama", num_hidden_layers=blocks)
        options = {"optimizer.min_factored": 2} if name == "adafactor" else {}
        engine, _ = counting(folder, "lora", {"optimizer.name": name, **options})
        for _ in range(2):
            for x in engine.trained.values():
                x.grad = torch.ones_like(x)
            rehearsal.launches.clear()
            engine.state["optimizer"].step()
        # Here torch's `_foreach` ops go through their tensors one by one.
        return {op: count for op, count in rehearsal.launches.items() if op not in ("copy", "add_")}

    assert launches(3) == launches(2)


class TestWithoutBf16:
    """As on a T4."""

    @pytest.fixture
    def train(self, command, base, files, tmp_path, monkeypatch):
        def run(out, steps, *, has_bf16=False, **settings):
            monkeypatch.setattr(torch.get_device_module(rehearsal.NAME), "is_bf16_supported", lambda **_: has_bf16)
            given = {key: it for key, it in SETTINGS.items() if key != "precision__name"} | METHODS["qlora"] | settings
            job = "train", "--model", base, "--data", files[0], "--out", tmp_path / out
            return command(*job, **given | {"train__steps": steps}).stderr

        return run

    def test_it_trains_in_f16_and_goes_on_so_anywhere(self, train, tmp_path):
        assert "float16 products" in train("whole", 3)
        train("exact", 3, precision__name="32-true", device="cpu")
        losses = [[line["loss"] for line in log_of(tmp_path / name)] for name in ("whole", "exact")]
        assert losses[0] == pytest.approx(losses[1], rel=3e-3)
        assert json.loads((tmp_path / "whole/run.json").read_text())["chosen"]["precision.name"] == "16-mixed"
        train("first", 2)
        train("moved", 3, has_bf16=True, checkpoint__folder=tmp_path / "first/checkpoints")
        assert_same_log(log_of(tmp_path / "moved"), log_of(tmp_path / "whole"), 0)

    def test_a_run_that_began_without_a_loss_scale_goes_on_in_f32(self, train):
        train("run", 2, device="cpu")
        errors = train("run", 3)
        assert "float32 products" in errors
        assert "Resuming after step 2" in errors

    def test_a_model_that_overflows_trains_in_f32(self, train, base, tmp_path):
        weights = safetensors.torch.load_file(base / "model.safetensors")
        weights["model.layers.0.post_attention_layernorm.weight"] *= 1e4
        safetensors.torch.save_file(weights, base / "model.safetensors", {"format": "pt"})
        assert "overflows in f16" in train("run", 2)
        train("exact", 2, precision__name="32-true", device="cpu")
        assert_same_log(log_of(tmp_path / "run"), log_of(tmp_path / "exact"), 1e-4)


@pytest.mark.parametrize("rule", [{"causal": True}, {"causal": True, "window": 70}, {}], ids=str)
def test_packed_attention_in_f16_takes_the_devices_own_kernel(monkeypatch, rule):
    monkeypatch.setattr(portable_attention, "_GPU_TILE", (64, 2**15))
    monkeypatch.setattr(portable_attention, "_apply", None)
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal((3, 150, heads, 16)) for name, heads in {"q": 4, "k": 2, "v": 2}.items()}
    ids = np.int32(np.sort(rng.integers(0, 4, (3, 150))))
    check_kernel(KernelCase("attention", "packed", inputs, rule | {"segment_ids": ids}), "portable", "torch", "float16")


@pytest.mark.parametrize("causal", [True, False])
def test_heads_too_wide_for_flash_attention_keep_no_scores(monkeypatch, causal):
    monkeypatch.delenv("MESHWRIGHT_INTERPRET", raising=False)
    monkeypatch.setattr(portable_attention, "_GPU_TILE", (16, 2**15))
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal((1, 37, heads, 512)) for name, heads in {"q": 2, "k": 1, "v": 1}.items()}
    check_kernel(KernelCase("attention", "wide", inputs, {"causal": causal}), "portable", "torch", "bfloat16")
    qkv = [torch.tensor(x).bfloat16().to(rehearsal.DEVICE).requires_grad_() for x in inputs.values()]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        mw.ops.attention(*qkv, causal=causal)
    assert saved == [x.nbytes for x in qkv]


@pytest.mark.parametrize("method", METHODS)
def test_what_a_pass_keeps_never_grows_as_its_tokens_fall(counting, tmp_path, method):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 4096}
    engine, _ = counting(tiny.save(tmp_path / "model", "llama", **sizes), method, {})
    weights = {x.untyped_storage().data_ptr() for x in engine.model.parameters()}

    def kept(tokens):
        found, ids = {}, torch.ones((1, tokens), dtype=torch.long, device=rehearsal.DEVICE)

        def note(x):
            found[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = engine.model(input_ids=ids, segment_ids=ids, targets=ids)
        assert loss.requires_grad
        return sum(size for address, size in found.items() if address not in weights)

    found = [kept(tokens) for tokens in (64, 128, 192, 1024, 4032, 4096)]
    assert found == sorted(found)


def test_a_copy_on_the_host_is_not_believed_once_the_tensor_has_changed():
    given = torch.arange(4)
    ids = uploaded(given, rehearsal.DEVICE)
    given.zero_()
    rehearsal.waits.clear()
    assert (host_value(torch.sum, derived(torch.square, ids)), rehearsal.waits) == (14, {})
    ids[1:].add_(1)
    assert (host_value(torch.sum, ids), rehearsal.waits) == (9, {"host_value": 1})


@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw-8bit", torch.float32), ("adamw", torch.bfloat16), ("rmsprop", torch.float32)]
)
def test_an_optimizer_takes_small_tensors_together_and_gives_the_cpus_bits(name, dtype):
    def trained(device):
        random = torch.Generator().manual_seed(0)
        shapes = [(3, 5), (), (600, 500), *[(4, 8)] * 70]
        weights = [torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes]
        optimizer = mw.Plan(optimizer={"name": name}).optimizer.for_torch([{"params": weights, "weight_decay": 0.1}])
        for step in range(3):
            for x in weights[step == 0 :]:  # The first is a step behind the others.
                x.grad = torch.randn(x.shape, generator=random).to(x)
            rehearsal.launches.clear()
            optimizer.step()
        return torch.cat([x.detach().cpu().flatten() for x in weights])

    wanted = trained("cpu")
    torch.testing.assert_close(trained(rehearsal.DEVICE), wanted, rtol=0, atol=0)
    assert rehearsal.launches["sqrt"] <= 4 * 3  # Four groups, and at most three roots in an update.
