"""A user's small model, loss and data in either framework, with equal first weights."""

from collections import OrderedDict
from itertools import pairwise

import numpy as np

import meshwright as mw
from meshwright.modules import backend_of

SIZES = (6, 16, 4)


def model_in(framework, *, dropout=0.0, sizes=SIZES, seed=0):
    rng = np.random.default_rng(seed)
    weights = [np.float32(rng.standard_normal(shape) / shape[0] ** 0.5) for shape in pairwise(sizes)]
    if framework == "torch":
        import torch

        layers = [torch.nn.Linear(*weight.shape) for weight in weights]
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.data, layer.bias.data = torch.tensor(weight.T.copy()), torch.zeros(weight.shape[1])
        torch.manual_seed(seed)
        parts = torch.nn.Sequential(layers[0], torch.nn.Tanh(), torch.nn.Dropout(dropout), *layers[1:])
        return torch.nn.Sequential(OrderedDict(layers=parts))
    from flax import nnx

    layers = [nnx.Linear(*weight.shape, rngs=nnx.Rngs(0)) for weight in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.kernel[...] = weight
    return nnx.Sequential(
        layers[0], nnx.tanh, nnx.Dropout(dropout, rngs=nnx.Rngs(seed) if dropout else None), *layers[1:]
    )


def batch(number, rows=8, sizes=SIZES):
    x = np.random.default_rng(number).standard_normal((rows, sizes[0]), np.float32)
    return x, np.sin(x @ np.linspace(-1, 1, sizes[0] * sizes[-1], dtype=np.float32).reshape(sizes[0], -1))


def loss(model, batch):
    """One for each row."""
    error = model(batch[0]) - batch[1]
    return mw.namespace(error).mean(error * error, axis=1)


def weights(model):
    """Whole, and laid out as in PyTorch."""
    backend = backend_of(model)
    found = {path: backend.to_numpy(it.value).copy() for path, it in backend.parameters(model).items() if it.trainable}
    return {path.replace("kernel", "weight"): x.T if path.endswith("kernel") else x for path, x in found.items()}


def assert_same_weights(found, wanted, tolerance=1e-5):
    found, wanted = (each if isinstance(each, dict) else weights(each) for each in (found, wanted))
    assert found.keys() == wanted.keys()
    for path, x in wanted.items():
        np.testing.assert_allclose(found[path], x, rtol=0, atol=tolerance, err_msg=path)
