"""The kernels, compiled for GPUs that are not here."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import meshwright as mw
from choosing import slow
from meshwright.cli import main
from meshwright.kernels.comparison import skipping_first_use_checks
from meshwright.quantized import dequantize
from meshwright.testing import kernel_cases
from meshwright_kernels_gpu import entries
from meshwright_kernels_gpu.bench.torch import compiling
from meshwright_kernels_gpu.chips import SHARED_KIB, Chip
from meshwright_kernels_gpu.launching import in_mode
from meshwright_kernels_gpu.launching import jax as jax_backend
from meshwright_kernels_gpu.support import INNER_OPS, OPS


def assert_sound(rows):
    assert rows
    for row in rows:
        assert row["problem"] is None, row
        is_matmul = row["kernel"] == "multiply" and "few rows" not in row["label"]
        if row["arch"] == "sm_90" and (is_matmul or re.search(r"heads of (64|128)", row["label"])):
            assert {"QGMMA" if "FP8" in row["label"] else "HGMMA", "LDGSTS"} <= set(row["instructions"]), row
            assert row["spilled"] == 0, row


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_tile_compiles_within_shared_memory(architecture):
    assert_sound(compiling.binaries(architecture, OPS + INNER_OPS))


@pytest.mark.parametrize(
    ("architecture", "label"),
    [
        ("sm_90", "heads of 128"),
        ("sm_90", "many rows"),
        ("sm_90", "FP8"),
        ("sm_86", "heads of 256"),
        slow("sm_100", "experts"),
        ("gfx942", "few rows"),
    ],
)
def test_a_sample_does(monkeypatch, architecture, label):
    first = next(work for work in compiling._workloads() if label in work[1])
    monkeypatch.setattr(compiling, "_workloads", lambda: [first])
    assert_sound(compiling.binaries(architecture, OPS + INNER_OPS, first_only=True))


def test_the_command_prints_the_table_and_fails_on_a_tile_that_is_too_large(monkeypatch):
    flags = "bench", "kernels", "--compile", "--arch=sm_86", "--op=softmax"
    result = CliRunner().invoke(main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "| `softmax_backward` | " in result.stdout
    monkeypatch.setitem(SHARED_KIB, "sm_86", 0)
    result = CliRunner().invoke(main, flags, catch_exceptions=False)
    assert result.exit_code == 1, result.output
    assert "more than sm_86 can share" in result.stderr


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def quantized(name, *shape):
    return jax.eval_shape(lambda x: mw.quantize(x, name), shaped(*shape))


RULE = dict.fromkeys(("window", "segment_ids", "kv_segment_ids", "mask", "bias", "softcap", "seed"))
RULE |= {"causal": True, "scale": 0.1, "q_offset": 0, "dropout": 0.0, "return_lse": False}
X = shaped(1024, 1024)
IDS = shaped(1024, dtype=jnp.int32)
ANGLES = shaped(1, 1024, 64, dtype=jnp.float32)
HEADS = shaped(2, 1024, 32, 128)
FP8 = shaped(1024, 1024, dtype=jnp.float8_e4m3fn)
SCALES = shaped(1024, dtype=jnp.float32)
GATES = shaped(2, 1024, 32, dtype=jnp.float32)
CACHE = quantized("int8", 2, 1024, 4, 128)
# The arrays, the options, and how many kernels have matmuls.
LOWERED = {
    "attention": ((HEADS,) * 3, RULE, 3),
    "decode_attention": (
        (shaped(2, 1, 4, 4, 128), CACHE, CACHE, shaped(2, dtype=jnp.int32), None),
        {"window": None, "softcap": None, "scale": 0.1},
        1,
    ),
    "gated_activation": ((X, X), {"activation": "gelu"}, 0),
    "gated_delta_rule": (
        (HEADS, HEADS, HEADS, GATES, GATES, None, None),
        {"scale": 0.1, "norm_eps": 1e-6, "return_state": False},
        6,
    ),
    "grouped_matmul": ((X, shaped(4, 1024, 1024), shaped(4, dtype=jnp.int32)), {}, 2),
    "linear_cross_entropy": ((X, shaped(16384, 1024), IDS), {"bias": None, "scale": 1.0, "softcap": None}, 0),
    "norm": ((X, SCALES, None), {"kind": "rmsnorm", "eps": 1e-6, "zero_centered": False}, 0),
    "quantized_matmul": ((X, quantized("nf4-dq", 1024, 1024)), {}, 2),
    "rotary": ((HEADS, ANGLES, ANGLES), {"interleaved": False}, 0),
    "scaled_matmul": ((FP8, FP8, SCALES, SCALES), {"dtype": "bfloat16"}, 1),
    "short_convolution": ((shaped(2, 1024, 1024), shaped(1024, 4), None, None), {"activation": "silu"}, 0),
    "softmax": ((HEADS, shaped(1, 1, 32, 128, dtype=bool)), {"scale": 0.1, "causal": True}, 0),
}


@pytest.mark.parametrize("op", [slow(op, when=op == "gated_delta_rule") for op in LOWERED])
def test_jax_lowers_it_for_cuda_and_keeps_its_loads(monkeypatch, op):
    (arrays, options, matmuls) = LOWERED[op]
    texts = []
    jax_backend._jax_triton()
    library = importlib.import_module("jax_triton.triton_lib")
    build = library.compile_ttir_inplace

    def recording_build(*args):
        texts.append(build(*args))
        return texts[-1]

    monkeypatch.setattr(library, "compile_ttir_inplace", recording_build)

    def both(x, *others):
        y, pull_back = jax.vjp(
            lambda x: getattr(entries, op)(x, *([x, x] if op == "attention" else others), **options), x
        )
        return y, pull_back(y)

    with in_mode(target=Chip("sm_90")):
        assert "triton_kernel_call" in jax.jit(both).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    with_matmuls = [text.binary for text in texts if "mma" in text.binary]
    assert len(with_matmuls) == matmuls
    # Loads are asynchronous only in a loop, which one of the delta rule's kernels lacks.
    assert all(re.search(r"cp\.async\.cg.*0x10", ptx) for ptx in with_matmuls if "delta_chunks" not in ptx)
    assert matmuls or all("ld.global.v4" in text.binary for text in texts)


def lower_for_cuda(case):
    op = dequantize if case.op == "dequantize" else getattr(mw.ops, case.op)
    arguments = {name: jnp.asarray(x) if isinstance(x, np.ndarray) else x for name, x in case.arguments.items()}
    for name, options in case.quantized.items():
        arguments[name] = mw.quantize(case.arguments[name], **options).converted(jnp.asarray)

    def forward_backward(inputs):
        results, pull_back = jax.vjp(lambda inputs: op(**inputs, **arguments, implementation="triton"), inputs)
        return results, pull_back(results)

    inputs = {name: shaped(*x.shape) for name, x in case.inputs.items()}
    jax.jit(forward_backward).trace(inputs).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    "op", [slow(op, when=op in ("gated_delta_rule", "short_convolution")) for op in OPS + INNER_OPS]
)
def test_the_compiler_accepts_every_shared_case(monkeypatch, op):
    """The interpreter accepts more than Triton's front end does. The rest of the compiler is left out."""
    jax_backend._jax_triton()
    library = importlib.import_module("jax_triton.triton_lib")
    built = []
    monkeypatch.setattr(library, "_COMPILED_KERNEL_CACHE", {})
    nothing = library.CompilationResult("", "kernel", 0, None, None)
    monkeypatch.setattr(library, "compile_ttir_inplace", lambda *_: built.append(op) or nothing)
    for case in kernel_cases(op)[5 * (op == "attention") :]:
        with in_mode(target=Chip("sm_90")), skipping_first_use_checks():
            lower_for_cuda(case)
    assert built


def test_an_odd_block_size_fits_a_consumer_card(monkeypatch):
    def work(kernel):
        return kernel(compiling._meta(1, 4096).detach(), compiling._quantized("nf4", 4096, 4096, block_size=96))

    monkeypatch.setattr(compiling, "_workloads", lambda: [("quantized_matmul", "", work)])
    assert_sound(compiling.binaries("sm_86", OPS, first_only=True))
