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
    """`arrays` makes the op's array arguments. Those that are `trained` get gradients. `operations` are forward."""

    name: str
    op: str
    arrays: Callable[[], dict[str, Any]]
    options: dict[str, Any]
    trained: tuple[str, ...] = ()
    operations: float = 0
    kernel: str = "pallas"

    def function(self, kernel: str) -> Callable[[dict[str, Any]], Any]:
        def both(arrays: dict[str, Any]) -> Any:
            def call(trained: dict[str, Any]) -> Any:
                return getattr(ops, self.op)(**arrays | trained, **self.options, implementation=kernel)

            result, pull_back = jax.vjp(call, {name: arrays[name] for name in self.trained})
            return result, pull_back(result)

        return jax.jit(both)


def programs(op: str, sizes: Sizes, dtype: str) -> Iterator[Program]:
    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(len(shape)), shape, dtype)

    if op in ("attention", "decode_attention"):
        for width in (64, 128):
            yield from (_attention if op == "attention" else _decoding)(normal, sizes, width)
    else:
        yield from _products(normal, sizes, op)


def _attention(normal: Any, sizes: Sizes, width: int) -> Iterator[Program]:
    def program(
        label: str, length: int, more: Any = dict, kernel: str = "pallas", share: float = 0, **options: Any
    ) -> Program:
        def arrays() -> dict[str, Any]:
            heads = {"q": sizes.heads, "k": sizes.heads // 4, "v": sizes.heads // 4}
            return {name: normal(1, length, count, width) for name, count in heads.items()} | dict(more())

        trained = "q", "k", "v", *["bias"] * ("bias" in label)
        name = f"{label}, {length} tokens, heads of {width}"
        operations = 4 * share * sizes.heads * width * length**2
        return Program(name, "attention", arrays, options, trained, operations, kernel)

    def packed() -> dict[str, Any]:
        return {"segment_ids": jnp.arange(sizes.longest)[None] // 1000}

    def biased() -> dict[str, Any]:
        return {"bias": normal(sizes.heads, odd, odd), "mask": normal(1, 1, 1, odd) > 0, "q_offset": jnp.int32(3)}

    odd = sizes.length // 2 - 47
    yield program("causal", sizes.length, share=0.5, causal=True)
    yield program("causal", sizes.longest, share=0.5, causal=True)
    yield program("packed, window, soft cap", sizes.longest, packed, window=4096, softcap=50.0, return_lse=True)
    yield program("bias, mask, dropout", odd, biased, causal=True, dropout=0.1, seed=1)
    yield program("splash, packed", sizes.longest, packed, "splash", causal=True)


def _decoding(normal: Any, sizes: Sizes, width: int) -> Iterator[Program]:
    def arrays(page: int, quantizer: str) -> dict[str, Any]:
        shape = (rows * sizes.longest // page, page) if page else (rows, sizes.longest)
        caches = {name: normal(*shape, sizes.heads // 4, width) for name in "kv"}
        caches = {name: quantize(x, quantizer) if quantizer else x for name, x in caches.items()}
        pages = {"pages": jnp.arange(shape[0])[::-1].reshape(rows, -1)} if page else {}
        return {"q": normal(rows, 1, sizes.heads, width), "lengths": jnp.full(rows, sizes.longest)} | caches | pages

    rows = 8
    for page, quantizer in ((0, ""), (0, "int8"), (0, "nf4"), (16, ""), (128, "int8"), (128, "fp8")):
        name = f"decoding, {quantizer or 'dense'}{f', pages of {page}' * bool(page)}, heads of {width}"
        yield Program(
            name,
            "decode_attention",
            partial(arrays, page, quantizer),
            {},
            (),
            4 * rows * sizes.heads * sizes.longest * width,
        )


def _products(normal: Any, sizes: Sizes, op: str) -> Iterator[Program]:
    def arrays(rows: int, quantizer: str) -> dict[str, Any]:
        weight = normal(*[8] * is_grouped, height, sizes.width)
        groups = {"sizes": jnp.arange(1, 9) * (rows // 36)} if is_grouped else {}
        return {"x": normal(rows, sizes.width), "weight": quantize(weight, quantizer) if quantizer else weight} | groups

    is_grouped = op == "grouped_matmul"
    height = sizes.width if is_grouped else sizes.mlp
    for quantizer in {"matmul": [""], "grouped_matmul": ["", "nf4", "int8"], "quantized_matmul": list(CODES)}[op]:
        for rows in (sizes.length, *[1] * (quantizer in ("", "nf4", "int8") and not is_grouped)):
            name = f"{'8 experts, ' * is_grouped}{quantizer or 'dense'}, {rows} x {sizes.width} x {height}"
            trained = () if rows == 1 else ("x",) if quantizer else ("x", "weight")
            yield Program(name, op, partial(arrays, rows, quantizer), {}, trained, 2 * rows * sizes.width * height)
