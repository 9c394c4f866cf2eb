"""Runs a script's functions named case_*, and writes down how each ended."""

import json
import re
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import meshwright as mw

PATTERNS = np.arange(2**16, dtype="<u2").view(np.uint8).reshape(256, 512)
SEGMENTS = np.int32([[1] * 5 + [2] * 14 + [3] * 3 + [0] * 2, [1] * 24])
BRANCHES = {
    "segment_ids": np.int32([[1] * 5 + [2] * 19, [1] * 24]),
    "branch_ids": np.int32([[0, 0, 1, 2, 2] + [0] * 4 + [1] * 7 + [2] * 5 + [3] * 3, [0] * 3 + [1] * 14 + [2] * 7]),
    "positions": np.int32([[0, 1, 2, 2, 3, *range(11), *range(4, 9), *range(4, 7)], [*range(17), *range(3, 10)]]),
}
ATTENTIONS = [
    {"window": 4} | BRANCHES,
    {"causal": True, "segment_ids": SEGMENTS},
    {"window": 8, "softcap": 2.0},
    {"segment_ids": SEGMENTS},
    {"causal": True, "segment_ids": SEGMENTS[:, :20]},  # 5 tokens on each of 4 devices cannot be halved.
]


def refused(words):
    return pytest.raises(mw.UsageError, match=re.escape(words))


def attention_inputs(arguments):
    """q, k and v with grouped heads, and the weights of the output in a loss."""
    length = arguments.get("segment_ids", SEGMENTS).shape[1]
    rng = np.random.default_rng(0)
    return [rng.standard_normal((2, length, heads, 8), np.float32) for heads in (4, 2, 2, 4)]


def run_all(namespace):
    failures = {}
    for name, case in list(namespace.items()):
        if name.startswith("case_"):
            try:
                failures[name] = case()
            except BaseException:
                failures[name] = traceback.format_exc()
    Path(sys.argv[1]).write_text(json.dumps(failures))
