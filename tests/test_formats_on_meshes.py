"""Rounded products, loss scaling and 8-bit AdamW on four devices, against one dense PyTorch device."""

from functools import cache

import numpy as np
import pytest

import meshwright as mw
import rounded_on_meshes as work
import tiny
from choosing import chosen, slow
from either import distance
from sharded import Case

pytestmark = pytest.mark.usefixtures("forked_workers")

# Rows of whole MXFP8 blocks, and one micro-batch.
WHOLE = {"data.seq_len": 64, "data.batch_size": 4, "data.micro_batch_size": 4}


def fp8(name, mesh="fsdp:2,tp:2", **keys):
    return Case("llama", mesh, settings=WHOLE | {"precision": {"name": name, "fallback": "f32", **keys}})


PRODUCTS = [
    Case("llama", "fsdp:2,tp:2", settings={"quant.name": "int8-training"}),
    fp8("fp8-row"),
    fp8("mxfp8"),
    # Each device takes its own amax. A power of two changes no rounding, but that of the smallest values.
    fp8("fp8-tensor", power_of_two=True),
]
DELAYED = [
    fp8("fp8-delayed", history=3),
    Case("llama", "dp:2,sp:2", settings=fp8("fp8-delayed", history=3).settings | {"data.batch_size": 3}),
]
SCALED = WHOLE | {"precision": {"name": "16-mixed", "initial_scale": 64}, "data.micro_batch_size": 1}
OVERFLOWS = [Case("trapped", "dp:4", settings=SCALED), Case("trapped", "fsdp:2,tp:2", settings=SCALED)]
BYTES = {"optimizer.name": "adamw-8bit"}
MOMENTS = [Case("llama", "fsdp:2,tp:2", settings=BYTES), Case("llama", "dp:4", settings=BYTES | {"sharding.zero": 2})]
WORK = {work.gradients: PRODUCTS, work.fp8_state: DELAYED, work.overflow: OVERFLOWS, work.moments: MOMENTS}


def in_both(cases):
    """JAX takes long to compile each, so by default it has none."""
    return pytest.mark.parametrize(
        ("framework", "case"),
        [
            slow(framework, case, when=framework == "jax", id=f"{framework}-{number}-{case.mesh}")
            for framework in ("torch", "jax")
            for number, case in enumerate(cases)
        ],
    )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("models"), {"vocab_size": 68, "intermediate_size": 128}
    tiny.save(folder / "llama", "llama", num_hidden_layers=1, **sizes)
    model = tiny.torch_model("llama", num_hidden_layers=1, rms_norm_eps=1e-36, tie_word_embeddings=False, **sizes)
    model.model.embed_tokens.weight.data[work.TRAP] = 0
    model.save_pretrained(folder / "trapped")
    return folder


@pytest.fixture(scope="module")
def on_ranks(request, folders):
    """What each process saw of a case. JAX has two, with two devices each."""

    @cache
    def run(framework):
        jobs = [
            (f, case) for f in WORK for case in WORK[f] if (framework, case) in chosen(request, "framework", "case")
        ]
        plan = mw.Plan(framework=framework, executor={"workers": 4 if framework == "torch" else 2})
        return [case for _, case in jobs], mw.launch(work.run_all, plan, folders, jobs)

    def look_up(framework, case):
        cases, ranks = run(framework)
        found = [results[cases.index(case)] for results in ranks]
        assert not isinstance(found[0], str), found[0]
        return found

    return look_up


@in_both(PRODUCTS)
def test_products_round_as_on_one_device(on_ranks, folders, framework, case):
    """A sum in another order now and then tips a value over a boundary. That is little beside the rounding itself."""
    sizes = {key: value for key, value in case.settings.items() if key.startswith("data.")}
    found = on_ranks(framework, case)[0]["gradients"]
    wanted, dense = (
        work.gradients(each.plan(folders, "torch"), None)["gradients"]
        for each in (case.alone(), Case("llama", "dp:1", settings=sizes))
    )
    for name in wanted:
        assert distance(found[name], wanted[name]) < 0.1 * distance(dense[name], wanted[name]), name


@in_both(DELAYED)
def test_delayed_scaling_takes_the_amax_of_the_whole_mesh(on_ranks, folders, tmp_path, framework, case):
    found, wanted = on_ranks(framework, case)[0], work.fp8_state(case.alone().plan(folders, "torch"), tmp_path)
    assert len(wanted) == 14
    for name, value in wanted.items():
        assert np.all(value[..., :2] > 0)
        np.testing.assert_allclose(found[name], value, rtol=1e-4, err_msg=name)


@in_both(OVERFLOWS)
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_ranks, framework, case):
    for seen in on_ranks(framework, case):
        # The loss is finite, the norm is finite, the weights moved, the next scale, the steps skipped.
        assert seen == [(True, False, False, 32, 1), (True, True, True, 32, 1)]


@in_both(MOMENTS)
def test_8_bit_moments_are_sharded_and_have_the_bytes_of_one_device(on_ranks, folders, tmp_path, framework, case):
    size, found = on_ranks(framework, case)[0]
    total, wanted = work.moments(case.alone().plan(folders, "torch"), tmp_path)
    assert size < 0.27 * total
    assert found.keys() == wanted.keys() != set()
    for name, value in wanted.items():
        assert np.array_equal(found[name], value), name
