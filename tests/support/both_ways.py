"""Calls a language model of either framework with NumPy arrays, and gives its gradients by the checkpoint's names."""

import numpy as np
import torch

import meshwright as mw
from meshwright.modules import backend_of, named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained


def opened(folder, framework, settings=None):
    plan = mw.Plan(framework=framework, device="cpu", model={"name": folder})
    return Pretrained(plan.replace(settings or {}))


def _for_torch(arguments):
    return {name: torch.asarray(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


@torch.no_grad()
def call(model, **arguments):
    return model(**(_for_torch(arguments) if isinstance(model, torch.nn.Module) else arguments))


def value_and_gradients(model, weights=1.0, **arguments):
    """The result, and the gradients of its weighted sum."""
    model.train()
    if isinstance(model, torch.nn.Module):
        value = model(**_for_torch(arguments))
        (value * torch.asarray(weights)).sum().backward()
        by_path = {path: x.grad for path, x in model.named_parameters() if x.requires_grad}
    else:
        from flax import nnx

        def total(model):
            value = model(**arguments)
            return (value * weights).sum(), value

        gradients, value = nnx.jit(nnx.grad(total, has_aux=True))(model)
        by_path = {".".join(path): x[...] for path, x in nnx.to_flat_state(gradients)}
    to_numpy = backend_of(model).to_numpy
    state = named_state(model)
    names = [name for name, pieces in state.by_name.items() if pieces[0].live in by_path]
    by_name = {name: state.to_checkpoint(name, lambda path, at: to_numpy(by_path[path], at)) for name in names}
    return to_numpy(value), by_name


def assert_same_gradients(gradients, stock):
    norm = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()]).norm().item()
    for name, parameter in stock.named_parameters():
        assert_close(gradients[name], parameter.grad, 1e-4, 1e-7 * norm, label=name)
