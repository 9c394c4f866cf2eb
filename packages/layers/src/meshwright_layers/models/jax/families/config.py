"""What every model family is translated into: the JAX decoder's own config."""

from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright_layers.nn.rotary import Rotary

# transformers' name for each activation, and ours.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The decoder's architecture. It has either `rotary` or `learned_positions`.

    Attributes:
        model_type: The family, as transformers names it.
        vocab: The vocabulary size.
        width: The hidden size: the features of the residual stream.
        depth: The number of layers.
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        head_dim: The features of a head.
        mlp_width: The intermediate size of the MLP, or of each expert.
        activation: The MLP's activation.
        norm: "layernorm" or "rmsnorm".
        eps: The norms' epsilon.
        tied: Whether the head is the embedding table.
        names: Pairs of a module's path and its name in a checkpoint. {} stands for a layer's or an expert's number.
        windows: Each layer's sliding window, or None for full attention.
        initial_std: The standard deviation of random init.
        experts: The experts in each layer, or 0 for a dense MLP.
        experts_per_token: How many experts each token is routed to.
        gated: Whether the MLP has a gate, as SwiGLU does.
        fused_qkv: Whether one linear layer gives the queries, keys and values.
        qk_norm: Whether each head of the queries and keys has an RMSNorm.
        qkv_bias: Whether the queries, keys and values have biases.
        output_bias: Whether attention's output layer has a bias.
        mlp_bias: Whether the MLP's layers have biases.
        sandwich: Whether each branch has a norm on its output too.
        zero_centered: Whether the norms multiply by `1 + weight`.
        embedding_scale: What multiplies the embeddings.
        attention_scale: What multiplies attention's scores. By default, `head_dim ** -0.5`.
        attention_softcap: The soft cap on those scores.
        logit_softcap: The soft cap on the logits.
        padding_id: A token whose embedding starts at zero, and gets no gradient as an input.
        rotary: The rotary embedding.
        learned_positions: The rows of a table of position embeddings.
        attention_dropout: The dropout rate on the attention probabilities.
        residual_dropout: The dropout rate on the embeddings and on each branch. None if the family has no such dropout.
        transposed: Whether the checkpoint stores the blocks' linear layers as (in, out).
    """

    model_type: str
    vocab: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    activation: str
    norm: str
    eps: float
    tied: bool
    names: tuple[tuple[str, str], ...]
    windows: tuple[int | None, ...]
    initial_std: float
    experts: int = 0
    experts_per_token: int = 0
    gated: bool = True
    fused_qkv: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    sandwich: bool = False
    zero_centered: bool = False
    embedding_scale: float | None = None
    attention_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    padding_id: int | None = None
    rotary: Rotary | None = None
    learned_positions: int | None = None
    attention_dropout: float = 0.0
    residual_dropout: float | None = None
    transposed: bool = False


def unsupported(key: str, value: Any) -> UsageError:
    """The error for a config key whose value the decoder does not have."""
    return UsageError(f"The JAX decoder does not have this model's {key} = {value!r}. Use --framework torch.")


def activation_of(name: str) -> str:
    """Our name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise unsupported("activation", name)
    return _ACTIVATIONS[name]
