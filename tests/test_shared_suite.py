"""The shared suites that need several packages. Each package's test_suite.py has the others."""

import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import meshwright as mw
from choosing import slow
from meshwright.descriptions import Strategy
from meshwright.registry import registry
from meshwright.testing import check_kernels, check_strategy, installed
from meshwright.testing.model import Model

pytestmark = pytest.mark.usefixtures("forked_workers")

PLANS = {
    "dp": {"mesh": {"dp": 2}},
    "zero": {"mesh": {"dp": 2}, "sharding": {"zero": 2}},
    "fsdp": {"mesh": {"fsdp": 2}},
    "tp": {"mesh": {"tp": 2}},
    "sp": {"mesh": {"sp": 2}},
    "pp": {"mesh": {"pp": 2}},
    "ep": {"mesh": {"ep": 2}},
}
VAULT = {"mesh": {"vault": 2}, "sharding": {"rules": [[r"\d\.up\.weight$", ["vault"]], [".*", []]]}}
# What the suite says of a strategy that has this flaw.
FLAWS = {
    "doubles a gradient": "the gradient norm of step 1 is off",
    "shifts a weight": "the loss of step 1 is off",
    "is not called for": "does not call for",
    "does nothing": "did nothing",
}


def block_of_the_manual(page, sign):
    text = (Path(__file__).parent.parent / "docs" / page).read_text("utf-8")
    return next(block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if sign in block)


@pytest.fixture(scope="module", params=["torch", slow("jax")])
def verdicts(request):
    """One pair of workers serves all plans. Their function is defined here, so that it travels by value."""
    plans, flaws = PLANS, FLAWS
    names = {}
    exec(block_of_the_manual("plugins.md", "def keep_in_vault"), names)
    keep_in_vault = names["keep_in_vault"]

    def work(plan):
        def verdict(name, sections):
            try:
                check_strategy(name, plan.replace(sections))
            except AssertionError as error:
                return str(error)
            except mw.UsageError as error:
                return str(error)
            return "passed"

        def spoil(flaw, model):
            head = model.head
            if flaw == "does nothing":
                return
            if plan.framework == "jax":
                head.kernel[...] += 0.01
            elif flaw == "shifts a weight":
                head.weight.data += 0.01
            else:
                head.weight.register_hook(lambda gradient: 2 * gradient)

        def reported(plan):
            with mw.start(plan):
                backend = import_module(f"meshwright.testing.model.{plan.framework}")
                try:
                    return str(mw.report(mw.prepare(backend.module(Model)(backend), plan)))
                except mw.UsageError as error:
                    return str(error)

        found = {name: verdict(name, sections) for name, sections in plans.items()}
        for flaw in list(flaws)[plan.framework == "jax" :]:
            axis = "up" if flaw == "is not called for" else None
            broken = Strategy("broken", lambda job, flaw=flaw: lambda: spoil(flaw, job.model), axis=axis)
            hook = mw.hookimpl(lambda broken=broken: [broken])
            with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_strategies=hook)):
                found[flaw] = verdict("broken", plans["dp"])
        hook = mw.hookimpl(lambda: [Strategy("vault", keep_in_vault, axis="vault")])
        with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_strategies=hook)):
            found["vault"] = verdict("vault", VAULT)
            found["vault without a rule"] = verdict("vault", {"mesh": {"vault": 2}})
            found["report"] = reported(plan.replace(VAULT))
        hook = mw.hookimpl(lambda: [Strategy("vault", lambda job: None, axis="vault")])
        with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_strategies=hook)):
            found["idle vault"] = reported(plan.replace(VAULT))
        return found | {"framework": plan.framework}

    return mw.launch(work, mw.Plan(framework=request.param, device="cpu", executor={"workers": 2}))


@pytest.mark.parametrize("name", registry().names("strategies"))
def test_each_strategy(verdicts, name):
    is_refused = name == "pp" and verdicts[0]["framework"] == "jax"  # The suite's model has no stacked layers.
    wanted = "In JAX, mesh.pp needs the stacked layers" if is_refused else "passed"
    assert [found[name][: len(wanted)] for found in verdicts] == [wanted] * 2


def test_a_broken_strategy_is_caught(verdicts):
    for found in verdicts:
        tried = found.keys() & FLAWS.keys()
        assert len(tried) >= 2
        for flaw in tried:
            assert FLAWS[flaw] in found[flaw]


def test_the_manuals_strategy_passes_where_a_rule_names_its_axis_and_is_reported(verdicts):
    for found in verdicts:
        assert found["vault"] == "passed"
        assert "did nothing" in found["vault without a rule"]
        assert re.search(r"layers\.\*\.up\.(weight +\(vault, -\)|kernel +\(-, vault\))", found["report"])


def test_a_rule_that_no_strategy_carries_out_is_refused(verdicts):
    for found in verdicts:
        is_done_by_xla = "kernel" in found["report"]
        assert ("the strategy of that axis did not" in found["idle vault"]) != is_done_by_xla


def test_one_device_is_no_test_of_a_strategy():
    with pytest.raises(AssertionError, match="The plan has one device"):
        check_strategy("fsdp", mw.Plan())


def test_a_built_in_kernel_passes_the_suite_that_finds_its_cases():
    assert check_kernels("portable", ops=["gated_activation"], dtypes=["bfloat16"]) == []
