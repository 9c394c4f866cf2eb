"""Random calls of attention with branches, for the tests of each kernel."""

import numpy as np

from meshwright.testing import KernelCase


def random_branches(seed, longest):
    """Runs of any branch in any order, whose positions begin anywhere. That asks more than a real layout does."""
    rng = np.random.default_rng(seed)
    length, kv_length = map(int, rng.integers(longest // 3, longest, 2))
    arguments = {"causal": seed % 4 > 0, "return_lse": True}
    for prefix, size in (("", length), ("kv_", kv_length)):
        runs = np.cumsum(rng.random((2, size)) < 4 / longest, axis=1)
        arguments[f"{prefix}branch_ids"] = np.int32(rng.integers(0, 3, size + 1)[runs])
        arguments[f"{prefix}positions"] = np.int32(np.arange(size) - rng.integers(0, longest // 2, size + 1)[runs])
        if seed % 3 == 0:
            arguments[f"{prefix}segment_ids"] = np.int32(runs // 3)
    if seed % 2:
        arguments["window"] = int(rng.integers(1, longest // 2))
    if seed % 5 == 1:
        arguments |= {"q_offset": np.array(rng.integers(-20, longest), np.int32), "dropout": 0.2, "seed": 5}
    shapes = {"q": (2, length, 2, 16), "k": (2, kv_length, 1, 16), "v": (2, kv_length, 1, 16)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    return KernelCase("attention", f"random-{seed}", inputs, arguments)
