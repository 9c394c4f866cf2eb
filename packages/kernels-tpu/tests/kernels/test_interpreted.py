"""The oracle is each op's reference. The interpreter plays a TPU with two cores, whose unwritten memory holds NaN."""

import sys
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import meshwright as mw
from branching import random_branches
from choosing import slow
from meshwright import ops
from meshwright.cli import main
from meshwright.descriptions import Call
from meshwright.kernels.comparison import skipping_first_use_checks
from meshwright.testing import KernelCase, check_kernel, kernel_cases
from meshwright_kernels_tpu import support
from meshwright_kernels_tpu.bench.jax import timing
from meshwright_kernels_tpu.bench.jax.programs import Sizes
from meshwright_kernels_tpu.blocks import DEFAULT_BLOCKS, settings
from meshwright_kernels_tpu.jax import attention, launching, matmul
from meshwright_kernels_tpu.jax.attention import pairs, steps

pytestmark = pytest.mark.usefixtures("interpreted")
CASES = [case for op in support.OPS for case in kernel_cases(op)]


@contextmanager
def strictly(monkeypatch):
    """Reads out of bounds raise. Each call has a race detector of its own, so all of them are kept."""
    detectors = []
    make = interpret_pallas_call.RaceDetectionState
    monkeypatch.setattr(
        interpret_pallas_call, "RaceDetectionState", lambda **given: detectors.append(make(**given)) or detectors[-1]
    )
    strict = {"detect_races": True, "out_of_bounds_reads": "raise", "uninitialized_memory": "nan"}
    try:
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(**strict, num_cores_or_threads=2, random_seed=1)):
            yield
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert detectors
    assert not any(detector.races_found for detector in detectors), "a race"


def small_blocks():
    settings.update({kernel: dict.fromkeys(sizes, 128) for kernel, sizes in DEFAULT_BLOCKS.items()})
    for kernel in ("matmul", "quantized_matmul"):
        settings[kernel] |= {"k": 512, "m": 256}


@pytest.mark.parametrize(
    ("dtype", "blocks"), [("bfloat16", small_blocks), slow("float32", small_blocks), slow("float32", dict)]
)
@pytest.mark.parametrize(
    "case", [slow(it, when=it.op == "attention" and n % 3 > 0) for n, it in enumerate(CASES)], ids=str
)
def test_the_shared_cases(case, dtype, blocks, monkeypatch):
    blocks()
    with strictly(monkeypatch):
        check_kernel(case, "pallas", "jax", dtype)


@pytest.mark.parametrize(
    ("index", "error"), [(lambda i: (0, 0), "a race|RACE DETECTED"), (lambda i: (i + 1, 0), "(?i)out.of.bounds")]
)
def test_a_faulty_kernel_would_be_caught(index, error, monkeypatch):
    def copy(refs):
        refs.y[...] = refs.x[...]

    x = jnp.ones((16, 128))
    spec = pl.BlockSpec((8, 128), index)
    given = {"inputs": {"x": (x, spec)}, "outputs": {"y": (jax.ShapeDtypeStruct(x.shape, x.dtype), spec)}}
    with pytest.raises(Exception, match=error), strictly(monkeypatch):
        jax.block_until_ready(
            launching.launch(copy, "copy", parallel=(2,), in_order=(), scalars={}, scratch={}, operations=0, **given)
        )


@pytest.mark.parametrize("seed", [slow(seed, when=seed >= 4) for seed in range(24)])
def test_attention_with_any_sizes_rules_and_spans(seed, monkeypatch):
    """Odd seeds take v4's path, with so little VMEM that the backward pass needs several spans of keys."""
    rng = np.random.default_rng(seed)
    length, kv_length = (int(rng.integers(1 + 300 * (seed % 2), 700)) for _ in range(2))
    if seed % 2:
        monkeypatch.setattr(attention, "vmem_budget", lambda x: 2**20)
        for module in (attention, sys.modules[attention.forward.__module__]):
            monkeypatch.setattr(module, "generation", lambda x: 4)
    ids = [np.int32(np.sort(rng.integers(0, 4, (2, n))) * 7 % 5) for n in (length, kv_length)]
    choices = [
        {"causal": True},
        {"window": int(rng.integers(1, 300))},
        {"q_offset": np.array(rng.integers(-200, 400), np.int32)},
        {"segment_ids": ids[0], "kv_segment_ids": ids[1]},
        {"scale": [-0.1, 0.0][seed % 5 == 4]},
        {"mask": rng.random((length, 1)) < 0.7},
        {"dropout": 0.2, "seed": np.array(5, np.int32)},
    ]
    arguments = {key: x for choice in choices if rng.random() < 0.4 for key, x in choice.items()}
    shapes = {"q": (2, length, 2, 24), "k": (2, kv_length, 1, 24), "v": (2, kv_length, 1, 40)}
    shapes |= {"bias": (length, kv_length)} if seed % 4 == 3 else {}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    check_kernel(KernelCase("attention", str(seed), inputs, arguments | {"return_lse": True}), "pallas", "jax")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_attention_with_any_branches(seed):
    settings.update({f"attention_{name}": {"queries": 128, "keys": 256} for name in ("forward", "backward")})
    check_kernel(random_branches(seed, 900), "pallas", "jax")


def test_only_blocks_with_a_visible_pair_are_worked_on_or_fetched():
    place = np.arange(1024)
    ids = np.repeat([[0, 1, 2, 2]], 256, 1)
    mask = np.broadcast_to(place // 128 != 1, (1024, 1024))
    rules = pairs.ScoreRules(causal=True, window=200, softcap=None, scale=1.0, dropout=0.0)
    mask_inputs = pairs.MaskInputs(
        jnp.int32([-128]), jnp.int32(ids), jnp.int32(ids), jnp.asarray(mask.T[None, None]), None
    )
    behind = place[:, None] - 128 - place
    wanted = ((behind >= 0) & (behind < 200) & (ids == ids.T) & mask).reshape(8, 128, 8, 128).any((1, 3))
    words, _, count = steps.list_steps(steps.visible_blocks(rules, mask_inputs, (1024, 1024), 128, 128))
    i, j, flags = map(np.asarray, steps.read(words, 0, 0, np.arange(count)))
    works = flags & steps.ACTIVE != 0
    assert np.column_stack([i, j])[works].tolist() == np.argwhere(wanted).tolist()
    assert sorted(i[flags & steps.LAST != 0]) == list(range(8))
    assert not np.diff(j)[~works[1:]].any()


def test_the_blocks_of_other_branches_are_skipped_and_a_window_counts_positions():
    branch_ids = np.arange(1024) // 256
    positions = np.arange(1024) - 256 * np.maximum(branch_ids - 1, 0)
    rules = pairs.ScoreRules(causal=True, window=100, softcap=None, scale=1.0, dropout=0.0)
    ids = [jnp.int32(x[None]) for x in (branch_ids, branch_ids, positions, positions)]
    mask_inputs = pairs.MaskInputs(jnp.int32([0]), None, None, None, None, *ids)
    seen = np.tri(1024, dtype=bool) & (positions[:, None] - positions < 100)
    seen &= (branch_ids == 0) | (branch_ids == branch_ids[:, None])
    found = steps.visible_blocks(rules, mask_inputs, (1024, 1024), 128, 128)
    assert found[0].tolist() == seen.reshape(8, 128, 8, 128).any((1, 3)).tolist()


def splash_takes(case):
    features = {key for key in (*case.arguments, *case.inputs) if key not in ("q", "k", "v", "scale")}
    same = case.inputs["q"].shape[1] == case.inputs["k"].shape[1]
    return same and not support.splash_declines(Call("attention", "jax", "tpu", "float32", 32, frozenset(features)))


@pytest.mark.parametrize(
    "case",
    [slow(case, when="packed-" not in case.label) for case in kernel_cases("attention") if splash_takes(case)],
    ids=str,
)
def test_splash_passes_the_cases_that_it_takes(case):
    check_kernel(case, "splash", "jax")


def test_a_kernel_that_fails_its_first_check_is_set_aside(monkeypatch):
    monkeypatch.setattr(matmul, "dot", lambda *both: 1.1 * launching.dot(*both))
    monkeypatch.setattr(mw.registry.registry(), "cache", {})
    weight = mw.quantize(jnp.eye(64), "nf4")
    with pytest.warns(UserWarning, match="The pallas kernel is set aside"):
        assert ops.quantized_matmul(jnp.ones((1, 64)), weight).tolist() == [[1.0] * 64]


@pytest.mark.slow
def test_it_follows_vmap():
    q = jax.random.normal(jax.random.key(0), (2, 1, 9, 2, 16))

    def gradients(kernel):
        return jax.vmap(jax.grad(lambda q: jnp.sin(ops.attention(q, q, q, causal=True, implementation=kernel)).sum()))(
            q
        )

    with skipping_first_use_checks():
        np.testing.assert_allclose(gradients("pallas"), gradients("reference"), atol=1e-5)


def test_the_benchmark_times_a_kernel_beside_its_baseline():
    with skipping_first_use_checks():
        report = timing.times(["matmul"], Sizes(length=16, longest=16, width=128, mlp=128, heads=4))
    assert [list(row["ratios"]) for row in report["results"]] == [["portable"]] * 2
    assert all(row["seconds"] > 0 and row["share_of_ceiling"] > 0 for row in report["results"])
    result = CliRunner().invoke(main, ["bench", "kernels", "tpu"], catch_exceptions=False)
    assert result.exit_code == 2, result.output
    assert "JAX finds no TPU" in result.stderr
