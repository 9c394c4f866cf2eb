"""The calls that are compiled and timed, at the sizes of large models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import ops, quantize
from meshwright_kernels_tpu.support import CODES


@dataclass(frozen=True)
class Sizes:
    length: int = 4096
    longest: int = 32768
    width: int = 8192
    mlp: int = 28672
    heads: int = 32


@dataclass(frozen=True)
class Program:
    """One call of an op.

    Attributes:
        name: Its label in reports.
        op: The op's name.
        arrays: Makes the op's array arguments.
        options: The op's other arguments.
        trained: The arrays that get gradients.
        operations: The FLOPs of the forward pass. With 0, it is compiled and not timed.
        kernel: The implementation that is compiled.
    """

    name: str
    op: str
    arrays: Callable[[], dict[str, Any]]
    options: dict[str, Any]
    trained: tuple[str, ...] = ()
    operations: float = 0
    kernel: str = "pallas"

    def function(self, kernel: str) -> Callable[[dict[str, Any]], Any]:
        def forward_backward(arrays: dict[str, Any]) -> Any:
            def call(trained: dict[str, Any]) -> Any:
                return getattr(ops, self.op)(**arrays | trained, **self.options, implementation=kernel)

            result, pull_back = jax.vjp(call, {name: arrays[name] for name in self.trained})
            return result, pull_back(result)

        return jax.jit(forward_backward)


def programs(op: str, sizes: Sizes, dtype: str) -> Iterator[Program]:
    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(len(shape)), shape, dtype)

    if op in ("attention", "decode_attention"):
        programs_of_width = _attention if op == "attention" else _decoding
        for width in (64, 128):
            yield from programs_of_width(normal, sizes, width)
    else:
        yield from _matmuls(normal, sizes, op)


def _attention(normal: Any, sizes: Sizes, width: int) -> Iterator[Program]:
    odd_length = sizes.length // 2 - 47

    def program(
        label: str,
        length: int,
        extra_arrays: Any = dict,
        kernel: str = "pallas",
        visible_share: float = 0,
        **options: Any,
    ) -> Program:
        def arrays() -> dict[str, Any]:
            heads = {"q": sizes.heads, "k": sizes.heads // 4, "v": sizes.heads // 4}
            return {name: normal(1, length, count, width) for name, count in heads.items()} | dict(extra_arrays())

        trained = ("q", "k", "v", "bias") if "bias" in label else ("q", "k", "v")
        name = f"{label}, {length} tokens, heads of {width}"
        operations = 4 * visible_share * sizes.heads * width * length**2
        return Program(name, "attention", arrays, options, trained, operations, kernel)

    def packed() -> dict[str, Any]:
        return {"segment_ids": jnp.arange(sizes.longest)[None] // 1000}

    def branched() -> dict[str, Any]:
        index = jnp.arange(sizes.longest)[None] % 1000
        branch_ids = index // 250
        return packed() | {"branch_ids": branch_ids, "positions": index - 250 * jnp.maximum(branch_ids - 1, 0)}

    def biased() -> dict[str, Any]:
        return {
            "bias": normal(sizes.heads, odd_length, odd_length),
            "mask": normal(1, 1, 1, odd_length) > 0,
            "q_offset": jnp.int32(3),
        }

    yield program("causal", sizes.length, visible_share=0.5, causal=True)
    yield program("causal", sizes.longest, visible_share=0.5, causal=True)
    yield program("packed, window, soft cap", sizes.longest, packed, window=4096, softcap=50.0, return_lse=True)
    yield program("packed, branches, window", sizes.longest, branched, window=300)
    yield program("bias, mask, dropout", odd_length, biased, causal=True, dropout=0.1, seed=1)
    yield program("splash, packed", sizes.longest, packed, "splash", causal=True)


def _decoding(normal: Any, sizes: Sizes, width: int) -> Iterator[Program]:
    batch = 8

    def arrays(page_size: int, quantizer: str) -> dict[str, Any]:
        shape = (batch * sizes.longest // page_size, page_size) if page_size else (batch, sizes.longest)
        caches = {name: normal(*shape, sizes.heads // 4, width) for name in "kv"}
        caches = {name: quantize(x, quantizer) if quantizer else x for name, x in caches.items()}
        pages = {"pages": jnp.arange(shape[0])[::-1].reshape(batch, -1)} if page_size else {}
        return {"q": normal(batch, 1, sizes.heads, width), "lengths": jnp.full(batch, sizes.longest)} | caches | pages

    for page_size, quantizer in ((0, ""), (0, "int8"), (0, "nf4"), (16, ""), (128, "int8"), (128, "fp8")):
        paging = f", pages of {page_size}" if page_size else ""
        name = f"decoding, {quantizer or 'dense'}{paging}, heads of {width}"
        operations = 4 * batch * sizes.heads * sizes.longest * width
        yield Program(name, "decode_attention", partial(arrays, page_size, quantizer), {}, operations=operations)


def _matmuls(normal: Any, sizes: Sizes, op: str) -> Iterator[Program]:
    is_grouped = op == "grouped_matmul"
    height = sizes.width if is_grouped else sizes.mlp
    weight_shape = (8, height, sizes.width) if is_grouped else (height, sizes.width)
    prefix = "8 experts, " if is_grouped else ""

    def arrays(rows: int, quantizer: str) -> dict[str, Any]:
        weight = normal(*weight_shape)
        groups = {"sizes": jnp.arange(1, 9) * (rows // 36)} if is_grouped else {}
        return {"x": normal(rows, sizes.width), "weight": quantize(weight, quantizer) if quantizer else weight} | groups

    quantizers = {"matmul": [""], "grouped_matmul": ["", "nf4", "int8"], "quantized_matmul": list(CODES)}[op]
    for quantizer in quantizers:
        differentiable = ("x",) if quantizer else ("x", "weight")
        row_counts = [sizes.length]
        if quantizer in ("", "nf4", "int8") and not is_grouped:
            row_counts.append(1)
        for rows in row_counts:
            name = f"{prefix}{quantizer or 'dense'}, {rows} x {sizes.width} x {height}"
            trained = () if rows == 1 else differentiable
            yield Program(name, op, partial(arrays, rows, quantizer), {}, trained, 2 * rows * sizes.width * height)
