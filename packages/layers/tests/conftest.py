import pytest


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    """Where meshwright-quant is installed too, `Pretrained` would take bf16 on a CPU that has it."""
    monkeypatch.setattr("meshwright.accelerators.cpu.has_bf16", lambda: False)
    monkeypatch.setattr("meshwright.accelerators.cpu.has_fast_int16", lambda: False)
