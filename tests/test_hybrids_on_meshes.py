"""Hybrids and attention sinks in PyTorch, in real processes, against one device."""

import pytest

import meshwright as mw
import sharded
import tiny
import tiny_hybrids
from meshwright.testing import assert_close
from sharded import Case

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_workers")]

REMAT = {"model.remat": "full"}
SPLIT_HEADS = {
    "sharding.rules": [("experts", ())],
    "sharding.preset": "llama",
    "sharding.keep_split": [r"self_attn\.\w_proj$"],
}
CASES = [
    Case("qwen3_5_text", "fsdp:2", settings=REMAT),
    Case("qwen3_5_text", "tp:2"),
    Case("qwen3_5_text", "sp:2", settings=REMAT),
    Case("qwen3_5_text", "fsdp:2", True),
    Case("lfm2", "sp:2"),
    Case("lfm2", "tp:2"),
    Case("gpt_oss", "tp:2"),
    Case("gpt_oss", "tp:2", settings=SPLIT_HEADS),
    Case("gpt_oss", "sp:2"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = tmp_path_factory.mktemp("models")
    for family in ("qwen3_5_text", "lfm2"):
        tiny_hybrids.save(folders / family, family)
    tiny.save(folders / "gpt_oss", "gpt_oss", sliding_window=20, num_local_experts=4, vocab_size=268)
    return folders


@pytest.fixture(scope="module")
def results(folders):
    plan = mw.Plan(framework="torch", executor={"workers": 2})
    return dict(zip(map(str, CASES), mw.launch(sharded.run_cases, plan, folders, CASES)[0], strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_one_device(folders, results, case):
    found = results[str(case)]
    assert isinstance(found, dict), str(found)
    wanted = sharded.measure(case.alone().plan(folders, "torch"))
    assert found["loss"] == pytest.approx(wanted["loss"], rel=1e-5)
    assert found["gradients"].keys() == wanted["gradients"].keys()
    for name, gradient in wanted["gradients"].items():
        assert_close(found["gradients"][name], gradient, 1e-4, 1e-7 * wanted["norm"], label=name)
