"""FlashAttention-2 (Dao, 2023, arXiv:2307.08691).

The backward pass is two kernels, one over queries and one over keys. That takes seven matmuls where atomic
sums would take five, and gives the same bits in every run.
"""

from typing import Any

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP, save_results_and_inputs
from meshwright.kernels.custom_vjp.attention import AttentionOptions, attention_options, stack_ids
from meshwright.kernels.masks import DRAW_RANGE
from meshwright_kernels_gpu.kernels.attention.backward import attention_dkv, attention_dq
from meshwright_kernels_gpu.kernels.attention.forward import attention_forward
from meshwright_kernels_gpu.kernels.attention.pairs import Form
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two
from meshwright_kernels_gpu.launching import Output, as_constant, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned

# q, k, v, the bias, the mask, the ids of queries and of keys, the queries' offset, and dropout's seed.
_FORWARD_INPUTS = 9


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
    branch_ids: Array | None = None,
    kv_branch_ids: Array | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
) -> tuple[Array, Array]:
    xp = namespace(q)
    options, offset = attention_options(causal, window, q_offset, scale, softcap, dropout)

    def as_int32_array(number: Any) -> Array:
        return xp.reshape(xp.asarray(number, dtype=xp.int32, device=xp.device_of(q)), (1,))

    offset = None if offset is None else as_int32_array(offset)
    seed = as_int32_array(seed) if dropout else None
    q_ids = stack_ids(segment_ids, branch_ids, positions, axis=1)
    k_ids = stack_ids(kv_segment_ids, kv_branch_ids, kv_positions, axis=1)
    results = _ATTENTION(options, q, k, v, bias, mask, q_ids, k_ids, offset, seed)
    return results[0], xp.permute_dims(results[1], (0, 2, 1))


def _form(options: AttentionOptions, q: Array, k: Array, v: Array, *extras: Array) -> Form:
    bias, mask, q_ids, _, offset, _ = extras
    id_rows = 1 if q_ids is None or q_ids.ndim == 2 else int(q_ids.shape[1])
    return Form(
        width=int(q.shape[3]),
        v_width=int(v.shape[3]),
        causal=bool(options.causal),
        window=bool(options.window > 0) and id_rows < 3,
        segments=q_ids is not None,
        branches=id_rows >= 2,
        positions=id_rows == 3,
        id_rows=id_rows,
        mask=mask is not None,
        bias=bias is not None,
        softcap=bool(options.softcap > 0),
        dropout=bool(options.dropout > 0),
        offset_array=offset is not None,
        plain=bool(options.scale > 0 and bias is None and not options.softcap),
    )


def _launch_tuned(
    name: str, kernel: Any, options: AttentionOptions, outputs: list[Any], *arrays: Array, **constants: Any
) -> Any:
    """Launch one of the three kernels. The arrays are the inputs of the forward pass, and then the kernel's own."""
    form = _form(options, *arrays[:_FORWARD_INPUTS])
    q, k = arrays[:2]
    batch, length, heads, _ = q.shape
    kv_length, kv_heads = k.shape[1:3]
    # What a model never changes is compiled in. The registers that this frees make room for a third program.
    sizes = as_constant(heads, q), as_constant(kv_heads, q), length, kv_length

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        # q, k, v, the bias and the mask are read where they lie.
        strided_inputs = [None if x is None else strided(x) for x in arrays[:5]]
        strides: list[Any] = []
        for x in strided_inputs:
            strides += (0, 0, 0, 0) if x is None else x.strides
        for index in (1, 5, 9):  # The strides between the tokens of q, k and v.
            strides[index] = as_constant(strides[index], q)
        if name == "attention_dkv":
            programs_per_sequence = kv_heads * ceil_div(kv_length, tile.columns)
        else:
            programs_per_sequence = heads * ceil_div(length, tile.rows)
        return launch(
            kernel,
            [*strided_inputs, *arrays[5:]],
            outputs,
            (batch * programs_per_sequence,),
            strides=tuple(strides),
            sizes=(*sizes, options.offset, options.window, round(options.dropout * DRAW_RANGE)),
            factors=(options.scale, options.softcap, 1 / (1 - options.dropout)),
            F=form,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **constants,
            **tile.options,
        )

    variant = "bias" if form.bias or form.mask else str(next_power_of_two(form.width, 64))
    return run_tuned(name, variant, form, run, *arrays)


def _forward(options: AttentionOptions, q: Array, k: Array, v: Array, bias: Array, *extras: Array) -> list[Array]:
    """Returns the output and the log-sum-exp, and with a bias the gains that make up for the latter's rounding."""
    batch, length, heads, _ = q.shape
    per_query = Output((batch, heads, length), "float32")
    outputs = [Output((batch, length, heads, v.shape[3]), q.dtype), per_query, None if bias is None else per_query]
    results = _launch_tuned("attention_forward", attention_forward, options, outputs, q, k, v, bias, *extras)
    return [x for x in results if x is not None]


def _backward(
    options: AttentionOptions, wanted: tuple[bool, ...], grad_output: Array, d_lse: Array, *saved: Array
) -> list[Array]:
    inputs = saved[-_FORWARD_INPUTS:]
    q, k, v, bias = inputs[:4]
    xp = namespace(q)
    trains_bias = wanted[3]
    if bias is None:
        output, lse = saved[:2]
    else:
        _, output, lse, gains = saved[:4]  # The first is the cotangent of the gains.
        # Every gradient is linear in the probabilities, so the cotangents can carry their gains.
        d_lse = d_lse * gains
        grad_output = xp.astype(grad_output * xp.permute_dims(gains, (0, 2, 1))[..., None], q.dtype)
    per_query = Output(lse.shape, "float32")
    per_score = Output((*lse.shape, k.shape[1]), "float32", zeroed=True) if trains_bias else None
    outputs = [Output(q.shape, q.dtype), per_query, per_query, per_score]
    dq, shifts, deltas, d_bias = _launch_tuned(
        "attention_dq", attention_dq, options, outputs, *inputs, grad_output, d_lse, output, lse, D_BIAS=trains_bias
    )
    outputs = [Output(k.shape, k.dtype), Output(v.shape, v.dtype)]
    dk, dv = _launch_tuned("attention_dkv", attention_dkv, options, outputs, *inputs, grad_output, shifts, deltas)
    if trains_bias:
        broadcast_axes = tuple(axis for axis in range(4) if bias.shape[axis] == 1)
        if broadcast_axes:
            d_bias = xp.sum(d_bias, axis=broadcast_axes, keepdims=True)
        d_bias = xp.astype(d_bias, bias.dtype, copy=False)
    return [dq, dk, dv, d_bias]


_ATTENTION = CustomVJP("attention", AttentionOptions, _forward, _backward, save_results_and_inputs)
