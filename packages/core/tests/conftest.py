from types import SimpleNamespace
from typing import Literal

import pytest

import meshwright as mw
from meshwright.descriptions import Choice, Section
from meshwright.interfaces import Quantizer
from meshwright.options import Names, Options, PlanPath
from meshwright.registry import registry
from meshwright.testing import installed


@pytest.fixture(autouse=True)
def only_core(monkeypatch):
    """Hides the other plugins, so that these tests see the same whether or not those are installed."""
    monkeypatch.setattr(registry(), "plugins", [plugin for plugin in registry().plugins if plugin.name == "core"])
    monkeypatch.setattr(registry(), "cache", {})


@pytest.fixture
def plugin():
    """Makes a plugin whose hooks return the given descriptions."""

    def make(**kinds):
        hooks = {f"meshwright_{kind}": mw.hookimpl(lambda items=items: items) for kind, items in kinds.items()}
        return SimpleNamespace(MESHWRIGHT_API=1, **hooks)

    return make


class Garden(Options):
    rows: int = 3
    water: float = 0.5
    label: str = ""
    plants: Names = ()
    map: PlanPath | None = None
    fenced: bool = False


class Steps(Quantizer):
    """Rounds each row to multiples of its absmax / levels."""

    name: Literal["steps"] = "steps"
    block_size: int = 1
    levels: int = 7

    def quantize(self, weight):
        xp = mw.namespace(weight)
        scales = xp.max(xp.abs(weight), axis=-1, keepdims=True) / self.levels
        return xp.astype(xp.round(weight / scales), xp.int8), scales

    def dequantize(self, codes, scales, in_features):
        return codes * scales


@pytest.fixture
def garden(plugin):
    """Installs a plugin with a plain section, a section of choices, and a quantizer."""
    sections = [
        Section("garden", Garden),
        Section("rounding", Quantizer, choices="quantizers", optional=True, default="steps"),
    ]
    with installed(plugin(sections=sections, quantizers=[Choice("steps", Steps)]), "garden"):
        yield
