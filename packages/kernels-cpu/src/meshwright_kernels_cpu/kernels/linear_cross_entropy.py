"""Fused linear cross-entropy, in tiles of logits that stay in the cache.

The matmuls are those of `fused_linear` where that is faster in bf16, or with `int16` if the head is frozen. Otherwise
they are the framework's.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward pass sums those
rows as flash attention sums values, so the logits are computed once. A head that trains needs them again,
and in PyTorch they are kept if they are few.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from meshwright.arrays import Array, dtype_name, framework_of, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.targets import IGNORED, UNUSED
from meshwright_kernels_cpu.kernels.fused_linear import fused_linear, fused_linear_backward, weight_gradient
from meshwright_kernels_cpu.kernels.inputs import in_dtype, in_supported_float
from meshwright_kernels_cpu.launching import Output, backend, launch
from meshwright_kernels_cpu.support import multiplies_bf16

# A tile's size. JAX skips whole tiles of tokens that have no target, so its tiles have fewer.
_TILE_TOKENS = {"torch": 1024, "jax": 512}
_TILE_VOCABULARY = 2048
# The most logits that a head which trains saves for its backward pass.
_MAX_SAVED_LOGITS = 2**26
# With fewer, packing the head would cost more than it saves.
_FEWEST_FUSED_TOKENS = 64


class _Options(NamedTuple):
    """If gradients are wanted, either the head `trains`, or it is frozen and the forward pass `sums_rows`."""

    scale: float
    softcap: float
    sums_rows: bool = False
    trains: bool = False
    int16: bool = False


def linear_cross_entropy(
    x: Array,
    weight: Array,
    targets: Array,
    *,
    bias: Array | None,
    scale: float,
    softcap: float | None,
    int16: bool = False,
) -> tuple[Array, Array]:
    options = _Options(float(scale), float(softcap or 0), int16=int16)
    weight = namespace(x).astype(weight, x.dtype, copy=False)
    results = _LOSS(options, x, weight, in_supported_float(bias), in_dtype(targets, "int32"))
    return results[0], results[1]


def _for_gradients(options: _Options, wanted: tuple[bool, ...]) -> _Options:
    trains = wanted[1] or wanted[2]
    return _Options(
        options.scale, options.softcap, sums_rows=not trains, trains=trains, int16=options.int16 and not trains
    )


def _is_fused(options: _Options, x: Array) -> bool:
    """Whether the matmuls are those of `fused_linear`."""
    is_faster = multiplies_bf16() if dtype_name(x) == "bfloat16" else options.int16
    return is_faster and len(x) >= _FEWEST_FUSED_TOKENS


def _raw_logits(x: Array, weight_rows: Array, *, is_fused: bool) -> Array:
    """In PyTorch they have the dtype of `x`, and in JAX f32."""
    xp = namespace(x)
    if not is_fused:
        return xp.gemm(x, weight_rows, "nt")
    return fused_linear(x, weight_rows, adapters=[None], dtype=xp.float32 if framework_of(x) == "jax" else None)[0]


def _scan_tiles(
    tile_step: Callable[..., Any],
    per_token: list[Array],
    sums: list[Array],
    weight: Array,
    bias: Array,
    head_wanted: tuple[bool, ...],
) -> Any:
    """Run `tile_step` on each tile of tokens by vocabulary.

    Args:
        tile_step: Takes a tile's x, the kernel's other inputs, its rows of the weight, the gradients of those rows
            and of their biases, and its tokens' sums. Returns the last two, after adding to them.
        per_token: x, the targets, and what the backward pass gives the kernel for each token, or None.
        sums: The initial values of the sums over the vocabulary, with a row for each token.
        weight: The head's weight.
        bias: The head's bias, or None.
        head_wanted: Whether the weight and the bias get gradients.

    Returns:
        The sums, and the gradients of the weight and the bias.
    """
    xp = namespace(weight)
    framework = framework_of(weight)
    loops = backend(framework)
    tokens = len(per_token[0])
    token_tiles = max(1, -(-tokens // _TILE_TOKENS[framework]))
    tile_tokens = -(-tokens // token_tiles) or 1

    def vocabulary_step(sums: Any, first_id: Any, weight_rows: Array, biases: Array) -> Any:
        def token_step(gradients: Any, _: Any, x: Array, targets: Array, backward_inputs: Array, *sums: Array) -> Any:
            def run_tile() -> Any:
                in_tile = xp.where(targets == UNUSED, IGNORED, targets - first_id)
                return tile_step(x, (biases, in_tile, backward_inputs), weight_rows, gradients, sums)

            return loops.skip_if(lambda: xp.all(targets == UNUSED), run_tile, (gradients, list(sums)))

        head = weight_rows, biases
        zeros = [
            xp.zeros_like(parameter, dtype=xp.float32) if is_wanted else None
            for parameter, is_wanted in zip(head, head_wanted, strict=True)
        ]
        gradients, sums = loops.scan_chunks(token_step, zeros, [*per_token, *sums], tile_tokens)
        gradients = [
            None if gradient is None else xp.astype(gradient, parameter.dtype, copy=False)
            for gradient, parameter in zip(gradients, head, strict=True)
        ]
        return sums, gradients

    return loops.scan_chunks(vocabulary_step, sums, (weight, bias), _TILE_VOCABULARY)


def _merge_statistics(old: Array, new: Array) -> tuple[Array, Array, Array]:
    """Merge the softmax statistics of two parts of the vocabulary. Also returns the factor that rescaled each.

    A token has five: its largest logit, its sum of exp(logit - largest), its target's logit, the target's term of that
    sum times the target's derivative, and that derivative, which is of the scale and the soft cap.
    """
    xp = namespace(old)
    peak = xp.maximum(old[:, :1], new[:, :1])
    old_factor = xp.exp(old[:, :1] - peak)
    new_factor = xp.exp(new[:, :1] - peak)
    rescaled = old_factor * old[:, 1::2] + new_factor * new[:, 1::2]
    added = old[:, 2::2] + new[:, 2::2]
    merged = xp.concat([peak, rescaled[:, :1], added[:, :1], rescaled[:, 1:], added[:, 1:]], axis=1)
    return merged, old_factor, new_factor


def _forward(options: _Options, x: Array, weight: Array, bias: Array, targets: Array) -> list[Array]:
    """Returns the target's logit and the log-sum-exp, and then what the backward pass needs.

    That is the target's two factors, the sum of the other rows weighted by the softmax, and any saved tiles of logits.
    """
    xp = namespace(x)
    framework = framework_of(x)
    weighted_sum = backend(framework).weighted_sum
    saves_tiles = options.trains and framework == "torch" and x.shape[0] * weight.shape[0] <= _MAX_SAVED_LOGITS
    saved_tiles = list[Array]()
    is_fused = _is_fused(options, x)
    if is_fused:  # It skips rows of zeros.
        x = xp.where((targets == UNUSED)[:, None], 0.0, x)

    def tile_step(x: Array, inputs: Any, weight_rows: Array, no_gradients: Any, sums: Any) -> Any:
        raw_logits = _raw_logits(x, weight_rows, is_fused=is_fused)
        if saves_tiles:
            saved_tiles.append(raw_logits)
        terms_output = Output(raw_logits.shape, x.dtype, overwrites=0) if options.sums_rows else None
        outputs = terms_output, Output((len(x), 5), xp.float32)
        terms, tile_statistics = launch("logits", (raw_logits, *inputs), outputs, options.scale, options.softcap)
        statistics, other_rows = sums
        statistics, old_factor, new_factor = _merge_statistics(statistics, tile_statistics)
        if options.sums_rows:
            multiply = partial(fused_linear_backward, dtype=xp.float32) if is_fused else xp.gemm
            new_rows = multiply(terms, weight_rows)
            other_rows = weighted_sum(other_rows, old_factor, new_rows, new_factor)
        return no_gradients, [statistics, other_rows]

    zeros = xp.zeros((len(x), 4), dtype=xp.float32, device=xp.device_of(x))
    summed_width = x.shape[1] if options.sums_rows else 0
    other_rows = xp.zeros((len(x), summed_width), dtype=xp.float32, device=xp.device_of(x))
    statistics = xp.concat([zeros[:, :1] - 3e38, zeros], axis=1)
    (statistics, other_rows), _ = _scan_tiles(
        tile_step, [x, targets, None], [statistics, other_rows], weight, bias, head_wanted=(False, False)
    )
    total = xp.where(statistics[:, 1:2] == 0, 1.0, statistics[:, 1:2])
    lse = xp.where(statistics[:, 1] == 0, 0.0, statistics[:, 0] + xp.log(total[:, 0]))
    target_logit = statistics[:, 2] + 0  # A copy, and not a view.
    target_factors = xp.concat([statistics[:, 3:4] / total, statistics[:, 4:]], axis=1)
    return [target_logit, lse, target_factors, other_rows / total, *saved_tiles]


def _backward(
    options: _Options, wanted: tuple[bool, ...], d_target_logit: Array, d_lse: Array, *saved: Array
) -> list[Array]:
    lse, target_factors, other_rows, *saved_tiles, x, weight, bias, targets = saved
    xp = namespace(d_lse)
    if options.sums_rows:
        # The target's term stays apart: it nearly cancels in a token that is predicted well, and what is left would
        # be lost in a bf16 sum.
        d_target = d_lse * target_factors[:, 0] + d_target_logit * target_factors[:, 1]
        dx = d_lse[:, None] * other_rows + d_target[:, None] * weight[xp.clip(targets, 0, None)]
        return [xp.astype(dx, weight.dtype, copy=False)]
    is_fused = _is_fused(options, x)

    def tile_step(x: Array, inputs: Any, weight_rows: Array, gradients: Any, sums: Any) -> Any:
        if saved_tiles:
            raw_logits = saved_tiles.pop(0)
            output = Output(raw_logits.shape, x.dtype)  # Another backward pass may read the saved tile again.
        else:
            raw_logits = _raw_logits(x, weight_rows, is_fused=is_fused)
            output = Output(raw_logits.shape, x.dtype, overwrites=0)
        d_logits, _ = launch("logits", (raw_logits, *inputs), (output, None), options.scale, options.softcap)
        if is_fused:
            d_weight = gradients[0] + weight_gradient(d_logits, x) if wanted[1] else None
            dx = sums[0] + fused_linear_backward(d_logits, weight_rows, dtype=xp.float32)
        else:
            d_weight = xp.gemm_add(gradients[0], d_logits, x, "tn") if wanted[1] else None
            dx = xp.gemm_add(sums[0], d_logits, weight_rows)
        d_bias = gradients[1] + xp.sum(d_logits, axis=0, dtype=xp.float32) if wanted[2] else None
        return [d_weight, d_bias], [dx]

    backward_inputs = xp.stack([xp.where(targets == UNUSED, xp.inf, lse), d_lse, d_target_logit], axis=1)
    (dx,), head_gradients = _scan_tiles(
        tile_step, [x, targets, backward_inputs], [xp.zeros_like(x, dtype=xp.float32)], weight, bias, wanted[1:3]
    )
    return [xp.astype(dx, x.dtype, copy=False), *head_gradients]


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only a head that trains needs the input."""
    x, *head_and_targets = arrays
    return (*results[1:], x if wanted[1] or wanted[2] else None, *head_and_targets)


_LOSS = CustomVJP(
    "cpu_linear_cross_entropy", _Options, _forward, _backward, _save_for_backward, _for_gradients, num_outputs=2
)
