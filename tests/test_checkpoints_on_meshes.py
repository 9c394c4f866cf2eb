"""A store on four devices: four PyTorch processes, or two of JAX with two devices each."""

import pytest

import checkpointed
import meshwright as mw
import tiny

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.mark.parametrize(("framework", "workers"), [("torch", 4), pytest.param("jax", 2, marks=pytest.mark.slow)])
def test_the_cases(tmp_path, subtests, framework, workers):
    tiny.save(tmp_path / "base", "mixtral", num_local_experts=4, num_hidden_layers=1)
    plan = mw.Plan(framework=framework, executor={"workers": workers}, precision={"name": "32-true"})
    failures = mw.launch(checkpointed.run_all, plan, tmp_path)
    for case in checkpointed.cases(framework):
        with subtests.test(case):
            assert not any(found[case] for found in failures), "\n".join(str(found[case]) for found in failures)
