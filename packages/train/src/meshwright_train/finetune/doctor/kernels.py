"""Checks which kernel serves each op on a framework's best device, and why those before it do not."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from meshwright import modules
from meshwright.descriptions import Call
from meshwright.kernels.dispatch import select_kernel, why_kernels_unavailable
from meshwright_train.finetune.doctor.check import Check

# Calls as QLoRA and generation make them: a label, the op and its features.
_CALLS = (
    ("packed attention", "attention", "causal segment_ids"),
    ("causal attention", "attention", "causal"),
    ("decode_attention", "decode_attention", ""),
    ("dequantize", "dequantize", "nf4"),
    ("fused_linear", "fused_linear", "nf4"),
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
    """A failure for each kernel that fails its first-use check, and then a summary of which serves what."""
    backend = modules.backend(framework)
    device = backend.find_device("auto")
    device_kind = backend.kind_of(device)
    dtype = "bfloat16" if backend.has_bf16(device) else "float32"
    calls = [Call(op, framework, device_kind, dtype, _WIDTH, frozenset(features.split())) for _, op, features in _CALLS]
    # On a GPU, most of the time is the compilers', which let other threads run.
    with ThreadPoolExecutor(1 if device_kind == "cpu" else _THREADS) as threads:
        verdicts = list(threads.map(partial(select_kernel, timed=False), calls))

    served: dict[str, list[str]] = defaultdict(list)
    declined: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, _, _), verdict in zip(_CALLS, verdicts, strict=True):
        served[verdict.entry.description.name].append(label)
        for kernel, reason in verdict.passed_over.items():
            declined[kernel, reason].append(label)
        for failure in verdict.failures:
            yield Check(f"{framework} {label}", "failed", f"{failure} Update or uninstall its package.")

    warning = why_kernels_unavailable(framework, device_kind)
    lines = [warning] if warning else []
    lines += [f"{kernel} serves {', '.join(labels)}." for kernel, labels in served.items()]
    for (kernel, reason), labels in declined.items():
        if kernel in served:
            lines.append(f"{kernel} does not serve {', '.join(labels)}: {reason}")
        else:  # Of a kernel that serves nothing, the reason is enough.
            lines.append(f"{kernel} does not serve: {reason}")
    yield Check(f"{framework} kernels", "warning" if warning else "ok", "\n".join(lines))
