"""Models on the interpreted kernels, against the references."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import meshwright as mw
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright.kernels.comparison import skipping_first_use_checks

pytestmark = pytest.mark.usefixtures("interpreted")
QLORA = {"quant__name": "nf4", "quant__ignore": "o_proj", "lora__rank": 4}


@pytest.mark.parametrize(
    ("family", "more"), [("llama", QLORA), slow("mixtral", QLORA), slow("mixtral", {"model__remat": "full"})]
)
def test_it_trains_with_the_references_losses(command, files, tmp_path, monkeypatch, family, more):
    experts = {"num_local_experts": 3} if family == "mixtral" else {}
    base = tiny.save(tmp_path / "base", family, num_hidden_layers=1, **experts)
    keys = {"framework": "jax", "device": "cpu", "precision__name": "32-true", "optimizer__lr": 0.01}
    keys |= {"data__seq_len": 64, "data__batch_size": 2, "train__steps": 3} | more
    for name in ("pallas", "reference"):
        kernels = {f"kernels__{op}": name for op in ("attention", "matmul", *["quantized_matmul"] * (more is QLORA))}
        command("train", "--model", base, "--data", files[0], "--out", tmp_path / name, **keys, **kernels)
        monkeypatch.delenv("MESHWRIGHT_INTERPRET", raising=False)
    assert_same_log(log_of(tmp_path / "pallas"), log_of(tmp_path / "reference"))


def test_the_plan_sends_any_dense_layer_to_the_kernel_in_its_blocks(caplog):
    def layer():
        return nnx.Sequential(nnx.Linear(384, 256, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))

    plan = mw.Plan(kernels={"matmul": "pallas"}, pallas={"blocks": {"matmul": {"m": 128, "k": 128, "n": 128}}})
    model, x = mw.prepare(layer(), plan), jnp.sin(jnp.arange(512 * 384.0)).reshape(512, 384)
    assert "grid=(2, 4, 3)" in str(jax.make_jaxpr(model)(x))
    np.testing.assert_allclose(model(x), layer()(x), atol=1e-5)
    assert not caplog.text
    mw.prepare(layer(), plan.replace({"quant": {"name": "nf4", "targets": "0"}}))
    assert "kernels.matmul has no effect here" in caplog.text


def test_on_a_mesh_they_gather_nothing():
    code = f"import runpy; runpy.run_path({__file__!r})['check_mesh']()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(tiny.__file__).parent, check=True)


def check_mesh():
    jax.config.update("jax_num_cpu_devices", 4)
    with (
        mw.start(mw.Plan(framework="jax", device="cpu").replace({"mesh": "fsdp:2,tp:2"})) as run,
        skipping_first_use_checks(),
    ):
        x = run.constrain(jax.random.normal(jax.random.key(0), (2, 8, 4, 32)), "batch", "length", "heads", None)
        rows, weight = (
            run.constrain(x[:, :, 0], "batch", "length", None),
            np.cos(np.arange(256, dtype="f")).reshape(8, 32),
        )
        calls = {
            "attention": (lambda op, x: op(x, x[:, :, ::2], x[:, :, ::2], causal=True), x),
            "decode_attention": (lambda op, x: op(x[:, :1], x, x, jnp.array([8, 3])), x),
            "matmul": (lambda op, x: op(x, jnp.asarray(weight)), rows),
            "quantized_matmul": (lambda op, x: op(x, mw.quantize(jnp.asarray(weight), "nf4")), rows),
        }
        for op, (call, given) in calls.items():

            def loss(kernel, x, op=op, call=call):
                return jnp.sin(call(partial(getattr(mw.ops, op), implementation=kernel), x)).sum()

            ours, reference = (jax.jit(jax.value_and_grad(partial(loss, name))) for name in ("pallas", "reference"))
            program = ours.lower(given).compile()
            assert "all-gather" not in program.as_text(), op
            for a, b in zip(program(given), reference(given), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4, err_msg=op)
