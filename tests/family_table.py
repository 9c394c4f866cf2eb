"""Runs test_families.py, and writes what passed into the table of docs/families.md. Arguments go to pytest."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from families import FAMILIES

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/families.md"
FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX"}
COLUMNS = {
    "test_lora_on_packed_rows_and_its_export": "LoRA, packing, export",
    "test_qlora": "QLoRA",
    "test_greedy_tokens": "Generation",
}
MESHES = "test_meshes_equal_one_device"
AXES = ("fsdp", "tp", "sp", "ep")


class Results:
    """A pytest plugin that keeps the properties of each test that passed, by its function, family and framework."""

    def __init__(self):
        self.passed = defaultdict(dict)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        yield
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if "framework" in parameters:
            self.passed[item.originalname, parameters["name"]][parameters["framework"]] = dict(item.user_properties)

    def frameworks(self, test, name):
        found = [title for framework, title in FRAMEWORKS.items() if framework in self.passed[test, name]]
        return "both" if len(found) == len(FRAMEWORKS) else "".join(found) or "no"

    def axes(self, name, framework):
        found = self.passed[MESHES, name].get(framework, {}).get("axes", ())
        return " ".join(axis for axis in AXES if axis in found) or "no"

    def table(self):
        titles = ["Family", "`model_type`", *COLUMNS.values(), *(f"Meshes in {each}" for each in FRAMEWORKS.values())]
        lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
        for name, family in sorted(FAMILIES.items(), key=lambda pair: pair[1].title.lower()):
            cells = [family.title, f"`{family.model_type}`"]
            cells += [self.frameworks(test, name) for test in COLUMNS]
            cells += [self.axes(name, framework) for framework in FRAMEWORKS]
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines) + "\n"


if __name__ == "__main__":
    results = Results()
    status = pytest.main([str(ROOT / "tests/test_families.py"), *sys.argv[1:]], plugins=[results])
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        page = re.sub(r"^\| Family \|.*\n(?:\|.*\n)*", results.table(), PAGE.read_text("utf-8"), flags=re.MULTILINE)
        PAGE.write_text(page, encoding="utf-8")
    sys.exit(status)
