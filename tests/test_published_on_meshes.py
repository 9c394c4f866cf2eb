"""Formats with further arrays or a scale table: in the kernels, and on meshes, against one PyTorch device."""

from functools import cache

import pytest

import forked
import meshwright as mw
import published
import sharded
import tiny
from meshwright.testing import assert_close, check_kernels
from sharded import Case

pytestmark = pytest.mark.slow

LORA = {"lora.rank": 4}
CASES = [
    Case("awq", "fsdp:2,tp:2", settings=LORA),
    Case("ordered", "fsdp:2,tp:2", settings=LORA),
    Case("ordered", "fsdp:4", settings=LORA),
    Case("experts", "ep:2,tp:2", settings=LORA),
    Case("gpt_oss", "fsdp:2,ep:2", settings=LORA),
]


@pytest.mark.parametrize("quantizer", ["int4-zp", "int8-zp", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_cpu_kernels_read_them(framework, quantizer):
    ops = ["quantized_matmul", "grouped_matmul"]
    assert check_kernels("cpu", ops=ops, frameworks=[framework], quantizer=quantizer) == []


def test_the_cpu_kernels_decline_activation_order():
    with pytest.raises(AssertionError, match=r"Every case .* it reads only"):
        check_kernels("cpu", ops=["quantized_matmul"], frameworks=["torch"], quantizer="int4-actorder")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folders = tmp_path_factory.mktemp("models")
    sizes = {"vocab_size": 68, "intermediate_size": 128, "num_hidden_layers": 2}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 16}
    ordered = awq | {"quant_method": "gptq", "desc_act": True}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    published.grouped_integers(tiny.save(folders / "awq", "llama", **sizes), published.pack_awq, awq)
    published.grouped_integers(tiny.save(folders / "ordered", "llama", **sizes), published.pack_gptq, ordered)
    tiny.save(folders / "experts", "qwen3_moe", **sizes, **experts)
    published.grouped_integers(folders / "experts", published.pack_gptq, ordered)
    published.mxfp4(
        published.save_dense(folders / "gpt_oss", "gpt_oss", **sizes, num_local_experts=4, num_experts_per_tok=2)
    )

    @cache
    def on_meshes(framework):
        workers, devices = (4, 1) if framework == "torch" else (1, 4)
        plan = mw.Plan(framework=framework, executor={"workers": workers})
        return forked.run(workers, sharded.run_cases, plan, folders, CASES, devices)[0]

    @cache
    def alone(case):
        return sharded.measure(case.alone().plan(folders, "torch"))

    return lambda framework, case: (on_meshes(framework)[CASES.index(case)], alone(case))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_mesh_equals_one_device(results, framework, case):
    found, wanted = results(framework, case)
    assert isinstance(found, dict), str(found)
    assert found["loss"] == pytest.approx(wanted["loss"], rel=1e-5)
    for name, gradient in wanted["gradients"].items():
        assert_close(found["gradients"][name], gradient, 1e-4, 1e-7 * wanted["norm"], label=name)
    key = "expert_codes" if wanted["expert_codes"] else "codes"
    assert 4 * found[key] == wanted[key]
    assert framework == "jax" or found["read"] < wanted["read"]
