"""The short convolution of Gated DeltaNet, Mamba and LFM2: causal, and depthwise."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from meshwright.arrays import Array, is_floating
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.convolution import convolve
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use
from meshwright.runtime.run import shard_op

OP = Op(
    "short_convolution",
    {
        "x": ("batch", "length", "channels"),
        "weight": ("channels", "size"),
        "bias": ("channels",),
        "segment_ids": ("batch", "length"),
        "output": ("batch", "length", "channels"),
    },
    crosses_shards=True,
)


def short_convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    segment_ids: Array | None = None,
    activation: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Causal depthwise convolution: each channel is a weighted sum of its last few tokens, in the dtype of `x`.

    Args:
        x: (batch, length, channels). Before the first token it counts as zero.
        weight: (channels, size), as in `torch.nn.Conv1d`: the last tap multiplies the token itself.
        bias: (channels,), or None.
        segment_ids: (batch, length) integers, for packing: no tap reaches back over a change of the id.
        activation: "silu", or None. It is applied after the bias.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> x = np.float32([1, 2, 3]).reshape(1, 3, 1)
    >>> short_convolution(x, np.float32([[10, 1]]), segment_ids=np.array([[1, 1, 2]])).ravel().tolist()
    [1.0, 12.0, 3.0]
    """
    OP.check_arrays(x, weight, bias, segment_ids)
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise OP.error(f"x must be (batch, length, channels), and only its batch may be empty, not {tuple(x.shape)}.")
    batch, length, channels = x.shape
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] == 0 or not is_floating(weight):
        raise OP.error(f"weight must be floats of shape ({channels}, size), not {weight.dtype} {tuple(weight.shape)}.")
    OP.check_floats("bias", bias, (channels,))
    OP.check_integers("segment_ids", segment_ids, (batch, length))
    if activation not in (None, "silu"):
        raise OP.error(f'activation must be "silu" or None, not {activation!r}.')
    over_mesh = shard_op(OP.name, _on_shard)
    return over_mesh(x, weight, bias, segment_ids, activation=activation, implementation=implementation)


def _on_shard(*arrays: Any, activation: str | None, implementation: str | None) -> Array:
    _, _, bias, segment_ids = arrays
    features = {"bias": bias is not None, "segment_ids": segment_ids is not None, "silu": activation == "silu"}
    return OP.run(implementation, features, *arrays, activation=activation)


def reference(
    x: Array, weight: Array, bias: Array | None, segment_ids: Array | None, *, activation: str | None
) -> Array:
    return convolve(x, weight, bias, segment_ids, activation=activation)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    inputs = {"x": normal(1, LENGTH, call.width), "weight": normal(call.width, 4)}
    inputs |= in_use(call, bias=normal(call.width))
    arguments = in_use(call, segment_ids=np.array([np.arange(LENGTH) > 9], np.int32))
    yield Sample(short_convolution, inputs, arguments | {"activation": "silu" if "silu" in call.features else None})
