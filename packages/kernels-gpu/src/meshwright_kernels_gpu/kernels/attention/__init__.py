"""FlashAttention-2 (Dao, 2023, arXiv:2307.08691).

The backward pass is two kernels, one over queries and one over keys. That takes seven products where atomic
sums would take five, and gives the same bits in every run.
"""

from functools import partial
from typing import Any

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP, save_results_and_inputs
from meshwright.kernels.custom_vjp.attention import AttentionOptions, attention_options
from meshwright.kernels.masks import DRAW_RANGE
from meshwright_kernels_gpu.kernels.attention.backward import attention_dkv, attention_dq
from meshwright_kernels_gpu.kernels.attention.forward import attention_forward
from meshwright_kernels_gpu.kernels.attention.pairs import Form
from meshwright_kernels_gpu.kernels.grids import ceil_div, power_of_two
from meshwright_kernels_gpu.launching import Output, fixed, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Array | None,
    kv_segment_ids: Array | None,
    mask: Array | None,
    bias: Array | None,
    softcap: float | None,
    scale: float,
    q_offset: Any,
    dropout: float,
    seed: Any,
    return_lse: bool,
    softmax_dtype: str | None = None,
) -> tuple[Array, Array]:
    xp = namespace(q)
    options, offset = attention_options(causal, window, q_offset, scale, softcap, dropout)
    offset, seed = (
        xp.reshape(xp.asarray(x, dtype=xp.int32, device=xp.device_of(q)), (1,)) if needed else None
        for x, needed in ((offset, offset is not None), (seed, dropout))
    )
    results = _ATTENTION(options, q, k, v, bias, mask, segment_ids, kv_segment_ids, offset, seed)
    return results[0], xp.permute_dims(results[1], (0, 2, 1))


def _form(options: AttentionOptions, q: Array, k: Array, v: Array, *extras: Array) -> Form:
    bias, mask, segments, _, offset, _ = (x is not None for x in extras)
    rule = options.causal, options.window > 0, segments, mask, bias, options.softcap > 0, options.dropout > 0, offset
    is_plain = options.scale > 0 and not (bias or options.softcap)
    return Form(int(q.shape[3]), int(v.shape[3]), *map(bool, (*rule, is_plain)))


def _run(
    name: str, kernel: Any, options: AttentionOptions, outputs: list[Any], *arrays: Array, **constants: Any
) -> Any:
    """The arrays are those of the forward pass, and then the kernel's own."""
    form = _form(options, *arrays[:9])
    q, k = arrays[:2]
    batch, length, heads, _ = q.shape
    kv_length, kv_heads = k.shape[1:3]
    # What a model never changes is compiled in. The registers that this frees make room for a third program.
    sizes = fixed(heads, q), fixed(kv_heads, q), length, kv_length

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        given = [None if x is None else strided(x) for x in arrays[:5]]
        strides = [stride for x in given for stride in (x.strides if x else (0,) * 4)]
        for of_a_token in (1, 5, 9):
            strides[of_a_token] = fixed(strides[of_a_token], q)
        blocks = (
            kv_heads * ceil_div(kv_length, tile.columns)
            if name == "attention_dkv"
            else heads * ceil_div(length, tile.rows)
        )
        return launch(
            kernel,
            [*given, *arrays[5:]],
            outputs,
            (batch * blocks,),
            strides=tuple(strides),
            sizes=(*sizes, options.offset, options.window, round(options.dropout * DRAW_RANGE)),
            factors=(options.scale, options.softcap, 1 / (1 - options.dropout)),
            F=form,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **constants,
            **tile.options,
        )

    variant = "bias" if form.bias or form.mask else str(power_of_two(form.width, 64))
    return tiled(name, variant, form, run, *arrays)


def _forward(options: AttentionOptions, q: Array, k: Array, v: Array, *extras: Array) -> list[Array]:
    batch, length, heads, _ = q.shape
    by_query = Output((batch, heads, length), "float32")
    outputs = [Output((batch, length, heads, v.shape[3]), q.dtype), by_query, None if extras[0] is None else by_query]
    return [
        x for x in _run("attention_forward", attention_forward, options, outputs, q, k, v, *extras) if x is not None
    ]


def _backward(
    options: AttentionOptions, wanted: tuple[bool, ...], d_output: Array, d_lse: Array, *kept: Array
) -> list[Array]:
    arrays = kept[-9:]
    q, k, v, bias = arrays[:4]
    output, lse = kept[:2] if bias is None else kept[1:3]
    xp = namespace(q)
    by_query = Output(lse.shape, "float32")
    if bias is not None:  # Every gradient is linear in the probabilities, so the cotangents can carry their gains.
        d_lse = d_lse * kept[3]
        d_output = xp.astype(d_output * xp.permute_dims(kept[3], (0, 2, 1))[..., None], q.dtype)
    scores = Output((*lse.shape, k.shape[1]), "float32", zeroed=True) if wanted[3] else None
    run = partial(_run, "attention_dq", attention_dq, options, [Output(q.shape, q.dtype), by_query, by_query, scores])
    dq, level, delta, d_bias = run(*arrays, d_output, d_lse, output, lse, D_BIAS=wanted[3])
    outputs = [Output(k.shape, k.dtype), Output(v.shape, v.dtype)]
    dk, dv = _run("attention_dkv", attention_dkv, options, outputs, *arrays, d_output, level, delta)
    if wanted[3]:
        if axes := tuple(axis for axis in range(4) if bias.shape[axis] == 1):
            d_bias = xp.sum(d_bias, axis=axes, keepdims=True)
        d_bias = xp.astype(d_bias, bias.dtype, copy=False)
    return [dq, dk, dv, d_bias]


_ATTENTION = CustomVJP("attention", AttentionOptions, _forward, _backward, save_results_and_inputs)
