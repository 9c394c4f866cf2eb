"""Counts the bundles of instructions that attention compiles to, from the compiler's own dumps.

All kernels get 8 heads of 2048 x 128 in bf16, in blocks of 512 by 512.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from meshwright import MeshwrightError, ops
from meshwright_kernels_tpu.bench.jax.compiling import compile_for
from meshwright_kernels_tpu.blocks import settings

_HEADS = 8
_LENGTH = 2048
_WIDTH = 128
_BLOCK = 512


def count_bundles(generations: Sequence[str]) -> dict[str, Any]:
    """Compile, and report the counts. libtpu must not have started yet, since it reads its flags once."""
    settings.update({f"attention_{name}": {"queries": _BLOCK, "keys": _BLOCK} for name in ("forward", "backward")})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        rows = [_row(Path(folder), name, causal) for name in generations for causal in (False, True)]
    return {"bundles": rows, "failures": []}


def _row(folder: Path, generation: str, causal: bool) -> dict[str, Any]:
    click.echo(f"Compiling for {generation}", err=True)

    def bundles(function: Any, shape: tuple[int, ...], *kernels: str) -> list[int]:
        def forward_backward(q: Any, k: Any, v: Any, grad_output: Any) -> Any:
            output, pull_back = jax.vjp(function, q, k, v)
            return output, pull_back(grad_output)

        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        if len(kernels) == 1:
            compile_for(generation, function, x, x, x)
        else:
            compile_for(generation, forward_backward, x, x, x, x)
        return _read_counts(folder, kernels)

    def make_splash(fused: bool) -> Any:
        mask_class = splash.CausalMask if causal else splash.FullMask
        mask = splash.MultiHeadMask([mask_class((_LENGTH, _LENGTH))] * _HEADS)
        dq = None if fused else _BLOCK
        sizes = splash.BlockSizes(_BLOCK, _BLOCK, _BLOCK, _BLOCK, _BLOCK, _BLOCK, dq, dq, use_fused_bwd_kernel=fused)
        return splash.make_splash_mha_single_device(mask, block_sizes=sizes)

    our_attention = partial(ops.attention, causal=causal, implementation="pallas")
    jax_flash_attention = partial(
        flash.flash_attention, causal=causal, block_sizes=flash.BlockSizes(_BLOCK, _BLOCK, _BLOCK, 1)
    )
    ours = bundles(our_attention, (1, _LENGTH, _HEADS, _WIDTH), "attention_forward", "attention_backward")
    fused = bundles(make_splash(True), (_HEADS, _LENGTH, _WIDTH), "mha_fwd", "mha_dkv")
    return {
        "generation": generation,
        "mask": "causal" if causal else "none",
        "forward": ours[0],
        "flash forward": bundles(jax_flash_attention, (1, _HEADS, _LENGTH, _WIDTH), "flash_attention")[0],
        "splash forward": fused[0],
        "backward": ours[1],
        "splash backward, fused": fused[1],
        "splash backward": sum(bundles(make_splash(False), (_HEADS, _LENGTH, _WIDTH), "mha_dq", "mha_dkv")),
    }


def _read_counts(folder: Path, kernels: Sequence[str]) -> list[int]:
    """Read each kernel's count of bundles, and then remove the dumps."""
    counts = []
    for kernel in kernels:
        files = list(folder.rglob(f"*{kernel}*schedule-analysis_final_bundles.txt"))
        match = len(files) == 1 and re.search(r"total scheduled bundles:\s*(\d+)", files[0].read_text("utf-8"))
        if not match:
            raise MeshwrightError(
                f"This libtpu's dumps have no count for {kernel}. Install the one of constraints.txt."
            )
        counts.append(int(match[1]))
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        file.unlink()
    return counts
