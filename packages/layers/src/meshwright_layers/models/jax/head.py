"""The decoder's head: from the final hidden states to logits or losses."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.modules import LABELS
from meshwright.modules.keys import INT16
from meshwright_layers.jax import Dense, Stacked
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.models import calls
from meshwright_layers.nn.heads import Head, Readout, at_temperature
from meshwright_layers.nn.token_rows import losses_with_columns
from meshwright_layers.nn.transformer import Streams

if TYPE_CHECKING:
    from meshwright_layers.models.jax.decoder import Decoder


def cannot_read_out(model: "Decoder") -> str | None:
    """Why the model has no plain head to give a `readout`. None if it has."""
    if LABELS.get(model) is not None:
        return calls.SCORER
    return None if _is_dense(model) or _has_adapter(model) else calls.REPLACED_HEAD


def add_tied_head(model: Any) -> None:
    """Give a tied head a layer of its own, which shares the embeddings' weight, so that it can take an adapter."""
    vocab, width = model.embed.weight.get_value().shape
    head = Dense(width, vocab, use_bias=False, rngs=Stacked(Streams(0)))
    head.weight = model.embed.weight
    model.head = nnx.data(head)


def read_out(model: "Decoder", x: Array, readout: Readout) -> Any:
    """The readout's result, from the final hidden states."""
    if reason := cannot_read_out(model):
        raise calls.readout_error(reason)
    x, weight = _input_and_weight(model, x)
    token_rows = _token_rows(model)
    if token_rows is not None:
        weight = token_rows.in_head(model.head, weight)
    return readout(x, Head(weight, scale=model.config.logit_scale, softcap=model.config.logit_softcap))


def logits(model: "Decoder", x: Array) -> Any:
    """The logits, from the final hidden states."""
    config = model.config
    y = linear(x, _weight(model)) if _is_dense(model) else model.head(x)
    token_rows = _token_rows(model)
    if token_rows is not None:
        columns = token_rows.columns(model.head, model.head.head_input(x) if _has_adapter(model) else x)
        y = y.at[..., token_rows.tokens].set(columns.astype(y.dtype))
    if config.logit_scale != 1:
        y = y * config.logit_scale
    if config.logit_softcap is not None:
        y = config.logit_softcap * jnp.tanh(y / config.logit_softcap)
    return y


def losses(model: "Decoder", x: Array, targets: Array, temperature: float) -> Any:
    """Each target's loss. It is one op, which never holds all the logits, unless the head is only quantized."""
    if not (_is_dense(model) or _has_adapter(model)):
        return _cross_entropy(logits(model, x).astype(jnp.float32) / temperature, targets)
    scale, softcap = at_temperature(model.config.logit_scale, model.config.logit_softcap, temperature)
    options: Any = {"scale": scale, "softcap": softcap, "int16": bool(INT16.own(model))}
    options["implementation"] = model.kernels.linear_cross_entropy
    x, weight = _input_and_weight(model, x)
    token_rows = _token_rows(model)
    if token_rows is None:
        return ops.linear_cross_entropy(x, weight, targets, **options)
    return losses_with_columns(x, weight, targets, token_rows.tokens, token_rows.columns(model.head, x), **options)


def _input_and_weight(model: "Decoder", x: Array) -> Any:
    return model.head.as_head(x) if _has_adapter(model) else (x, _weight(model))


def _is_dense(model: "Decoder") -> bool:
    """Whether the head is neither quantized nor adapted."""
    return model.head is None or isinstance(model.head, Dense)


def _has_adapter(model: "Decoder") -> bool:
    return hasattr(model.head, "as_head")


def _weight(model: "Decoder") -> Any:
    return (model.embed if model.head is None else model.head).weight[...]


def _token_rows(model: "Decoder") -> Any:
    token_rows = model.token_rows
    return token_rows if token_rows is not None and token_rows.head_role else None


def _cross_entropy(logits: Array, targets: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits)
    log_probs = jnp.take_along_axis(log_probs, targets[..., None], -1, mode="clip")
    return jnp.where(targets < 0, 0, -log_probs[..., 0])
