"""For tests whose longest variants are left to `nox -s slow`."""

import pytest


def slow(*values, when=True, **options):
    return pytest.param(*values, marks=[pytest.mark.slow] * when, **options)


def chosen(request, *names):
    """These parameters of the module's tests that will run. One group of processes can then serve just those."""
    given = (getattr(item, "callspec", None) for item in request.session.items if item.module is request.module)
    found = [tuple(each.params[name] for name in names) for each in given if each and set(names) <= set(each.params)]
    return [values for place, values in enumerate(found) if values not in found[:place]]


def is_for_accelerators(case):
    """Whether a shared case has an adapter folded into its weight, which the layers never do on a CPU."""
    return (case.op == "dequantize" and "a" in case.arguments) or case.arguments.get("for_input") is False
