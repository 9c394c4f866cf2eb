"""Four devices: four processes in PyTorch, and two in JAX."""

from functools import cache

import pytest

import layered
import meshwright as mw
from choosing import chosen, slow

pytestmark = pytest.mark.usefixtures("forked_workers")

QLORA = {"quant.block_size": 16, "lora.rank": 4, "model.remat": "dots"}
PAGED = {"cache": {"name": "paged", "page_size": 4, "quant": "int8"}}
# With the frameworks in which each runs by default.
CASES = [
    (("layers_equal_one_device", "fsdp:2,tp:2", {}), "torch"),
    (("layers_equal_one_device", "sp:2,tp:2", QLORA), "torch"),
    (("layers_equal_one_device", "dp:2,sp:2", {"sharding.zero": 2}), ""),
    (("layers_learn_in_fp8",), "torch"),
    (("too_few_heads_are_refused",), "torch jax"),
    (("a_fresh_model_is_the_same", "fsdp:2,tp:2"), "torch"),
    (("a_fresh_model_is_the_same", "fsdp:2,ep:2"), ""),
    (("generation_is_the_same", "sp:2,tp:2", "gemma2", {}), "jax"),
    (("generation_is_the_same", "sp:2,tp:2", "mixtral", PAGED), "torch"),
    (("forgetting_and_chunks_work_on_split_rows",), "torch"),
]


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    folder = layered.save_models(tmp_path_factory.mktemp("models"))

    @cache
    def of(framework):
        plan = mw.Plan(framework=framework, executor={"workers": 4 if framework == "torch" else 2})
        cases = [case for own, case in chosen(request, "framework", "case") if own == framework]
        return mw.launch(layered.run_all, plan, folder, cases)

    return of


@pytest.mark.parametrize(
    ("framework", "case"),
    [
        slow(it, case, when=it not in usual, id="-".join([it, *(x for x in case if isinstance(x, str))]))
        for it in ("torch", "jax")
        for case, usual in CASES
    ],
)
def test_case(failures, framework, case):
    for rank in failures(framework):
        assert rank[str(case)] is None, rank[str(case)]
