"""Optimizers, steps and extensions on four devices: four processes in PyTorch, and two in JAX."""

from functools import cache

import pytest

import looping
import meshwright as mw
from choosing import chosen, slow

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    @cache
    def of(framework):
        plan = mw.Plan(framework=framework, executor={"workers": 4 if framework == "torch" else 2})
        cases = [case for own, case in chosen(request, "framework", "case") if own == framework]
        return mw.launch(looping.run_all, plan, tmp_path_factory.mktemp(framework), cases)

    return of


@pytest.mark.parametrize(
    ("framework", "case"),
    [
        slow(it, case, when="each_optimizer" in case or (it == "jax" and "optimizer" in case))
        for it in ("torch", "jax")
        for case in looping.cases()
    ],
)
def test_case(failures, framework, case):
    for rank in failures(framework):
        assert rank[case] is None, rank[case]
