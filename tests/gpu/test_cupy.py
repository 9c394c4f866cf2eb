"""PyTorch beside CuPy. All but the refusals need a GPU, and CuPy."""

import numpy as np
import pytest
import torch

import meshwright as mw
from meshwright_kernels_gpu import from_cupy, shared_with_cupy, to_cupy


@pytest.fixture
def cupy():
    if not torch.cuda.is_available():
        pytest.skip("CuPy needs a GPU.")
    return pytest.importorskip("cupy")


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(mw.UsageError, match="a tensor on cpu"):
        to_cupy(torch.ones(2))
    with pytest.raises(mw.UsageError, match="negative strides"):
        from_cupy(np.ones(3)[::-1])


def test_arrays_pass_both_ways_without_a_copy(cupy):
    tensor = torch.arange(12.0, device="cuda").view(3, 4).T.requires_grad_()
    with shared_with_cupy():
        array = to_cupy(tensor)
        array *= 2
        again = from_cupy(array[1:])
    assert again.data_ptr() == tensor[1:].data_ptr()
    assert again.stride() == tensor.stride()
    assert tensor.T.flatten().tolist() == list(range(0, 24, 2))


def test_both_launch_on_one_stream(cupy):
    stream = torch.cuda.Stream()
    before = cupy.cuda.get_current_stream().ptr
    with shared_with_cupy(stream):
        assert cupy.cuda.get_current_stream().ptr == torch.cuda.current_stream().cuda_stream == stream.cuda_stream
        tensor = torch.zeros(2**24, device="cuda")
        array = to_cupy(tensor)
        for _ in range(20):
            tensor += 1
            array *= 2
        assert (tensor == 2**21 - 2).all()
    assert cupy.cuda.get_current_stream().ptr == before


def test_cupy_takes_its_memory_from_torchs_pool(cupy):
    before = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    with shared_with_cupy():
        array = cupy.zeros(2**22, cupy.uint8)
    assert torch.cuda.memory_allocated() == before[0] + 2**22
    assert cupy.get_default_memory_pool().used_bytes() == before[1]
    del array
    assert torch.cuda.memory_allocated() == before[0]
