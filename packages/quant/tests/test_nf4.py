import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb

import meshwright as mw

ARRAYS = [np.asarray, torch.asarray, jnp.asarray]


@pytest.mark.parametrize("array", ARRAYS)
def test_the_first_code_is_the_high_nibble(array):
    quantized = mw.quantize(array(np.float32([[-1, 1] + [0] * 62])), "nf4")
    assert (quantized.codes[0, :2].tolist(), quantized.scales.tolist(), quantized.shape) == (
        [0x0F, 0x77],
        [[1]],
        (1, 64),
    )


@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_bitsandbytes(dtype, block_size):
    weight = torch.randn(1100, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    codes, state = bnb.quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
    ours = mw.quantize(weight, "nf4", block_size=block_size)
    assert torch.equal(ours.codes.flatten(), codes.flatten())
    assert torch.equal(ours.scales.flatten(), state.absmax)
    if dtype == torch.float32:
        assert torch.equal(ours.dequantize(), bnb.dequantize_4bit(codes, state))


@pytest.mark.parametrize("seed", range(8))
def test_bytes_are_equal_in_every_framework_for_any_shape_stride_and_size(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.choice([1, 7, 700])), int(rng.choice([1, 63, 65, 192]))
    sizes = rng.choice([0, 1e-42, 2e-38, 1e-20, 1, 3e38], (1, rows))
    strided = np.float32(rng.uniform(-1, 1, (width, rows)) * sizes).T
    wanted = mw.quantize(strided.copy(), "nf4")
    jitted = jax.jit(lambda weight: mw.quantize(weight, "nf4"))(strided)
    for got in (*(mw.quantize(array(strided), "nf4") for array in ARRAYS), jitted):
        assert np.array_equal(got.codes, wanted.codes)
        assert np.array_equal(got.scales, wanted.scales)
        # Half the widest gap between two levels, and what counts as zero.
        bound = 0.152 * np.abs(strided).max(axis=1, keepdims=True) + 1.2e-38
        assert (np.abs(np.asarray(got.dequantize()) - strided) <= bound).all()


@pytest.mark.parametrize("array", ARRAYS)
def test_zeros_stay_zero_and_a_stack_is_its_layers(array):
    stack = np.float32(np.random.default_rng(0).standard_normal((3, 5, 70)))
    stack[1] = 0
    dense = np.asarray(mw.quantize(array(stack), "nf4").dequantize())
    assert np.array_equal(dense, [mw.quantize(layer, "nf4").dequantize() for layer in stack])
    assert not dense[1].any()


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(array, bad):
    with pytest.raises(mw.UsageError, match="NaN or infinity"):
        mw.quantize(array(np.float32([[1, bad]])), "nf4")


def test_bad_options_are_refused():
    with pytest.raises(mw.UsageError, match="multiple of 2"):
        mw.quantize(np.ones(4), "nf4", block_size=3)
    with pytest.raises(mw.UsageError, match="rows of floats"):
        mw.quantize(np.ones(4, int), "nf4")
