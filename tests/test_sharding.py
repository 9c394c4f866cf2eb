"""Every strategy, in real processes, against one dense PyTorch device."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import meshwright as mw
import sharded
from choosing import chosen, slow
from meshwright.testing import assert_close
from sharded import Case

pytestmark = pytest.mark.usefixtures("forked_workers")

ONE_ROW = {"data.micro_batch_size": 1}
ALL_TO_ALL, REMAT = {"sharding.sp_method": "all_to_all"}, {"model.remat": "full"}
# Pooled over a micro-batch, so both sides take the step as one.
BALANCE = {"model.balance_loss": 0.5, "data.micro_batch_size": 5}


def both(model, mesh, settings=None):
    return [Case(model, mesh, qlora, settings or {}) for qlora in (False, True)]


ALONE = [
    *both("llama", "dp:2"),
    *both("llama", "dp:2", {"sharding.zero": 1}),
    *both("llama", "dp:2", {"sharding.zero": 2}),
    *both("llama", "fsdp:2"),
    *both("llama", "tp:2"),
    *both("llama", "sp:2"),
    *both("llama", "sp:2", ALL_TO_ALL),
    *both("mixtral", "ep:2"),
]
PAIRS = [
    *both("llama", "dp:2,fsdp:2"),
    *both("llama", "fsdp:2,tp:2"),
    *both("llama", "fsdp:2,sp:2"),
    *both("mixtral", "fsdp:2,ep:2"),
    *both("qwen3", "sp:2,tp:2"),
]
INTERLEAVED = {"sharding.virtual_stages": 2, **ONE_ROW}
TWO_STAGES = [
    *both("deep", "pp:2"),
    *both("deep_qwen3", "pp:2", REMAT),
    Case("deep_gemma2", "pp:2"),
    Case("gpt2", "pp:2"),
]
THREE_STAGES = [*both("deep", "pp:3"), Case("deep_qwen3", "pp:3", settings=ONE_ROW)]


def with_each_axis(pp):
    return [
        *(case for axis in ("dp", "fsdp", "tp", "sp") for case in both("deep", f"pp:{pp},{axis}:2")),
        *both("deep_mixtral", f"pp:{pp},ep:2"),
        Case("deep_qwen3", f"pp:{pp},dp:2", settings={"sharding.zero": 1, **ONE_ROW}),
    ]


# With the usual eps, the noise in a tiny gradient is a whole step, which tips weights over to other codes.
TRAIN = {"quant.train": True, "optimizer.eps": 0.01}
FORMATS = [
    Case("qwen3", "fsdp:2,tp:2", True, {"quant.name": "nf4-dq", "quant.fit": True}),
    Case("qwen3", "fsdp:2,tp:2", True, {"quant.name": "int8", "quant.block_size": None}),
    Case("qwen3", "fsdp:2,tp:2", settings={"quant.name": "fp8"} | TRAIN),
    Case("mixtral", "ep:2,tp:2", settings={"quant.name": "fp4", "quant.block_size": 16} | TRAIN),
    Case("stored", "fsdp:2,ep:2", settings={"lora.rank": 4}),
]
REFUSED = {
    Case("llama", "tp:4"): "mesh.tp = 4 does not divide this model's 2 key and value heads. Use 1 or 2",
    Case(
        "llama", "sp:4", settings={"data.seq_len": 10}
    ): "mesh.sp = 4 does not divide data.seq_len, 10. Use 1, 2, 5 or 10",
    Case("llama", "ep:4"): "needs a mixture of experts",
    Case("six_experts", "ep:4"): "mesh.ep = 4 does not divide this model's 6 experts. Use 1, 2, 3 or 6",
    Case("six_experts", "sp:4", settings=ALL_TO_ALL): "does not divide the 2 attention heads",
    Case("llama", "pp:4"): "mesh.pp = 4 needs",
    Case("deep_mixtral", "pp:4", settings=BALANCE): "model.balance_loss is taken over all layers at once",
    Case("llama", "dp:3"): "Set mesh.dp to 1, 2 or 4",
}
TORCH_REFUSED = {
    Case("bloom", "sp:4"): "mesh.sp = 4 cannot split this model's rows",
    Case("llama", "sp:4", settings={"kernels.swap": False}): "kernels.swap is off",
}
CUT_BLOCKS = Case("gpt2", "fsdp:2,tp:2", True, {"quant.block_size": 64})
HARD = [
    Case("llama", "fsdp:4", settings={"data.batch_size": 1}),
    Case("one_sided", "ep:4", settings={"data.batch_size": 1}),
    CUT_BLOCKS,
]
TORCH_ONLY = [
    *both("qwen3", "tp:4", {"kernels.swap": False}),
    *both("gpt2", "tp:4"),
    *both("mixtral", "ep:2,tp:2", REMAT),
    *both("mixtral", "sp:4", BALANCE),
    *both("qwen3", "dp:2,tp:2", {"sharding.zero": 1, **ONE_ROW}),
    *both("qwen3", "fsdp:2,tp:2", {"sharding.offload": True, **REMAT}),
    *both("llama", "sp:4", ALL_TO_ALL | REMAT),
    Case("mixtral", "dp:2,ep:2", settings=BALANCE | {"sharding.zero": 2}),
    Case("llama", "fsdp:2,tp:2", True, {"sharding.axes": {"batch": [], "mlp": [], "vocab": []}}),
    *(Case(family, "sp:2,tp:2") for family in ("gemma2", "phi3", "gpt_neox", "stablelm", "qwen2_moe")),
    Case("llama", "dp:2,sp:2", settings={"sharding.axes": {"batch": ["dp", "sp"]}}),
    Case("bloom", "fsdp:2,tp:2", True),
]
# By framework, processes, and devices in each.
GROUPS = {
    ("torch", 2, 1): [*ALONE, *TWO_STAGES, *both("deep", "pp:2", INTERLEAVED), Case("bloom", "pp:2")],
    ("torch", 3, 1): [*THREE_STAGES, Case("deep", "pp:3", settings={"sharding.virtual_stages": 2})],
    ("torch", 4, 1): [
        *(*PAIRS, *FORMATS, *HARD, *TORCH_ONLY, *REFUSED, *TORCH_REFUSED, *with_each_axis(2)),
        *(Case("deep", "pp:2,fsdp:2", settings=INTERLEAVED), Case("deep", "pp:2,dp:2", True, INTERLEAVED)),
    ],
    ("torch", 6, 1): with_each_axis(3),
    ("torch", 8, 1): [Case("deep", mesh, settings=INTERLEAVED) for mesh in ("pp:2,dp:2,fsdp:2", "pp:2,fsdp:2,tp:2")],
    ("jax", 2, 1): [*ALONE, *TWO_STAGES],
    ("jax", 1, 3): THREE_STAGES,
    ("jax", 4, 1): [*PAIRS, *FORMATS, *REFUSED],
    ("jax", 2, 3): with_each_axis(3),
    ("jax", 2, 2): [*HARD, *with_each_axis(2)],
    ("jax", 2, 4): [
        Case("qwen3", "fsdp:2,sp:2,tp:2", settings=REMAT),
        Case("mixtral", "fsdp:2,ep:2,tp:2", True, BALANCE),
    ],
}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Gives a case's measurements. A group's processes start once, when its first case is asked for."""
    folders = sharded.save_models(tmp_path_factory.mktemp("models"))

    @cache
    def run(framework, workers, devices):
        cases = [case for group, case in chosen(request, "group", "case") if group == (framework, workers, devices)]
        plan = mw.Plan(framework=framework, executor={"workers": workers})
        return dict(zip(map(str, cases), mw.launch(sharded.run_cases, plan, folders, cases, devices)[0], strict=True))

    @cache
    def alone(name, case):
        return sharded.measure(case.plan(folders, "torch"))

    return lambda group, case: alone(str(case), case) if group is None else run(*group)[str(case)]


def is_slow(group, case):
    """By default a mesh is tried with one of full training and QLoRA. JAX, which compiles each, has a sample."""
    if group[0] == "jax":
        return group[1:] not in ((2, 1), (2, 4)) or GROUPS[group].index(case) not in (0, 7, 8, 15, 16)
    if group[1] not in (2, 4):
        return True
    if case in TORCH_ONLY and case.model != "mixtral":
        return True
    twins = [each for each in GROUPS[group] if replace(each, qlora=not each.qlora) in GROUPS[group]]
    return group != ("torch", 2, 1) and case in twins and twins.index(case) % 4 in (1, 2)


def parametrized(wanted):
    pairs = [(group, case) for group, cases in GROUPS.items() for case in cases if wanted(case)]
    params = [slow(g, case, when=is_slow(g, case), id=f"{g[0]}-{g[1]}x{g[2]}-{case}") for g, case in pairs]
    return pytest.mark.parametrize(("group", "case"), params)


@parametrized(lambda case: case not in REFUSED | TORCH_REFUSED)
def test_equals_one_device(results, group, case):
    found, wanted = results(group, case), results(None, case.alone())
    assert isinstance(found, dict), str(found)
    for key in ("loss", "norm", "after"):
        assert found[key] == pytest.approx(wanted[key], rel=1e-5), key
    assert found["gradients"].keys() == wanted["gradients"].keys()
    for name, gradient in wanted["gradients"].items():
        assert_close(found["gradients"][name], gradient, 1e-4, 1e-7 * wanted["norm"], label=name)
    sizes = {axis: int(size) for axis, size in re.findall(r"(\w+):(\d)", case.mesh)}
    if case.qlora and case.model == "llama" and "sharding.axes" not in case.settings:
        assert found["codes"] * sizes.get("fsdp", 1) * sizes.get("tp", 1) == wanted["codes"]
    if case.qlora and case.model == "mixtral":
        assert (
            found["expert_codes"] * np.prod([sizes.get(axis, 1) for axis in ("fsdp", "ep", "tp")])
            == wanted["expert_codes"]
            > 0
        )


@parametrized(lambda case: case.mesh in ("fsdp:2", "tp:2", "ep:2", "fsdp:2,ep:2") and case in ALONE + PAIRS)
def test_a_rank_reads_only_its_share(results, group, case):
    share = 0.8 if case.mesh == "ep:2" else 0.6  # Under ep alone, all but the experts are replicated.
    assert results(group, case)["read"] < share * results(None, case.alone())["read"]


@parametrized(lambda case: case == CUT_BLOCKS)
def test_a_layer_whose_blocks_tp_would_cut_is_reported(results, group, case):
    notes = [note for note in results(group, case)["notes"] if "would cut its quantization blocks" in note.detail]
    assert notes
    assert all(not note.changed and note.name.endswith(("attn.c_proj", "attention.o")) for note in notes)


@parametrized(lambda case: case in REFUSED | TORCH_REFUSED)
def test_is_refused_before_any_weight_is_read(results, group, case):
    error = results(group, case)
    assert isinstance(error, mw.UsageError), error
    assert (REFUSED | TORCH_REFUSED)[case] in str(error)
    assert error.read == 0
