"""What a CPU multiplies in, by what it has. The oracle is the same run in f32."""

import pytest
import torch

import meshwright as mw
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright.accelerators import cpu
from meshwright_kernels_cpu import launching
from meshwright_quant.fake_quant.torch.hardware import has_int8
from meshwright_train.finetune import checkpoints
from meshwright_train.finetune.doctor import amx
from meshwright_train.finetune.engine import global_settings
from meshwright_train.finetune.wide_matmuls import torch as wide_matmuls

ZEN_3 = "AuthenticAMD avx2 vaes xsavec"
QLORA = {"quant__name": "nf4", "lora__rank": 4}
SETTINGS = {"data__seq_len": 96, "data__batch_size": 2, "optimizer__lr": 0.01, "schedule__name": "constant"}


def has_only(monkeypatch, features):
    monkeypatch.setattr(cpu, "features", lambda: frozenset(features.split()))


@pytest.fixture
def train(command, files, tmp_path, monkeypatch):
    """Trains on a CPU without bf16. It gives the log, and whether a kernel multiplied in integers."""
    has_only(monkeypatch, ZEN_3)
    base = tiny.save(tmp_path / "base", "llama")

    def run(out, framework="torch", steps=4, **settings):
        backend, kernels = launching.backend(framework), set()
        launch = backend.run
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "run", lambda kernel, *rest: kernels.add(kernel) or launch(kernel, *rest))
            flags = "--model", base, "--data", files[0], "--out", tmp_path / out, "--framework", framework
            command("train", *flags, train__steps=steps, **SETTINGS, **settings)
        return log_of(tmp_path / out), {"fused_linear", "fused_linear_backward"} <= kernels

    return run


@pytest.mark.parametrize("method", [QLORA, slow({"lora__rank": 4, "lora__dropout": 0.1, "model__remat": "full"})])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_auto_takes_integers_for_an_adapter_and_follows_f32(train, framework, method):
    exact, took_integers = train("exact", framework, precision__name="32-true", **method)
    assert not took_integers
    rounded, took_integers = train("auto", framework, **method)
    assert took_integers
    assert rounded[0]["loss"] == pytest.approx(exact[0]["loss"], rel=1e-4)
    assert rounded[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], rel=1e-3)
    # AdamW makes as much of a tiny gradient's rounding as of a large gradient.
    assert [line["loss"] for line in rounded] == pytest.approx([line["loss"] for line in exact], rel=2e-3)


@pytest.mark.parametrize("settings", [{}, QLORA | {"precision__int16": "false"}], ids=["all weights", "turned off"])
def test_they_are_not_taken_otherwise(train, settings):
    assert not train("out", steps=1, **settings)[1]


def test_a_run_that_began_without_them_goes_on_in_f32(train):
    whole, _ = train("whole", precision__name="32-true", **QLORA)

    def without_the_key(plan):
        return {key: value for key, value in checkpoints.plan_identity(plan).items() if key != "precision.int16"}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("meshwright_train.finetune.commands.train.plan_identity", without_the_key)
        train("stopped", steps=2, precision__int16="false", **QLORA)
    resumed, took_integers = train("stopped", **QLORA)
    assert not took_integers
    assert_same_log(resumed, whole)


@pytest.mark.parametrize(
    ("features", "int16", "int8"),
    [
        (ZEN_3, True, False),
        ("AuthenticAMD avx2 xsavec", False, False),  # Zen 2
        ("GenuineIntel avx2", False, False),  # Haswell
        ("GenuineIntel avx2 xsavec", True, False),  # Skylake
        ("GenuineIntel avx2 xsavec avx512bw", False, False),  # Its Xeon
        ("GenuineIntel avx2 xsavec avx512bw avx512_vnni", True, True),  # Cascade Lake
        ("asimd", False, False),
    ],
)
def test_integers_are_taken_only_where_they_are_faster(monkeypatch, features, int16, int8):
    has_only(monkeypatch, features)
    assert (cpu.has_fast_int16(), has_int8(torch.device("cpu"))) == (int16, int8)


def test_a_command_takes_bf16_by_way_of_f32_on_a_cpu_without_it(monkeypatch):
    has_only(monkeypatch, ZEN_3)
    a = torch.randn(2, 9, 9, generator=torch.manual_seed(0)).bfloat16().requires_grad_()
    calls, widen = [], wide_matmuls._matmul
    monkeypatch.setattr(wide_matmuls, "_matmul", lambda *args, **kwargs: calls.append(1) or widen(*args, **kwargs))

    def results():
        calls.clear()
        outputs = [a[0] @ a[1], a @ a, torch.addmm(a[0], a[0], a[1], alpha=2), a[0].clone().addmm_(a[0], a[1], beta=3)]
        return [*outputs, *torch.autograd.grad(sum(y.sum() for y in outputs), a)]

    with global_settings(mw.Plan(framework="torch", precision={"name": "bf16-mixed"})):
        widened = results()
    assert len(calls) == 4 + 8
    plain = results()
    assert not calls
    torch.testing.assert_close(widened, plain, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("gain", "status"), [(6, "ok"), (1.5, "warning")])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_doctor_says_whether_a_framework_uses_amx(monkeypatch, framework, gain, status):
    measure = amx._matmul_seconds
    monkeypatch.setattr(amx, "_SIZE", 32)
    monkeypatch.setattr(amx, "_matmul_seconds", lambda x: measure(x) and (1 if "bfloat16" in str(x.dtype) else gain))
    check = amx.check(framework)
    assert (check.status, f"{gain:.1f} times" in check.detail) == (status, True)
