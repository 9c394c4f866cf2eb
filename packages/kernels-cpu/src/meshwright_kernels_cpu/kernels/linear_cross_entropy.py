"""The head and its loss, in tiles of logits that stay in the cache. The products are the framework's.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward pass sums those
rows as flash attention sums values, so the logits are computed once. A head that trains needs them again,
and in PyTorch they are kept if they are few.
"""

from typing import Any, NamedTuple

from meshwright.arrays import Array, framework_of, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.targets import UNUSED
from meshwright_kernels_cpu.kernels.inputs import in_dtype, readable
from meshwright_kernels_cpu.launching import Output, half_of, launch

# A tile's size. JAX skips whole tiles of tokens that have no target, so its tiles have fewer.
_TOKENS = {"torch": 1024, "jax": 512}
_VOCABULARY = 2048
_MOST_KEPT = 2**26


class _Options(NamedTuple):
    scale: float
    softcap: float
    sums_rows: bool = False
    trains: bool = False


def linear_cross_entropy(
    x: Array, weight: Array, targets: Array, *, bias: Array | None, scale: float, softcap: float | None
) -> tuple[Array, Array]:
    options = _Options(float(scale), float(softcap or 0))
    weight = namespace(x).astype(weight, x.dtype, copy=False)
    results = _LOSS(options, x, weight, readable(bias), in_dtype(targets, "int32"))
    return results[0], results[1]


def _for_gradients(options: _Options, wanted: tuple[bool, ...]) -> _Options:
    return _Options(options.scale, options.softcap, not any(wanted[1:3]), any(wanted[1:3]))


def _over_tiles(work: Any, tokens: list[Array], sums: list[Array], weight: Array, bias: Array, wanted: Any) -> Any:
    """Each token's `sums`, and the gradients of the head that are `wanted`, after `work` has added to them."""
    xp = namespace(weight)
    half = half_of(weight)
    most = _TOKENS[framework_of(weight)]
    size = -(-len(tokens[0]) // max(1, -(-len(tokens[0]) // most))) or 1

    def vocabulary(sums: Any, first: Any, *head: Array) -> Any:
        def some(gradients: Any, _: Any, x: Array, targets: Array, given: Array, *sums: Array) -> Any:
            def tile() -> Any:
                return work(x, (head[1], targets - first, given), head[0], gradients, sums)

            return half.unless(lambda: xp.all(targets == UNUSED), tile, (gradients, list(sums)))

        zeros = [xp.zeros_like(it, dtype=xp.float32) if on else None for it, on in zip(head, wanted, strict=True)]
        gradients, sums = half.fold(some, zeros, [*tokens, *sums], size)
        return sums, [
            it if it is None else xp.astype(it, of.dtype, copy=False) for it, of in zip(gradients, head, strict=True)
        ]

    return half.fold(vocabulary, sums, (weight, bias), _VOCABULARY)


def _forward(options: _Options, x: Array, weight: Array, bias: Array, targets: Array) -> list[Array]:
    """The target's logit and the log-sum-exp; the target's share and slope; the sum of the other rows; any tiles."""
    xp = namespace(x)
    half = half_of(x)
    tiles = list[Array]()
    keeps = options.trains and framework_of(x) == "torch" and x.shape[0] * weight.shape[0] <= _MOST_KEPT

    def work(x: Array, inputs: Any, rows: Array, nothing: Any, sums: Any) -> Any:
        products = xp.gemm(x, rows, "nt")
        tiles.extend([products] if keeps else ())
        terms = Output(products.shape, x.dtype, over=0) if options.sums_rows else None
        terms, new = launch("logits", (products, *inputs), (terms, Output((len(x), 5), xp.float32)), *options[:2])
        old, others = sums
        peak = xp.maximum(old[:, :1], new[:, :1])
        a = xp.exp(old[:, :1] - peak)
        b = xp.exp(new[:, :1] - peak)
        faded = a * old[:, 1::2] + b * new[:, 1::2]
        plain = old[:, 2::2] + new[:, 2::2]
        merged = xp.concat([peak, faded[:, :1], plain[:, :1], faded[:, 1:], plain[:, 1:]], axis=1)
        return nothing, [merged, half.blended(others, a, xp.gemm(terms, rows), b) if options.sums_rows else others]

    zeros, others = (
        xp.zeros((len(x), n), dtype=xp.float32, device=xp.device_of(x)) for n in (4, x.shape[1] * options.sums_rows)
    )
    start = xp.concat([zeros[:, :1] - 3e38, zeros], axis=1)
    (found, others), _ = _over_tiles(work, [x, targets, None], [start, others], weight, bias, (False, False))
    total = xp.where(found[:, 1:2] == 0, 1.0, found[:, 1:2])
    lse = xp.where(found[:, 1] == 0, 0.0, found[:, 0] + xp.log(total[:, 0]))
    return [found[:, 2] + 0, lse, xp.concat([found[:, 3:4] / total, found[:, 4:]], axis=1), others / total, *tiles]


def _backward(options: _Options, wanted: tuple[bool, ...], d_picked: Array, d_lse: Array, *kept: Array) -> list[Array]:
    lse, of_target, others, *tiles, x, weight, bias, targets = kept
    xp = namespace(d_lse)
    if options.sums_rows:
        # The target's term stays apart: it nearly cancels in a token that is predicted well, and what is left would
        # be lost in a bf16 sum.
        own = d_lse * of_target[:, 0] + d_picked * of_target[:, 1]
        dx = d_lse[:, None] * others + own[:, None] * weight[xp.clip(targets, 0, None)]
        return [xp.astype(dx, weight.dtype, copy=False)]

    def work(x: Array, inputs: Any, rows: Array, gradients: Any, sums: Any) -> Any:
        over, products = (None, tiles.pop(0)) if tiles else (0, xp.gemm(x, rows, "nt"))
        slopes, _ = launch("logits", (products, *inputs), (Output(products.shape, x.dtype, over), None), *options[:2])
        d_weight = xp.gemm_add(gradients[0], slopes, x, "tn") if wanted[1] else None
        d_bias = gradients[1] + xp.sum(slopes, axis=0, dtype=xp.float32) if wanted[2] else None
        return [d_weight, d_bias], [xp.gemm_add(sums[0], slopes, rows)]

    given = xp.stack([xp.where(targets == UNUSED, xp.inf, lse), d_lse, d_picked], axis=1)
    (dx,), head = _over_tiles(
        work, [x, targets, given], [xp.zeros_like(x, dtype=xp.float32)], weight, bias, wanted[1:3]
    )
    return [xp.astype(dx, x.dtype, copy=False), *head]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return (*results[1:], arrays[0] if wanted[1] or wanted[2] else None, *arrays[1:])


_LOSS = CustomVJP("cpu_linear_cross_entropy", _Options, _forward, _backward, _keep, _for_gradients, num_outputs=2)
