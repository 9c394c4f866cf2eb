import pytest

from choosing import slow
from meshwright.registry import registry
from meshwright_kernels_cpu import library

SETS = library.available()


# The best set runs these tests under the sanitizer, and as it is built it serves every other test.
@pytest.fixture(params=[slow(name, when=name == SETS[-1] != "portable") for name in SETS])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, request.param)
    forget_choices()
    yield request.param
    forget_choices()


def forget_choices():
    library.instruction_set.cache_clear()
    registry().cache.clear()
