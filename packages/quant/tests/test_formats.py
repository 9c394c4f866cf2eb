import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import meshwright as mw
from choosing import slow
from either import ARRAYS, distance, numpy

# The largest error, as a share of a row's largest magnitude: half the widest gap between two levels, and a little
# for a scale in a byte. A fitted scale may cut the largest weight.
BOUNDS = {"nf4": 0.152, "nf4-dq": 0.157, "fp4": 0.167, "fp4-dq": 0.172, "int8": 0.00394, "fp8": 0.0358}
each_array = pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
each_format = pytest.mark.parametrize("name", BOUNDS)


def normal(*shape):
    return np.float32(np.random.default_rng(0).standard_normal(shape))


@each_array
def test_the_first_code_is_the_high_nibble(array):
    quantized = mw.quantize(array(np.float32([[-1, 1] + [0] * 62])), "nf4")
    assert (quantized.codes[0, :2].tolist(), quantized.scales.tolist()) == ([0x0F, 0x77], [[1]])


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize(("dtype", "block_size"), [(torch.float32, 64), (torch.bfloat16, 128)])
def test_four_bits_equal_bitsandbytes(name, dtype, block_size):
    from bitsandbytes import functional as bnb

    weight = torch.asarray(normal(1100, 256)).to(dtype)
    codes, state = bnb.quantize_4bit(weight, blocksize=block_size, quant_type=name)
    ours = mw.quantize(weight, name, block_size=block_size)
    assert torch.equal(ours.codes.flatten(), codes.flatten())
    assert torch.equal(ours.scales.flatten(), state.absmax)
    if dtype == torch.float32:
        assert torch.equal(ours.dequantize(), bnb.dequantize_4bit(codes, state))


@pytest.mark.parametrize("block_size", [None, 32])
def test_eight_bits_follow_their_formulas(block_size):
    weight = normal(9, 96)
    blocks = weight.reshape(9, -1, block_size or 96)
    for name, largest, cast in (("int8", 127, np.rint), ("fp8", 448, ml_dtypes.float8_e4m3fn)):
        scales = np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / largest)
        ours = mw.quantize(weight, name, block_size=block_size)
        assert np.array_equal(ours.scales, scales[..., 0])
        assert np.array_equal(ours.dequantize(), (np.float32(cast(blocks * (1 / scales))) * scales).reshape(9, 96))
    assert mw.quantize(np.float32([[127, 0.5, 1.5, 2.5, -2.5]]), "int8").codes.tolist() == [[127, 0, 2, 2, -2]]


@pytest.mark.parametrize(
    ("name", "seed"),
    # Seed 3 fits the scales, which JAX takes long to compile.
    [slow(it, n, when=n != (3 if it in ("nf4", "int8") else 1)) for it in BOUNDS for n in range(4)],
)
def test_bytes_are_equal_in_every_framework_for_any_shape_stride_and_size(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    rows = (1, 7, 700, 300)[seed]
    width = int(rng.choice([1, 63, 65, 192]))
    options = {"fit": seed == 3} | ({"block_size": int(rng.choice([2, 32, 100]))} if seed % 2 else {})
    sizes = rng.choice([0, 1e-42, 2e-38, 1e-35, 1e-20, 1, 3e38], (1, rows))
    strided = np.float32(rng.uniform(-1, 1, (width, rows)) * sizes).T
    wanted = mw.quantize(strided.copy(), name, **options)
    jitted = jax.jit(lambda weight: mw.quantize(weight, name, **options))(strided)
    for got in (*(mw.quantize(array(strided), name, **options) for array in ARRAYS.values()), jitted):
        for role, part in got.parts().items():
            assert numpy(part).tobytes() == wanted.parts()[role].tobytes(), role
        dense = numpy(got.dequantize())
        assert np.isfinite(dense).all()
        if not options["fit"]:
            largest = np.abs(strided).max(axis=None if name.endswith("dq") else 1, keepdims=True)
            # A block whose scale would be subnormal counts as zero.
            assert (np.abs(dense - strided) <= BOUNDS[name] * largest + 448 * 1.2e-38).all()


@pytest.mark.parametrize(
    ("name", "bound"), [("int4-zp", 0.07), slow("int8-actorder", 0.004), ("mxfp4", 0.25), slow("nvfp4", 0.2)]
)
def test_zero_points_and_byte_scales_at_any_magnitude(name, bound):
    sizes = np.array([0, 1e-42, 2e-38, 1e-35, 1e-20, 1, 1e38])[:, None]
    weight = np.float32(
        np.random.default_rng(0).uniform([[[-1]], [[0]], [[-1]]], [[[1]], [[1]], [[0]]], (3, 7, 65)) * sizes
    )
    wanted = mw.quantize(weight, name)
    for array in ARRAYS.values():
        got = mw.quantize(array(weight), name)
        for role, part in got.parts().items():
            assert numpy(part).tobytes() == wanted.parts()[role].tobytes(), role
        largest = np.abs(weight).max(axis=(1, 2) if name == "nvfp4" else 2, keepdims=True)
        assert (np.abs(numpy(got.dequantize()) - weight) <= bound * largest + 448 * 1.2e-38).all()
        for bad in (np.nan, np.inf):
            with pytest.raises(mw.UsageError, match="NaN or infinity"):
                mw.quantize(array(np.float32([[1, bad]])), name)


def test_mxfp4_rounds_as_e2m1_does():
    values = np.float32([np.arange(-60, 60) / 8])
    quantized = mw.quantize(values * 2**-9, "mxfp4", block_size=120)
    assert quantized.scales.tolist() == [[127 - 9]]
    assert np.array_equal(quantized.dequantize() * 2**9, values.astype(ml_dtypes.float4_e2m1fn).astype(np.float32))


@each_format
def test_a_fitted_scale_lowers_the_error_at_the_same_size(name):
    weight = normal(64, 256)
    plain, fitted = (mw.quantize(weight, name, block_size=64, fit=fit) for fit in (False, True))
    assert [part.nbytes for part in plain.parts().values()] == [part.nbytes for part in fitted.parts().values()]
    assert distance(fitted.dequantize(), weight) < 0.97 * distance(plain.dequantize(), weight)


def test_double_quantization_keeps_the_codes_and_survives_an_outlier():
    weight = normal(512, 1024)
    weight[0, 0] = 1e4
    plain = mw.quantize(weight, "nf4")
    double = mw.quantize(weight, "nf4-dq")
    assert np.array_equal(plain.codes, double.codes)
    assert 8 * sum(part.nbytes for part in double.parts().values()) / weight.size == pytest.approx(4.14, abs=0.005)
    assert distance(double.dequantize()[1:], weight[1:]) < 1.01 * distance(plain.dequantize()[1:], weight[1:])


@each_array
@each_format
def test_zeros_stay_zero_a_stack_is_its_layers_and_what_is_not_finite_is_refused(array, name):
    stack = normal(3, 5, 70)
    stack[1] = 0
    stack[2, 0] = 0
    dense = numpy(mw.quantize(array(stack), name).dequantize())
    assert np.array_equal(dense, [mw.quantize(layer, name).dequantize() for layer in stack])
    assert not dense[stack == 0].any()
    for bad in (np.nan, np.inf):
        stack[0, 3, 69] = bad
        with pytest.raises(mw.UsageError, match="NaN or infinity"):
            mw.quantize(array(stack), name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nf4", {"block_size": 3}, "multiple of 2"),
        ("nf5", {}, "nf4"),
        ("int4-zp", {"fit": True}, "no fitted scales"),
        ("nvfp4", {"fit": True}, "too coarse"),
        ("int8", {"ignore": ["q"]}, "for the layers of a model"),
        ("int8-training", {"block_size": 4}, 'Use the name "int8"'),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(mw.UsageError, match=message):
        mw.quantize(np.ones(4), name, **options)


def test_integers_are_refused():
    with pytest.raises(mw.UsageError, match="rows of floats"):
        mw.quantize(np.ones(4, int), "nf4")
