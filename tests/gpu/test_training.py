"""A tiny model on the Triton kernels, against the references."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
import tiny
import tiny_hybrids
from choosing import slow
from commands import assert_same_log, log_of

OPS = ("attention", "gated_activation", "linear_cross_entropy", "norm", "quantized_matmul")


@pytest.mark.parametrize(
    ("framework", "family"),
    [
        ("torch", "mixtral"),
        ("jax", "llama"),
        slow("torch", "gemma2"),
        slow("jax", "mixtral"),
        slow("jax", "qwen3_5_text"),
    ],
)
def test_it_trains_with_the_references_losses(command, files, tmp_path, monkeypatch, framework, family):
    named = [op for op in OPS if (family, framework, op) != ("mixtral", "torch", "gated_activation")]
    if family == "qwen3_5_text":
        base = tiny_hybrids.save(tmp_path / "base", family)
        named += ["gated_delta_rule", "short_convolution"]
    else:
        experts = {"num_local_experts": 3} if family == "mixtral" else {}
        base = tiny.save(tmp_path / "base", family, num_hidden_layers=1, **experts)
    keys = {
        "framework": framework,
        "device": "cpu",
        "precision__name": "32-true",
        "quant__name": "nf4",
        "lora__rank": 4,
    }
    keys |= {"data__seq_len": 64, "data__batch_size": 2, "train__steps": 3, "optimizer__lr": 0.01}
    for name in ("triton", "reference"):
        kernels = {f"kernels__{op}": name for op in named}
        command("train", "--model", base, "--data", files[0], "--out", tmp_path / name, **keys, **kernels)
        monkeypatch.delenv("MESHWRIGHT_INTERPRET", raising=False)
    assert_same_log(log_of(tmp_path / "triton"), log_of(tmp_path / "reference"))


def on_a_mesh(plan):
    """For each op, whether its program gathers, and its values and gradients beside the reference's."""
    jax.config.update("jax_num_cpu_devices", 4)
    with mw.start(plan.replace({"mesh": "fsdp:2,tp:2"})) as run:
        x = run.constrain(jax.random.normal(jax.random.key(0), (2, 8, 4, 32)), "batch", "length", "heads", None)
        weight, angles = mw.quantize(jnp.cos(x[0, :, 0]), "nf4"), jnp.ones((8, 16))
        head = run.constrain(np.float32(np.arange(192).reshape(6, 32) / 99), "vocab", None)
        rows, targets = run.constrain(x[:, :, 0], "batch", "length", None), run.shard_batch(np.ones((2, 8), np.int32))
        taps = jnp.cos(jnp.arange(96.0)).reshape(32, 3)
        calls = {
            "attention": (lambda op, x: op(x, x[:, :, ::2], x[:, :, ::2], causal=True), x),
            "decode_attention": (lambda op, x: op(x[:, :1], x, x, jnp.array([8, 3])), x),
            "gated_activation": (lambda op, x: op(x, x), run.constrain(rows, "batch", "length", "mlp")),
            "gated_delta_rule": (
                lambda op, x: op(x, x, x, -abs(x[..., 0]), jnp.cos(x[..., 1]) ** 2, normalize=True),
                x,
            ),
            "linear_cross_entropy": (lambda op, x: op(x, head, targets), rows),
            "norm": (lambda op, x: op(x, angles.ravel()[:32]), x),
            "quantized_matmul": (lambda op, x: op(x, weight), rows),
            "rotary": (lambda op, x: op(x, angles, angles), x),
            "short_convolution": (lambda op, x: op(x, taps), run.constrain(rows, "batch", "length", "mlp")),
            "softmax": (lambda op, x: op(x.swapaxes(1, 2), causal=True), x),
        }
        found = {}
        for op, (call, given) in calls.items():

            def both(kernel, op=op, call=call):
                def loss(x):
                    return jnp.sin(call(lambda *a, **k: getattr(mw.ops, op)(*a, **k, implementation=kernel), x)).sum()

                return jax.jit(jax.value_and_grad(loss))

            program = both("triton").lower(given).compile()
            found[op] = "all-gather" in program.as_text(), *jax.device_get([program(given), both("reference")(given)])
    return found


def test_on_a_mesh_jax_gathers_nothing():
    code = f"import runpy; runpy.run_path({__file__!r})['check_mesh']()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(tiny.__file__).parent, check=True)


def check_mesh():
    for op, (gathers, found, wanted) in on_a_mesh(mw.Plan(framework="jax", device="cpu")).items():
        assert not gathers, op
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4, err_msg=op)
    mesh, x, weight = jax.make_mesh((4,), ("a",)), jnp.sin(jnp.arange(64.0)).reshape(4, 16), jnp.arange(16.0)

    def own(kernel):
        """A user's own shard_map, which checks what varies by device."""
        norm = jax.shard_map(
            partial(mw.ops.norm, implementation=kernel), mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
        )
        with jax.set_mesh(mesh):
            return jax.jit(jax.grad(lambda *both: jnp.sin(norm(*both)).sum(), (0, 1)))(
                jax.device_put(x, jax.P("a")), weight
            )

    for a, b in zip(own("triton"), own("reference"), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)
