"""Each suite passes a sound plugin, and names the rule that a broken one breaks. Strategies' need more packages."""

import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import meshwright as mw
from meshwright.descriptions import Choice, Kernel
from meshwright.interfaces import Quantizer, Storage
from meshwright.ops._norm import reference as norm
from meshwright.testing import check_kernels, check_quantizer, check_storage, installed


def kernel(function, framework="torch", **options):
    return [Kernel("mine", function, op="norm", frameworks=(framework,), **options)]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_sound_kernel_passes_and_what_it_declines_is_returned(plugin, framework):
    def declines(call):
        return "it has no layernorm" if "layernorm" in call.features else None

    with installed(plugin(kernels=kernel(norm, framework, declines=declines))):
        declined = check_kernels("mine", dtypes=["bfloat16"])
    assert len(declined) == 3
    assert all("it has no layernorm" in line for line in declined)


@pytest.mark.parametrize(
    ("kernels", "words"),
    [
        (kernel(lambda *xs, **options: norm(*xs, **options | {"eps": 1e-6})), "array 0 is off by"),
        (kernel(lambda *xs, **options: norm(*xs, **options).float()), "is float32, not bfloat16"),
        (kernel(lambda x, *xs, **options: norm(x + 0.01 * (x - x.detach()), *xs, **options)), "array 1 is off by"),
        (kernel(lambda x, *xs, **options: norm(mw.namespace(x).stop_gradient(x), *xs, **options), "jax"), "array 1"),
        (kernel(norm, declines=lambda call: "it is shy"), "Every case of norm was declined.*it is shy"),
        ([], "No kernel named 'mine'"),
    ],
)
def test_a_broken_kernel_is_caught(plugin, kernels, words):
    with installed(plugin(kernels=kernels)), pytest.raises(AssertionError, match=words):
        check_kernels("mine")


class Pairs(Quantizer):
    name: Literal["pairs"] = "pairs"
    block_size: int = 2

    def scales(self, pairs):
        xp = mw.namespace(pairs)
        return xp.max(xp.abs(pairs), axis=-1) * (1 / 64)

    def quantize(self, weight):
        xp = mw.namespace(weight)
        even = xp.astype(xp.concat([weight, 0 * weight[..., : weight.shape[-1] % 2]], axis=-1), xp.float32)
        pairs = xp.reshape(even, (*weight.shape[:-1], -1, 2))
        scales = self.scales(pairs)
        codes = xp.round(pairs * (1 / xp.where(scales > 0, scales, 1))[..., None])
        return xp.reshape(xp.astype(codes, xp.int8), even.shape), scales

    def dequantize(self, codes, scales, in_features):
        return (codes * mw.namespace(codes).repeat(scales, 2, axis=-1))[..., :in_features]


def after(change):
    return {"quantize": lambda self, weight: change(weight, *Pairs.quantize(self, weight))}


def with_scales(change):
    return {"scales": lambda self, pairs: change(Pairs.scales(self, pairs))}


def spoiling(self, codes, scales, in_features):
    dense = Pairs.dequantize(self, codes, scales, in_features)
    scales *= 2
    return dense


BROKEN_QUANTIZERS = {
    "must be integers": after(lambda weight, codes, scales: (np.float32(codes), scales)),
    "must be float32": after(lambda weight, codes, scales: (codes, np.float16(scales))),
    "one for each block": after(lambda weight, codes, scales: (codes, scales[..., :1])),
    "a scale is not finite": after(lambda weight, codes, scales: (codes, scales * scales / scales)),
    "quantize changed its argument": after(lambda weight, *both: weight.fill(0) or both),
    "dequantize changed its arguments": {"dequantize": spoiling},
    "whole blocks: the dequantized weight is off": with_scales(lambda scales: 8 * scales),
    "small weights: the dequantized weight is off": with_scales(lambda scales: scales + 1e-8),
    "has shape": {"dequantize": lambda self, codes, scales, width: Pairs.dequantize(self, codes, scales, None)},
    "must stay zero": {"dequantize": lambda self, *parts: Pairs.dequantize(self, *parts) + np.float32(1e-20)},
    "some columns of the codes": after(lambda weight, codes, scales: (codes[..., ::-1], scales))
    | {"dequantize": lambda self, codes, *rest: Pairs.dequantize(self, codes[..., ::-1], *rest)},
    "depend on the other rows": with_scales(lambda scales: scales + 1e-3 * scales.max() * (scales > 0)),
    "in torch differ from NumPy's": with_scales(lambda x: x if isinstance(x, np.ndarray) else x * 1.000001),
}


@pytest.mark.parametrize("words", BROKEN_QUANTIZERS)
def test_a_broken_quantizer_is_caught(plugin, words):
    kind = type(Pairs)("Broken", (Pairs,), {"__module__": __name__, **BROKEN_QUANTIZERS[words]})
    with installed(plugin(quantizers=[Choice("pairs", kind)])), pytest.raises(AssertionError, match=words):
        check_quantizer("pairs", error=0.01)


def test_a_sound_quantizer_passes_under_its_own_name(plugin):
    with installed(plugin(quantizers=[Choice("pairs", Pairs), Choice("twos", Pairs)])):
        check_quantizer("pairs", error=0.01, frameworks=[])
        with pytest.raises(mw.UsageError, match="'pairs'"):
            check_quantizer("twos", error=0.01)


class Memory(Storage):
    def __init__(self, location, options):
        super().__init__(location, options)
        self.files = options["files"]
        self.locks = options["locks"]

    def sizes(self, folder=""):
        return {name: len(data) for name, data in self.files.items() if name.startswith(folder and f"{folder}/")}

    def read(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        return self.files[name]

    def open(self, name, start, size):
        return io.BytesIO(self.read(name)[start:])

    def write(self, name, chunks):
        self.files[name] = b"".join(chunks)

    def delete(self, name):
        self.files.pop(name, None)

    def lock(self):
        if self.locks:
            raise BlockingIOError
        self.locks.append(self)
        return self.locks.clear


def in_place(self, name, chunks):
    self.files[name] = b""
    for chunk in chunks:
        self.files[name] += chunk


def remembered(self, folder=""):
    return dict(vars(self).setdefault(f"listing {folder}", Memory.sizes(self, folder)))


BROKEN_STORAGES = {
    "read must raise FileNotFoundError": {"read": lambda self, name: self.files.get(name, b"")},
    "begin at the offset": {"open": lambda self, name, start, size: Memory.open(self, name, 0, size)},
    "must replace a file": {"write": lambda self, name, chunks: self.files.setdefault(name, b"".join(chunks))},
    "delete must accept": {"delete": lambda self, name: self.read(name) is None or Memory.delete(self, name)},
    "as they are now": {"sizes": remembered},
    r"sizes\('step-1'\)": {"sizes": lambda self, at="": {n: len(x) for n, x in self.files.items() if n.startswith(at)}},
    "During a write": {"write": in_place},
    "while another has the lock": {"lock": lambda self: self.locks.clear},
    "must be free": {"lock": lambda self: Memory.lock(self) and (lambda: None)},
}


def test_a_sound_storage_passes_and_is_left_empty():
    files = {}
    check_storage(Memory, "memory://runs", {"files": files, "locks": []})
    assert files == {}


@pytest.mark.parametrize("words", BROKEN_STORAGES)
def test_a_broken_storage_is_caught(words):
    with pytest.raises(AssertionError, match=words):
        check_storage(type("Broken", (Memory,), BROKEN_STORAGES[words]), "memory://runs", {"files": {}, "locks": []})


def test_a_sound_executor_passes_and_a_broken_one_is_caught():
    """In a fresh process, since one that has used JAX must not fork."""
    flaws = {
        "none": "passed",
        "by ending": "each worker's result by rank",
        "no variables": "must have the variables RANK",
        "in turn": "The workers must run at once",
        "hides the cause": "must raise the first error",
        "waits": "When a worker raises, run must stop the others",
        "misses deaths": "When a worker dies",
    }
    command = [sys.executable, Path(__file__).with_name("forking.py"), *flaws]
    verdicts = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    for (flaw, words), verdict in zip(flaws.items(), verdicts, strict=True):
        assert words in verdict, flaw
