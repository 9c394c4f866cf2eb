"""Runs the cases of nnx_on_meshes.py in a process of their own, since JAX fixes its devices once."""

import pytest

import forked
import nnx_on_meshes

CASES = [name for name in vars(nnx_on_meshes) if name.startswith("case_")]
SLOW = ("case_attention_is_split_by_head", "case_a_layers_own_code_sees_whole_arrays")


@pytest.fixture(scope="module")
def failures(request):
    cases = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    return forked.run(1, nnx_on_meshes.run_all, cases)[0]


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_case(failures, case):
    assert failures[case] is None, failures[case]
