"""The recurrent ops and attention sinks on four devices: four processes in PyTorch, and two in JAX."""

import pytest

import meshwright as mw
import recurrent_on_meshes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_workers")]

MESHES = [("sp:4", "ring"), ("sp:4", "all_to_all"), ("sp:2,tp:2", "ring")]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_they_equal_one_device(framework):
    plan = mw.Plan(framework=framework, executor={"workers": 4 if framework == "torch" else 2})
    meshes = [*MESHES, ("fsdp:2,tp:2", "ring")] if framework == "jax" else MESHES
    for rank in mw.launch(recurrent_on_meshes.run_all, plan, meshes):
        failures = [f"{mesh}, {name}: {text}" for mesh, failed in rank.items() for name, text in failed.items()]
        assert not failures, "\n".join(failures)
