"""Fused linear cross-entropy: a language model's head and loss as one op, so that no kernel must hold all logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshwright.arrays import Array, dtype_name, framework_of, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use
from meshwright.kernels.targets import IGNORED, UNUSED, tokens_to_compute
from meshwright.runtime.run import shard_op

OP = Op(
    "linear_cross_entropy",
    {
        "x": ("...", "embed"),
        "weight": ("vocab", "embed"),
        "targets": ("...",),
        "bias": ("vocab",),
        "losses": ("...",),
        "lse": ("...",),
    },
    crosses_shards=True,
)

# Up to this many tokens, JAX does not sort the masked ones to the end.
_MIN_TOKENS_TO_SORT = 128


def linear_cross_entropy(
    x: Array,
    weight: Array,
    targets: Array,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_offset: int | Array | None = None,
    return_lse: bool = False,
    int16: bool = False,
    implementation: str | None = None,
) -> Any:
    """Fused linear cross-entropy: each token's loss, under logits = softcap(scale * (x @ weight.T + bias)).

    The losses are in f32 or wider.

    Args:
        x: (..., embed).
        weight: (vocab, embed). It is cast to the dtype of `x` for the matmul.
        targets: (...) integers. A negative target masks its token: the loss is 0, and its logits are not computed
            unless `return_lse`. A target beyond the vocabulary gives NaN.
        bias: (vocab,).
        scale: Multiplies the logits.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        vocab_offset: Marks `weight` as the shard of a vocabulary that starts at this id. A target
            outside the shard then counts as a logit of 0, so `lse - losses`, summed over all
            shards, is the target's logit.
        return_lse: Also return the logits' log-sum-exp, (...). Both results have gradients.
        int16: Let the CPU kernel take f32 matmuls with a frozen weight in 16-bit integers, as `fused_linear` does.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> losses = linear_cross_entropy(np.zeros((2, 3)), np.ones((4, 3)), np.array([1, -100]))
    >>> np.exp(losses).tolist()
    [4.0, 1.0]
    """
    OP.check_arrays(x, weight, targets, bias)
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1] or weight.shape[0] == 0:
        given = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise OP.error(f"x must be (..., embed) and weight (vocab, embed), not {given}.")
    if targets.shape != x.shape[:-1] or not dtype_name(targets).startswith("int"):
        given = f"{targets.dtype} {tuple(targets.shape)}"
        raise OP.error(f"targets must be signed integers of shape {tuple(x.shape[:-1])}, not {given}.")
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise OP.error(f"bias must have shape {(weight.shape[0],)}, not {tuple(bias.shape)}.")
    if softcap is not None and softcap <= 0:
        raise OP.error(f"softcap must be positive or None, not {softcap}.")
    xp = namespace(x)
    vocab = weight.shape[0]

    def in_this_shard(ids: Array) -> Array:
        local = ids if vocab_offset is None else ids - vocab_offset
        return local if return_lse else xp.where(ids < 0, IGNORED, xp.astype(local, xp.int32))

    local = xp.derived(in_this_shard, targets) if vocab_offset is None else in_this_shard(targets)
    target_logits, lse = shard_op(OP.name, _on_shard)(
        x, weight, local, bias, scale=scale, softcap=softcap, int16=int16, implementation=implementation
    )
    losses = xp.where(targets < 0, 0.0, lse - target_logits)
    if vocab_offset is None:
        losses = xp.where(targets >= vocab, float("nan"), losses)
    return (losses, lse) if return_lse else losses


def _token_count(x: Array, targets: Array) -> int:
    """How many tokens the kernel is given. Where shapes are fixed, that is all."""
    xp = namespace(x)
    tokens = math.prod(targets.shape)
    if framework_of(x) == "jax" or not xp.is_concrete(x):
        return tokens
    device = xp.device_kind(x)
    needed: int = xp.host_value(lambda ids: tokens_to_compute(xp.sum(ids > IGNORED), tokens, device), targets)
    return min(tokens, max(1, needed))


def _on_shard(
    x: Array,
    weight: Array,
    targets: Array,
    bias: Array | None,
    *,
    scale: float,
    softcap: float | None,
    int16: bool,
    implementation: str | None,
) -> tuple[Array, Array]:
    """The target's logit, which is 0 for one outside this weight's rows, and the log-sum-exp."""
    xp = namespace(x)
    shape = targets.shape
    count = _token_count(x, targets)
    tokens = xp.reshape(x, (-1, x.shape[-1]))
    targets = xp.reshape(targets, (-1,))
    unused = targets <= IGNORED
    targets = xp.where((targets >= 0) & (targets < weight.shape[0]), targets, -1)
    features = {"bias": bias is not None, "scale": scale != 1, "softcap": softcap is not None}
    options: dict[str, Any] = {"bias": bias, "scale": scale, "softcap": softcap}
    if int16 and implementation in (None, "cpu") and xp.device_kind(x) == "cpu":
        features["int16"] = options["int16"] = True

    def run(tokens: Array, targets: Array) -> Any:
        return OP.run(implementation, features, tokens, weight, targets, **options)

    targets = xp.where(unused, UNUSED, targets)
    # Sorted, the masked tokens can be dropped. In JAX shapes are fixed, so it is for the kernel to skip them.
    sorts_masked_last = count > _MIN_TOKENS_TO_SORT if framework_of(x) == "jax" else count < len(targets) * 63 // 64
    if not sorts_masked_last:
        target_logits, lse = run(tokens, targets)
        return xp.reshape(target_logits, shape), xp.reshape(lse, shape)
    order = xp.argsort(xp.astype(unused, xp.int32), stable=True)
    target_logits, lse = run(tokens[order[:count]], targets[order[:count]])
    unsort = xp.clip(xp.argsort(order), None, count - 1)
    return xp.reshape(target_logits[unsort], shape), xp.reshape(lse[unsort], shape)


def reference(
    x: Array,
    weight: Array,
    targets: Array,
    *,
    bias: Array | None,
    scale: float,
    softcap: float | None,
    int16: bool = False,
) -> tuple[Array, Array]:
    """For (tokens, embed) inputs: the target's logit (0 where the target is negative) and the log-sum-exp."""
    xp = namespace(x)
    logits = widen(x) @ widen(xp.astype(weight, x.dtype)).T
    if bias is not None:
        logits = logits + xp.astype(bias, logits.dtype)
    logits = logits * scale
    if softcap is not None:
        logits = softcap * xp.tanh(logits / softcap)
    row_max = xp.stop_gradient(xp.max(logits, axis=-1))
    lse = row_max + xp.log(xp.sum(xp.exp(logits - row_max[:, None]), axis=-1))
    is_target = xp.arange(weight.shape[0], device=xp.device_of(x))[None, :] == targets[:, None]
    return xp.sum(xp.where(is_target, logits, 0.0), axis=-1), lse


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    x = {"x": normal(16, call.width)}
    head = {"weight": normal(LENGTH, call.width) * call.width**-0.5} | in_use(call, bias=normal(LENGTH))
    targets = np.linspace(-1, LENGTH - 1, 16).astype(np.int32)
    options = in_use(call, scale=0.5, softcap=3.0) | {"targets": targets}
    yield Sample(linear_cross_entropy, x | head, options)
    yield Sample(linear_cross_entropy, x, head | options)  # With a frozen head.
