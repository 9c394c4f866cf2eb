"""The Triton kernels of hybrids and of attention with sinks, in the interpreter."""

import pytest

from meshwright.descriptions import Call
from meshwright.kernels.comparison import skipping_first_use_checks
from meshwright.kernels.dispatch import select_kernel
from recurrent_suite import RecurrentSuite


@pytest.fixture(autouse=True)
def _unchecked():
    with skipping_first_use_checks():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["triton"])
class TestTriton(RecurrentSuite):
    pass


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(("op", "widest"), [("attention", 256), ("decode_attention", 256), ("gated_delta_rule", 128)])
def test_what_is_too_wide_for_triton_goes_to_the_portable_kernel(op, widest, framework):
    """In f16, since the CPU's own kernels decline that, as they do a GPU's arrays."""
    calls = [Call(op, framework, "cpu", "float16", width, frozenset()) for width in (widest, 2 * widest)]
    assert [select_kernel(call).entry.description.name for call in calls] == ["triton", "portable"]
