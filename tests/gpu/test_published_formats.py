"""The Triton kernels on the formats that published checkpoints keep, in the interpreter."""

import pytest

from meshwright.testing import check_kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("quantizer", ["int4-zp", "int8-zp", "mxfp4", "nvfp4"])
def test_the_kernels_read_them(quantizer):
    ops = ["quantized_matmul", "grouped_matmul"]
    assert check_kernels("triton", ops=ops, frameworks=["torch"], quantizer=quantizer) == []


def test_the_kernels_decline_activation_order():
    with pytest.raises(AssertionError, match=r"Every case .* it reads only"):
        check_kernels("triton", ops=["quantized_matmul"], frameworks=["torch"], quantizer="int4-actorder")
