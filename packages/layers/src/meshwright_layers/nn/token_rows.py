"""Trainable tokens: the loss of a frozen head in which the rows of a few tokens are replaced by rows that train."""

from meshwright import ops
from meshwright.arrays import Array, namespace, widen
from meshwright.kernels.targets import IGNORED

# A bias that leaves a logit no probability, and is finite in f16.
_SILENT = -(2.0**15)


def slots_of(ids: Array, tokens: Array) -> tuple[Array, Array]:
    """Which of the ids are among `tokens`, and their indices there. The index of any other id is 0."""
    xp = namespace(ids)
    matches = ids[..., None] == tokens
    return xp.any(matches, axis=-1), xp.argmax(xp.astype(matches, xp.int32), axis=-1)


def losses_with_columns(
    x: Array,
    weight: Array,
    targets: Array,
    tokens: Array,
    columns: Array,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    int16: bool = False,
    implementation: str | None = None,
) -> Array:
    """As `ops.linear_cross_entropy`, where `columns` (..., tokens) replaces the raw logits of `tokens`.

    The op sees a frozen head in which a bias silences those tokens. Subtracting their old logits from its
    log-sum-exp instead would lose every digit where they had nearly all the probability.
    """
    xp = namespace(x)
    is_replaced, _ = slots_of(xp.arange(weight.shape[0], device=xp.device_of(x)), tokens)
    silencing = xp.where(is_replaced, _SILENT, 0.0 if bias is None else bias)
    # The op gives the log-sum-exp of a position with no target too, unless it is marked so.
    marked = xp.derived(lambda ids: xp.where(ids < 0, IGNORED, xp.astype(ids, xp.int32)), targets)
    losses, lse = ops.linear_cross_entropy(
        x,
        weight,
        marked,
        bias=silencing,
        scale=scale,
        softcap=softcap,
        return_lse=True,
        int16=int16,
        implementation=implementation,
    )
    logits = scale * widen(columns)
    frozen_lse = lse
    if softcap is not None:  # The cap lifts a silenced logit to -softcap.
        logits = softcap * xp.tanh(logits / softcap)
        silenced_probability = xp.exp(xp.where(targets < 0, _SILENT, -softcap - lse))
        frozen_lse = lse + xp.log1p(-len(tokens) * silenced_probability)
    terms = xp.concat([frozen_lse[..., None], logits], axis=-1)
    peak = xp.stop_gradient(xp.max(terms, axis=-1))
    log_sum = xp.log(xp.sum(xp.exp(terms - peak[..., None]), axis=-1))
    matches = targets[..., None] == tokens
    target_logit = xp.sum(xp.where(matches, logits, 0.0), axis=-1)
    peak_over_target = xp.where(xp.any(matches, axis=-1), peak - target_logit, peak - lse + losses)
    return xp.where(targets < 0, 0.0, peak_over_target + log_sum)
