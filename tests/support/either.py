"""Arrays and single linear layers in either framework, on an accelerator if it has one."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import meshwright as mw
from meshwright_quant import fp8_value_and_grad, update_fp8_state

FRAMEWORKS = ["torch", "jax"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARRAYS = {"numpy": np.asarray, "torch": lambda x: torch.asarray(x, device=DEVICE), "jax": jnp.asarray}


def numpy(x):
    return x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def distance(found, wanted):
    return np.linalg.norm(np.float64(numpy(found)) - wanted) / np.linalg.norm(wanted)


class Layer:
    """A prepared linear layer with this (out, in) weight, inside a model."""

    def __init__(self, framework, weight, **sections):
        self.framework, (out, width) = framework, weight.shape
        if framework == "torch":
            self.layer = torch.nn.Linear(width, out, bias=False, device=DEVICE)
            self.layer.weight.data.copy_(torch.asarray(weight))
        else:
            self.layer = nnx.Linear(width, out, use_bias=False, rngs=nnx.Rngs(0))
            self.layer.kernel[...] = jnp.asarray(weight.T)
        model = (torch.nn.Sequential if framework == "torch" else nnx.Sequential)(self.layer)
        self.model = mw.prepare(model, mw.Plan(**sections))

    def __call__(self, x):
        return numpy(self.model(ARRAYS[self.framework](x)))

    def passes(self, x, dy):
        """The output, and the gradients of the input and of the weight."""
        x, dy = map(ARRAYS[self.framework], (x, dy))
        if self.framework == "torch":
            y = self.model(x.requires_grad_())
            return [numpy(each.float()) for each in (y, *torch.autograd.grad(y, (x, self.layer.weight), dy.to(y)))]
        y, dx, dw = _passes(self.model, x, dy)
        return [np.float32(y), numpy(dx), numpy(dw).T]

    def end_step(self):
        update_fp8_state(self.model)

    def state(self, name):
        return numpy(getattr(self.layer, name)[...]).copy()


class _WithInput(nnx.Module):
    def __init__(self, model, x):
        self.model, self.x = model, nnx.Param(x)


@nnx.jit
def _passes(model, x, dy):
    def loss(both):
        return jnp.sum((y := both.model(both.x[...])) * dy), y

    (_, y), gradients = fp8_value_and_grad(loss, has_aux=True)(_WithInput(model, x))
    return y, gradients["x"][...], jax.tree.leaves(gradients["model"])[0]
