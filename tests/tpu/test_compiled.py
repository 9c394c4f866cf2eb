"""libtpu compiles the kernels, and whole training steps, for TPUs that are not here."""

import json
import math
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from choosing import slow
from meshwright import ops, quantize
from meshwright.accelerators.topologies import GENERATIONS, Topology
from meshwright.accelerators.topologies.jax import devices_of
from meshwright.testing import kernel_cases
from meshwright_kernels_tpu.bench.jax.compiling import compile_for
from meshwright_kernels_tpu.bench.jax.programs import Program, Sizes, programs
from meshwright_kernels_tpu.support import OPS

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
EVERY = {
    f"{each.name}, {dtype}": each
    for op in OPS
    for dtype in ("bfloat16", "float32")
    for each in programs(op, Sizes(), dtype)
}
SAMPLE = [
    ("v4", "causal, 32768 tokens, heads of 128, bfloat16"),
    ("v6e", "packed, window, soft cap, 32768 tokens, heads of 64, bfloat16"),
    ("v5e", "decoding, int8, pages of 128, heads of 128, bfloat16"),
    ("v5p", "decoding, dense, pages of 16, heads of 64, bfloat16"),
    ("v4", "int8, 1 x 8192 x 28672, float32"),
    ("v5p", "dense, 1 x 8192 x 28672, bfloat16"),
    ("v5e", "nf4, 1 x 8192 x 28672, bfloat16"),
    ("v6e", "8 experts, dense, 4096 x 8192 x 8192, bfloat16"),
]


def run(*arguments):
    """In a process of its own, as libtpu reads its settings once."""
    done = subprocess.run([sys.executable, "-m", "meshwright", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("generation", "name"), SAMPLE)
def test_a_sample_of_the_kernels_compiles_at_real_sizes(generation, name):
    program = EVERY[name]
    compiled = compile_for(generation, program.function("pallas"), jax.eval_shape(program.arrays))
    assert f"meshwright_{program.op}" in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("generation", GENERATIONS)
def test_all_of_them_do(generation):
    report = json.loads(run("bench", "kernels", "tpu", "--compile", "--generation", generation, "--json"))
    assert sorted(report["compiled"][generation]) == sorted(EVERY)


@pytest.mark.slow
@pytest.mark.parametrize("generation", ["v4", "v6e"])
@pytest.mark.parametrize("case", [case for op in OPS for case in kernel_cases(op)], ids=str)
def test_so_do_the_shared_cases_with_their_odd_sizes(case, generation):
    arrays = {name: jnp.asarray(x, jnp.bfloat16) for name, x in case.inputs.items()}
    arrays |= {name: jnp.asarray(x) for name, x in case.arguments.items() if hasattr(x, "shape")}
    arrays |= {name: quantize(arrays[name], **options) for name, options in case.quantized.items()}
    options = {name: x for name, x in case.arguments.items() if name not in arrays}
    function = Program(case.label, case.op, dict, options, tuple(case.inputs)).function("pallas")
    assert f"meshwright_{case.op}" in compile_for(generation, function, arrays).as_text()


@pytest.mark.slow
def test_attention_needs_no_more_bundles_than_jax_own():
    for row in json.loads(run("bench", "kernels", "tpu", "--bundles", "--json"))["bundles"]:
        assert row["forward"] <= row["flash forward"], row
        assert row["backward"] <= min(row["splash backward"], row["splash backward, fused"]), row


def test_they_work_in_a_users_own_shard_map_and_decline_f16():
    mesh = jax.sharding.Mesh(devices_of(Topology("v5e", (2, 2))), ("rows",))

    def loss(x, weight):
        mixed = ops.attention(x, x, x, causal=True)
        return jax.lax.psum(ops.matmul(mixed, weight, implementation="pallas").sum(), "rows")

    def shapes(dtype):
        placed = partial(jax.NamedSharding, mesh)
        x = jax.ShapeDtypeStruct((4, 128, 2, 128), dtype, sharding=placed(jax.P("rows")))
        return x, jax.ShapeDtypeStruct((128, 128), dtype, sharding=placed(jax.P()))

    step = jax.jit(
        jax.grad(jax.shard_map(loss, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P()), (0, 1))
    )
    assert "meshwright_attention_backward" in step.lower(*shapes(jnp.bfloat16)).compile().as_text()
    with pytest.raises(ValueError, match="and not float16"):
        step.lower(*shapes(jnp.float16))


@pytest.fixture
def plan(tmp_path):
    def planned(topology, *flags, **keys):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
        settings = [flag for key, value in keys.items() for flag in ("--set", f"{key.replace('__', '.')}={value}")]
        return run("plan", "--model", tmp_path, "--hardware", topology, "--compile", *flags, *settings)

    return planned


def assert_the_planner_is_near(found):
    assert found["bytes_per_device"]["total"] == pytest.approx(found["compiled"]["bytes_per_device"]["total"], rel=0.2)


@pytest.mark.slow
def test_qlora_of_8b_compiles_for_a_v5e_slice(plan):
    keys = {"quant__name": "nf4", "lora__rank": 16, "data__seq_len": 2048, "data__batch_size": 4}
    found = json.loads(plan("v5e:4x4", "--json", mesh="fsdp:4,tp:4", **keys))
    kernels = ["attention_backward", "attention_forward", "quantized_matmul"]
    assert found["compiled"]["kernels"] == [f"meshwright_{name}" for name in kernels]
    assert_the_planner_is_near(found)


@pytest.mark.parametrize("remat", ["none", slow("full")])
def test_full_training_of_8b_compiles_for_two_v5p_slices_between_which_only_gradients_go(plan, remat):
    keys = {"data__seq_len": 3072, "data__batch_size": 4, "model__remat": remat}
    found = json.loads(plan("v5p:2x2x2", "--slices=2", "--json", mesh="dp:2,fsdp:2,tp:4", **keys))
    assert found["compiled"]["kernels"] == ["meshwright_attention_backward", "meshwright_attention_forward"]
    assert_the_planner_is_near(found)
    # What tp sends is activations, in bf16. Each of these is a device's eighth of a matrix, or a norm's weights.
    matrices = {math.prod(each["shape"][-2:]) // 8 for each in found["parameters"]}
    assert found["compiled"]["between_slices"]
    for transfer in found["compiled"]["between_slices"]:
        assert (transfer["kind"], transfer["dtype"]) == ("all_reduce", "f32")
        assert transfer["elements"] in matrices or transfer["elements"] <= 2 * LLAMA_8B["hidden_size"]


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_told_in_the_compilers_words(plan):
    printed = plan("v5e:1x1", data__seq_len=256, data__batch_size=1)
    assert "The compiler finds that it does not fit" in printed
    assert "hbm" in printed.lower()
