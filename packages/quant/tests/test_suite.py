import pytest

from choosing import slow
from meshwright.testing import check_quantizer
from meshwright_quant.plugin import meshwright_quantizers

# By the name's first word: a little above the error of that format on normal weights.
ERRORS = {"nf4": 0.1, "fp4": 0.13, "int8": 0.008, "fp8": 0.03, "int4": 0.11, "mxfp4": 0.13, "nvfp4": 0.11}
SLOW = ("nf4-dq", "fp4", "int8-zp", "int8-actorder", "int4-zp", "nvfp4")


@pytest.mark.parametrize("name", [slow(it.name, when=it.name.startswith(SLOW)) for it in meshwright_quantizers()])
def test_the_shared_suite(name):
    check_quantizer(name, error=ERRORS[name.partition("-")[0]])


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_the_shared_suite_with_options(name):
    check_quantizer(name, error=ERRORS[name], frameworks=["torch"], block_size=16, fit=True, train=True)


@pytest.mark.parametrize("name", ["int4-zp", "mxfp4"])
def test_the_shared_suite_in_training(name):
    check_quantizer(name, error=ERRORS[name.partition("-")[0]], frameworks=["torch"], train=True)
