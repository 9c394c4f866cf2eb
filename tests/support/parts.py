"""Our layers in either framework, and their outputs and gradients as NumPy arrays."""

from importlib import import_module

import numpy as np

import meshwright as mw
from meshwright import trees
from meshwright.modules import backend, backend_of

FRAMEWORKS = ["torch", "jax"]


def layers(framework):
    return import_module(f"meshwright_layers.{framework}")


def arrays(framework, tree):
    half = backend(framework)
    return trees.map_arrays(lambda _, x: half.from_numpy(x, half.find_device("cpu")), tree)


def numpy(x):
    return backend(mw.arrays.framework_of(x)).to_numpy(x)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def state_of(module):
    half = backend_of(module)
    return {path: half.to_numpy(item.value).copy() for path, item in half.parameters(module).items()}


def fill(module, state):
    half = backend_of(module)
    assert half.parameters(module).keys() == state.keys()
    for path, value in state.items():
        half.fill(module, path, value.__getitem__, half.find_device("cpu"))
    return module


def shaken(module):
    """Biases and norms are random too: at their initial 0 and 1 they would hide mistakes."""
    state = sorted(state_of(module).items())
    return fill(module, {path: x + 0.1 * normal(*x.shape, seed=i) for i, (path, x) in enumerate(state)})


def passes(module, *inputs, **options):
    """By name: the output, and the gradients of a weighted sum of it, for the inputs and the parameters."""
    half = backend_of(module)
    inputs, options = arrays(half.NAME, (inputs, options))

    def run(module, *inputs):
        y = module(*inputs, **options)
        y = mw.namespace(y[0]).concat([each.reshape(-1) for each in y]) if isinstance(y, tuple) else y
        return (y * arrays(half.NAME, normal(*y.shape, seed=99))).sum(), y

    if half.NAME == "torch":
        module.zero_grad()
        total, y = run(module, *(x.requires_grad_() for x in inputs))
        total.backward()
        found = {path: x.grad for path, x in module.named_parameters() if x.requires_grad}
        slopes = [x.grad for x in inputs]
    else:
        from flax import nnx

        both = nnx.value_and_grad(run, argnums=tuple(range(1 + len(inputs))), has_aux=True)
        (_, y), (found, *slopes) = nnx.jit(both)(module, *inputs)
        found = {".".join(map(str, path)): x[...] for path, x in nnx.to_flat_state(found)}
    found |= {"output": y} | {f"input {i}": x for i, x in enumerate(slopes)}
    return {name: numpy(x).copy() for name, x in found.items()}


def assert_same(found, wanted, tolerance=1e-5):
    from meshwright.testing import assert_close

    assert found.keys() == wanted.keys()
    size = max(np.linalg.norm(x) for x in wanted.values())
    for name, x in wanted.items():
        assert_close(found[name], x, tolerance, 1e-6 * size, label=name)
