"""Each family that both frameworks have, against transformers and peft. `family_table.py` makes a table of these."""

import re
import types
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import forked
import meshwright as mw
import sharded
import tiny
from choosing import chosen, slow
from families import FAMILIES, Family, loss_of_each_document_alone, packed_loss_and_gradients
from meshwright.modules import backend_of, linear_sites
from meshwright.registry import registry
from meshwright.testing import assert_close, installed
from meshwright_layers import Pretrained, generate
from oracles import through_nf4

INPUT_IDS, SEGMENT_IDS, TARGETS = tiny.packed_rows()
INPUT_IDS %= 236  # Later ids stand for images in the tiny wrappers.
INPUT_IDS += 4
TARGETS = np.where(TARGETS < 0, TARGETS, np.roll(INPUT_IDS, -1, 1))
DOCUMENTS = [
    ids[segments == n]
    for ids, segments in zip(INPUT_IDS, SEGMENT_IDS, strict=True)
    for n in range(1, segments.max() + 1)
]
DOCS = Path(__file__).parent.parent / "docs"
PROMPTS = [INPUT_IDS[1, :19].tolist(), INPUT_IDS[0, :2].tolist()]


def for_each_family(*quick):
    """Only the `quick` pairs of a framework and a family are in the default run."""
    pairs = [(framework, name) for name in FAMILIES for framework in ("torch", "jax")]
    return pytest.mark.parametrize(
        ("framework", "name"), [slow(*pair, when="-".join(pair) not in quick) for pair in pairs]
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: FAMILIES[name].save(root / name))


def plan_for(framework, folder, **sections):
    return mw.Plan(framework=framework, model={"name": folder}, precision={"name": "32-true"}, **sections)


def arrays_of(model):
    backend = backend_of(model)
    return lambda path: backend.to_numpy(backend.parameters(model)[path].value)


def check_adapter(family, plan, base, folder):
    """`base` is transformers' model. The chain rule gives the adapters' gradients from its merged weights'."""
    pretrained = sharded.load(plan)
    loss, gradients = packed_loss_and_gradients(pretrained.model, INPUT_IDS, SEGMENT_IDS, TARGETS)
    pretrained.save(folder / "adapter")
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
    with torch.no_grad():
        assert loss == pytest.approx(loss_of_each_document_alone(adapted, DOCUMENTS).item(), rel=1e-5)

    merged = adapted.merge_and_unload().requires_grad_()
    loss_of_each_document_alone(merged, DOCUMENTS).backward()
    for parameter in merged.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    merged.save_pretrained(folder / "gradients")
    dense = Pretrained(plan_for(plan.framework, folder / "gradients", kernels={"swap": plan.framework == "jax"})).load()
    dense_sites = {site.names: site for site in linear_sites(dense)}
    ours = arrays_of(pretrained.model)
    sites = [site for site in linear_sites(pretrained.model) if "lora_A.weight" in site.layout.parameters]
    assert len(gradients) == 2 * len(sites)
    assert any(site.layout.grouped for site in sites) == family.has_experts
    for site in sites:
        dense_site = dense_sites[site.names]
        of_weight = plan.lora.scale * dense_site.layout.as_matrix(arrays_of(dense)(dense_site.path_of("weight")))
        a, b = site.path_of("lora_A.weight"), site.path_of("lora_B.weight")
        assert_close(gradients[a], ours(b).mT @ of_weight, 1e-4, label=a)
        assert_close(gradients[b], of_weight @ ours(a).mT, 1e-4, label=b)
    return pretrained, loss


@for_each_family("jax-gemma4", "jax-qwen3_5_moe", "jax-lfm2")
def test_lora_on_packed_rows_and_its_export(saved, tmp_path, framework, name):
    family = FAMILIES[name]
    plan = plan_for(framework, saved(name), lora={"rank": 4})
    pretrained, loss = check_adapter(family, plan, family.stock(saved(name)), tmp_path)
    pretrained.export_merged(tmp_path / "merged")
    with torch.no_grad():
        wanted = loss_of_each_document_alone(family.stock(tmp_path / "merged"), DOCUMENTS)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)


@for_each_family("jax-gpt_oss", "torch-gpt_oss")
def test_qlora(saved, tmp_path, framework, name):
    family = FAMILIES[name]
    base = family.stock(saved(name))
    for module in base.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            through_nf4(module.weight.data)
        elif type(module).__name__ == "Conv1D":
            through_nf4(module.weight.data.T)
        elif hasattr(module, "is_transposed"):
            for expert in (*module.gate_up_proj.data, *module.down_proj.data):
                through_nf4(expert.T if module.is_transposed else expert)
    check_adapter(family, plan_for(framework, saved(name), lora={"rank": 4}, quant={"name": "nf4"}), base, tmp_path)


@for_each_family("jax-gemma4", "jax-qwen3_5_text")
def test_greedy_tokens(saved, framework, name):
    answers = generate(Pretrained(plan_for(framework, saved(name))), PROMPTS, max_new_tokens=9, ignore_eos=True)
    stock = FAMILIES[name].stock(saved(name))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        with torch.no_grad():
            logits = stock(input_ids=torch.tensor([[*prompt, *answer.tokens[:-1]]]), use_cache=False).logits
        assert answer.tokens == tuple(logits[0, -9:].argmax(-1).tolist())


@pytest.mark.parametrize(
    "name", [slow(name, when=name != "qwen3_5_text") for name, family in FAMILIES.items() if not family.is_wrapper]
)
def test_random_init_is_the_same_in_both_frameworks(saved, tmp_path, name):
    found = []
    for framework in ("torch", "jax"):
        pretrained = Pretrained(mw.Plan(framework=framework, model={"from_config": saved(name)}))
        pretrained.load()
        pretrained.save(tmp_path / framework)
        found.append(load_file(tmp_path / framework / "model.safetensors"))
    assert found[0].keys() == found[1].keys()
    for key, value in found[0].items():  # NumPy and torch round the logarithm of Qwen3.5's decay rates differently.
        np.testing.assert_array_max_ulp(found[1][key], value, maxulp=int(key.endswith("A_log")))


def test_the_guides_family_trains_in_jax(tmp_path):
    guide = (DOCS / "plugins.md").read_text("utf-8").partition("## A model family")[2]
    plugin = types.ModuleType("guide")
    exec(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0] + "MESHWRIGHT_API = 1", vars(plugin))
    family = Family("Gemma", "gemma", {"attention_bias": True})
    plan = plan_for("jax", family.save(tmp_path / "gemma"), lora={"rank": 4})
    with pytest.raises(mw.UsageError, match="does not have the gemma family"):
        Pretrained(plan).load()
    with installed(plugin):
        check_adapter(family, plan, family.stock(tmp_path / "gemma"), tmp_path)


def test_every_family_of_the_decoder_is_checked_and_in_the_manuals_table():
    checked = {family.model_type for family in FAMILIES.values()}
    assert {name for name in registry().names("model_families") if name.removesuffix("_text") not in checked} <= checked
    table = re.findall(r"^\| ([^|`]+) \| `(\w+)` \|", (DOCS / "families.md").read_text("utf-8"), re.MULTILINE)
    assert set(table) - {("Family", "model_type")} == {(each.title, each.model_type) for each in FAMILIES.values()}


def mesh_cases(framework, name):
    """JAX takes two axes at a time, on one process with four devices."""
    has_experts = FAMILIES[name].has_experts
    if framework == "jax":
        return [
            sharded.Case(name, "fsdp:2,tp:2", True),
            sharded.Case(name, "sp:2,ep:2" if has_experts else "dp:2,sp:2"),
        ]
    return [sharded.Case(name, f"{axis}:2", axis == "tp") for axis in ("fsdp", "tp", "sp", "ep")[: 3 + has_experts]]


@pytest.fixture(scope="module")
def on_meshes(request, saved):
    """Gives the measurements of a family's cases. One group of processes serves all of a framework's."""
    asked = chosen(request, "framework", "name", "on_a_mesh")

    @cache
    def run(framework):
        cases = [case for own, name, _ in asked if own == framework for case in mesh_cases(own, name)]
        (root,) = {saved(case.model).parent for case in cases}
        workers, devices = (1, 4) if framework == "jax" else (2, 1)
        plan = mw.Plan(framework=framework, executor={"workers": workers})
        found = forked.run(workers, sharded.run_cases, plan, root, cases, devices, seconds=60 * len(cases))
        return dict(zip(cases, found[0], strict=True))

    return run


@pytest.mark.parametrize("on_a_mesh", [True], ids=[""])
@for_each_family()
def test_meshes_equal_one_device(saved, on_meshes, record_property, framework, name, on_a_mesh):
    """One device is PyTorch's, so the two frameworks must agree on every name and gradient."""
    axes = set()
    for case in mesh_cases(framework, name):
        found = on_meshes(framework)[case]
        if framework == "torch" and case.mesh == "sp:2" and isinstance(found, mw.UsageError):
            assert "mesh.sp = 2 cannot split this model's rows" in str(found)
            continue
        assert isinstance(found, dict), str(found)
        wanted = one_device(saved(name).parent, case.alone())
        for key in ("loss", "norm"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-4), (case, key)
        assert found["gradients"].keys() == wanted["gradients"].keys()
        for tensor, gradient in wanted["gradients"].items():
            assert_close(found["gradients"][tensor], gradient, 1e-4, 1e-7 * wanted["norm"], label=f"{case} {tensor}")
        axes.update(re.findall(r"[a-z]+", case.mesh))
    record_property("axes", axes)


@cache
def one_device(root, case):
    return sharded.measure(case.plan(root, "torch").replace({"mesh": {}}))
