"""Which kernel serves each op on a framework's best device, and why those before it do not."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from meshwright.descriptions import Call
from meshwright.kernels.dispatch import deliberate, kernels_amiss
from meshwright.modules import backend
from meshwright_train.finetune.doctor.check import Check

# Calls as QLoRA and generation make them: a label, the op and its features.
_CALLS = (
    ("packed attention", "attention", "causal segment_ids"),
    ("causal attention", "attention", "causal"),
    ("decode_attention", "decode_attention", ""),
    ("dequantize", "dequantize", "nf4"),
    ("gated_activation", "gated_activation", "silu"),
    ("grouped_matmul", "grouped_matmul", ""),
    ("linear_cross_entropy", "linear_cross_entropy", ""),
    ("norm", "norm", "rmsnorm weight"),
    ("quantized_matmul", "quantized_matmul", "nf4"),
    ("rotary", "rotary", ""),
    ("softmax", "softmax", "causal"),
)
_WIDTH = 64
_THREADS = 4


def checks(framework: str) -> Iterator[Check]:
    half = backend(framework)
    device = half.find_device("auto")
    kind = half.kind_of(device)
    dtype = "bfloat16" if half.has_bf16(device) else "float32"
    served: dict[str, list[str]] = defaultdict(list)
    passed_over: dict[tuple[str, str], list[str]] = defaultdict(list)
    calls = [Call(op, framework, kind, dtype, _WIDTH, frozenset(features.split())) for _, op, features in _CALLS]
    # On a GPU, most of the time is the compilers', which let other threads run.
    with ThreadPoolExecutor(1 if kind == "cpu" else _THREADS) as threads:
        verdicts = list(threads.map(partial(deliberate, timed=False), calls))
    for (label, *_), verdict in zip(_CALLS, verdicts, strict=True):
        served[verdict.entry.description.name].append(label)
        for name, reason in verdict.passed_over.items():
            passed_over[name, reason].append(label)
        for failure in verdict.failures:
            yield Check(f"{framework} {label}", "failed", f"{failure} Update or uninstall its package.")
    lines = [f"{name} serves {', '.join(labels)}." for name, labels in served.items()]
    for (name, reason), labels in passed_over.items():
        # Of a kernel that serves nothing, the reason is enough.
        which = f" {', '.join(labels)}" if name in served else ""
        lines.append(f"{name} does not serve{which}: {reason}")
    amiss = kernels_amiss(framework, kind)
    yield Check(f"{framework} kernels", "warning" if amiss else "ok", "\n".join([amiss, *lines] if amiss else lines))
