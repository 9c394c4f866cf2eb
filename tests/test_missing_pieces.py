"""What is not installed is named with its command. test_installing.py tries some of this in real environments."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import meshwright as mw
from meshwright import installing, lazy
from meshwright.descriptions import Choice
from meshwright.registry import Entry, registry

ROOT = Path(__file__).parent.parent
KINDS = "sections", "commands", "kernels", "quantizers"


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        monkeypatch.setattr(registry(), "plugins", [it for it in registry().plugins if it.name in ("core", *names)])
        monkeypatch.setattr(registry(), "cache", {})

    return keep


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("package", sorted({path.name for path in (ROOT / "packages").iterdir()} - {"core"}))
def test_the_table_has_what_a_package_provides_and_needs(package):
    (plugin,) = [it for it in registry().plugins if it.name == package]
    provided = {kind: {it.name for it in plugin.provides[kind]} for kind in KINDS if kind in plugin.provides}
    assert {kind: set(names) for kind, names in installing.PROVIDED[package].items()} == provided
    ours = [line.partition(">")[0] for line in project(ROOT / "packages" / package)["dependencies"] if "meshw" in line]
    assert set(ours) == {f"meshwright-{name}" for name in ("core", *installing.NEEDS.get(package, ()))}


def test_every_extra_that_is_advised_exists():
    assert set(installing.EXTRAS.values()) <= project(ROOT)["optional-dependencies"].keys()


@pytest.mark.parametrize(
    ("ask", "package"),
    [
        (lambda: mw.Plan(quant={"name": "nf4"}), "quant"),
        (lambda: mw.Plan(executor={"name": "ray"}), "cluster"),
        (lambda: mw.quantize(np.ones(64), "nf4"), "quant"),
        (lambda: mw.ops.norm(np.ones(4), implementation="triton"), "kernels-gpu"),
    ],
)
def test_a_name_leads_to_its_package(only, ask, package):
    only()
    with pytest.raises(mw.UsageError, match=f"meshwright-{package}, .* install ./packages/core ./packages/{package}$"):
        ask()


@pytest.mark.parametrize(
    ("words", "folders"),
    [
        ("generate", "checkpoint ./packages/layers ./packages/quant ./packages/train"),
        ("cluster up", "cluster"),
        ("bench kernels cpu", "kernels-cpu"),
        ("bench checkpoint", "checkpoint"),
    ],
)
def test_a_command_leads_to_its_package(only, command, words, folders):
    only("quant", "kernels-gpu")
    assert command(*words.split(), status=2).stderr.endswith(f"pip install ./packages/core ./packages/{folders}\n")


def test_a_package_that_is_there_is_not_advised():
    with pytest.raises(mw.UsageError, match="There is no softmax kernel named 'portable'"):
        mw.ops.softmax(np.ones(4), implementation="portable")


def test_a_module_leads_to_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "with_ray").mkdir()
    (tmp_path / "with_ray/inner.py").write_text("import ray")
    for description in (Choice("a", "x:y", requires=("ray",)), Choice("b", "with_ray.inner:y")):
        with pytest.raises(mw.UsageError, match=r'pip install "\.\[ray\]"'):
            Entry(registry().plugins[0], description).load()
    (tmp_path / "with_ray/__init__.pyi").write_text("from .inner import y as y")
    load, _, _ = lazy.attach_stub("with_ray", str(tmp_path / "with_ray/__init__.py"))
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[ray\]"'):
        load("y")
