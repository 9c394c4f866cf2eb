import copy
import io
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from jax import lax
from torch import nn

import meshwright as mw
from meshwright.descriptions import Kernel
from meshwright.testing import assert_close, installed
from meshwright_quant import ImplicitArray, implicit, stand_in

OUT = 6
IN = 70


@pytest.fixture(autouse=True)
def _matmuls_in_full():
    """The oracle is JAX's own matmul, which on a GPU would take TF32."""
    with jax.default_matmul_precision("highest"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 4


def quantized(convert, *shape, quantizer="nf4"):
    """A quantized array of one framework, and its dense values. NumPy spares JAX the compilations."""
    weight = mw.quantize(normal(*shape), quantizer)
    arrays = {name: convert(value) for name, value in vars(weight).items() if isinstance(value, np.ndarray)}
    return replace(weight, **arrays), convert(weight.dequantize())


def torch_pair(*shape, **options):
    weight, dense = quantized(torch.tensor, *shape or (OUT, IN), **options)
    return stand_in(weight), dense


def jax_pair(*shape, **options):
    weight, dense = quantized(jax.device_put, *shape or (OUT, IN), **options)
    return stand_in(weight), dense


def same(got, wanted, relative=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (type(a), a.dtype) == (type(b), b.dtype)
        assert_close(*(x.detach().double() if isinstance(x, torch.Tensor) else x for x in (a, b)), relative)


class TorchMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight.dequantize(x.dtype).T

    @staticmethod
    def backward(ctx, dy):
        return dy @ ctx.weight.dequantize(dy.dtype), None


@jax.custom_vjp
def jax_matmul(x, weight):
    return x @ weight.dequantize(x.dtype).T


jax_matmul.defvjp(lambda x, w: (jax_matmul(x, w), w), lambda w, dy: (dy @ w.dequantize(dy.dtype), None))


@pytest.fixture
def calls():
    """The weight's shape in each call of quantized_matmul, served by a kernel that keeps no dense weight."""
    seen = []

    def kernel(x, weight):
        seen.append(weight.shape)
        return TorchMatmul.apply(x, weight) if isinstance(x, torch.Tensor) else jax_matmul(x, weight)

    class Plugin:
        MESHWRIGHT_API = 1

        @mw.hookimpl
        def meshwright_kernels(self):
            return [
                Kernel("spy", kernel, op="quantized_matmul", frameworks=("torch", "jax"), priority=99, opaque=False)
            ]

    with installed(Plugin()):
        yield seen


@dataclass(frozen=True)
class LowRank(ImplicitArray):
    up: Any
    down: Any
    scale: float = 2.0

    @property
    def shape(self):
        return (self.up.shape[0], self.down.shape[1])

    @property
    def dtype(self):
        return self.up.dtype

    def materialize(self):
        return self.scale * self.up @ self.down

    def matmul(self, x):
        return self.scale * (x @ self.down.T) @ self.up.T


class OnlyMatmuls(LowRank):
    def materialize(self):
        raise AssertionError("materialized")


@dataclass
class Sum(ImplicitArray):
    """Has fields for its shape and dtype, other arrays inside, and no matmul of its own."""

    terms: tuple
    shape: tuple
    dtype: Any

    def materialize(self):
        return self.terms[0].dequantize() + self.terms[1].materialize()


def factors(convert):
    return convert(normal(OUT, 2)), convert(normal(2, IN))


def trainable(values):
    return nn.Parameter(torch.tensor(values))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stand_in(torch.ones(2, 2)), "meshwright.quantize first"),
        (lambda: stand_in(mw.quantize(normal(2, 2), "nf4")), "holds numpy arrays"),
        (lambda: stand_in(LowRank(torch.ones(2, 1), jax.device_put(normal(1, 2)))), "holds jax and torch arrays"),
        (lambda: stand_in(LowRank(*factors(torch.tensor), set())), "LowRank.scale is a set"),
        (lambda: stand_in(LowRank(*factors(torch.tensor)), torch.int8), "cannot have the dtype"),
        (lambda: stand_in(LowRank(*factors(torch.tensor)), jnp.float32), "cannot have the dtype"),
        (lambda: stand_in(LowRank(*factors(jax.device_put)), torch.float32), "cannot have the dtype"),
        (lambda: stand_in(type("Bare", (ImplicitArray,), {"materialize": None})()), "needs a shape and a dtype"),
        (
            lambda: stand_in(Sum((torch_pair()[0].array, LowRank(*factors(torch.tensor))), (1, 1), torch.float32)) + 1,
            r"gave the shape \(6, 70\)",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(mw.UsageError, match=message):
        make()


# PyTorch

TORCH_MATMULS = {
    "linear": lambda x, w: F.linear(x, w, torch.arange(6.0)),
    "keywords": lambda x, w: F.linear(input=x, weight=w),
    "batched": lambda x, w: x @ w.T,
    "strided": lambda x, w: x.transpose(0, 1) @ w.mT,
    "vector": lambda x, w: x[0, 0] @ w.transpose(0, 1),
    "empty": lambda x, w: x[:0] @ w.permute(1, 0),
    "mm": lambda x, w: torch.mm(x[0], w.t()),
    "addmm": lambda x, w: torch.addmm(torch.arange(6.0), x[0], w.t()),
    "scaled-addmm": lambda x, w: torch.addmm(torch.arange(6.0), x[0], w.t(), beta=0.5, alpha=3),
    "left": lambda x, w: w @ x.mT,
    "mv": lambda x, w: torch.mv(w, x[0, 0]),
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "einsum-reordered": lambda x, w: torch.einsum("io,bit->ob", w.T, x.mT),
    "cast": lambda x, w: F.linear(x.double(), w.double()),
}


def with_gradient(function, *args):
    x = torch.tensor(normal(2, 4, IN), requires_grad=True)
    y = function(x, *args)
    return y, torch.autograd.grad(y.sin().sum(), x)


def saved_shapes(function):
    """The last two axes of the dense tensors that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return {tuple(t.shape[-2:]) for t in saved if not isinstance(getattr(t, "array", None), mw.QuantizedArray)}


@pytest.mark.parametrize("matmul", TORCH_MATMULS.values(), ids=TORCH_MATMULS)
def test_torch_matmuls_reach_the_op_and_save_no_dense_weight(matmul, calls):
    w, dense = torch_pair()
    same(with_gradient(matmul, w), with_gradient(matmul, dense))
    assert calls == [(OUT, IN)]
    assert not saved_shapes(lambda: with_gradient(matmul, w)) & {(OUT, IN), (IN, OUT)}
    x = torch.tensor(normal(2, 4, IN))
    with torch.inference_mode():
        same(matmul(x, w), matmul(x, dense))
    assert len(calls) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x[..., :OUT] @ w,
        lambda x, w: x * w[1] + w.sum(0),
        lambda x, w: x[0] + F.embedding(torch.tensor([5, 0, 0, 1]), w),
        lambda x, w: x @ torch.cat([w, *w.chunk(2)]).T,
        lambda x, w: x.sum() * w.T.reshape(-1).clone().mul_(2),
        lambda x, w: x.sum() * w.T.contiguous().view(-1),
        lambda x, w: x.sum() * (w * 99).to(torch.int8) * w.to(torch.float8_e5m2).float(),
        lambda x, w: torch.einsum("bti,oi->bi", x, w),
        lambda x, w: x.sum() * torch.zeros(OUT, IN).copy_(w),
    ],
)
def test_other_torch_operations_materialize(function, calls):
    w, dense = torch_pair()
    function(torch.ones(2, 4, IN), w)
    assert not calls
    same(with_gradient(function, w), with_gradient(function, dense))


def test_a_stand_in_reads_as_a_tensor():
    w, dense = torch_pair()
    assert (w.shape, w.dtype, w.T.stride()) == (dense.shape, dense.dtype, dense.T.stride())
    assert repr(w) == "StandIn(nf4, (6, 70), torch.float32, cpu)"
    assert (w.tolist(), w[1, 2].item()) == (dense.tolist(), dense[1, 2].item())
    assert np.array_equal(w.numpy(), dense)
    assert not w.numpy().flags.writeable
    assert f"{w[1, 2]:.3f}" == f"{dense[1, 2]:.3f}"
    with pytest.raises(mw.UsageError, match="no dense memory"):
        np.from_dlpack(w)
    same(w @ w.T, dense @ dense.T)
    same(w.materialize(), dense, 0)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.linear(torch.ones(2, IN, dtype=torch.float64), w)


def test_a_torch_stack_is_an_array_too():
    w, dense = torch_pair(2, OUT, IN)
    same(with_gradient(lambda x: x @ w.mT + x @ w[1].T), with_gradient(lambda x: x @ dense.mT + x @ dense[1].T))


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(IN, OUT))
        self.bias = nn.Parameter(torch.randn(OUT))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, IN), self.weight).view(*x.shape[:-1], OUT)


def torch_models(make, seed=0):
    """A model that holds stand-ins, and one that holds their values."""
    torch.manual_seed(seed)
    dense = make()
    model = copy.deepcopy(dense)
    for ours, theirs in zip(model.modules(), dense.modules(), strict=True):
        for name, weight in theirs.named_parameters(recurse=False):
            if weight.ndim == 2:
                flip = torch.t if isinstance(ours, Conv1D) else torch.detach
                weight4 = mw.quantize(flip(weight), "nf4")
                setattr(ours, name, nn.Parameter(flip(stand_in(weight4)), requires_grad=False))
                weight.data = flip(weight4.dequantize())
    return model, dense


def linear():
    return nn.Linear(IN, OUT)


def attention():
    return nn.TransformerEncoderLayer(IN, 2, 16, dropout=0.0, batch_first=True)


@pytest.mark.parametrize(("make", "matmuls"), [(linear, 1), (Conv1D, 1), (attention, 4)])
def test_unmodified_torch_models(make, matmuls, calls):
    model, dense = torch_models(make)
    same(with_gradient(model), with_gradient(dense))
    assert len(calls) == matmuls
    weights = {tuple(shape) for p in dense.parameters() if p.ndim == 2 for shape in (p.shape, p.T.shape)}
    assert saved_shapes(lambda: with_gradient(dense)) & weights
    assert not saved_shapes(lambda: with_gradient(model)) & weights
    calls.clear()
    x = torch.tensor(normal(2, 4, IN))
    with torch.inference_mode():
        same(model.eval()(x), dense.eval()(x))
    assert len(calls) == matmuls


@pytest.mark.parametrize("make", [linear, Conv1D])
def test_autocast(make, calls):
    model, dense = torch_models(make)
    with torch.autocast("cpu", torch.bfloat16):
        # The bias is added to a rounded matmul: two roundings to bf16 where the dense layer has one.
        same(with_gradient(model), with_gradient(dense), 2**-6)
    assert calls == [(OUT, IN)]


def test_casts_moves_and_copies_stay_quantized(calls):
    model, dense = torch_models(linear)
    x = torch.tensor(normal(3, IN))
    w = model.weight
    for duplicate in (w.detach(), w.data, w.clone(), copy.deepcopy(w), w.to("cpu", copy=True), w.half().float()):
        same(F.linear(x, duplicate), F.linear(x, dense.weight))
    del duplicate
    same(copy.deepcopy(model).double()(x.double()), dense.double()(x.double()))
    assert len(calls) == 7
    assert model.to("meta", torch.bfloat16).weight is w
    assert (w.dtype, w.array.codes.device.type, w.array.scales.dtype) == (torch.bfloat16, "meta", torch.float32)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts(assign):
    source, dense = torch_models(Conv1D)
    model, plain = torch_models(Conv1D, seed=1)
    x = torch.tensor(normal(3, IN))
    copies = [copy.deepcopy(model.weight), model.weight.clone()]
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), assign=assign)
    same(model(x), dense(x))
    assert all(torch.equal(duplicate, plain.weight) for duplicate in copies)
    plain.load_state_dict(source.state_dict())
    same(plain(x), dense(x), 0)
    with pytest.raises(RuntimeError, match="same format and shape"):
        model.load_state_dict(dense.state_dict())


WRITES = [
    lambda w: w.add_(1),
    lambda w: w.__imul__(2),
    lambda w: w.__setitem__((0, 0), 1.0),
    lambda w: w.__setitem__(torch.tensor([1]), 1.0),
    lambda w: w.data[0].zero_(),
    lambda w: w.view(-1)[:3].copy_(torch.ones(3)),
    lambda w: w.chunk(2)[1].T.fill_(1),
    lambda w: w.copy_(torch.ones(OUT, IN)),
    lambda w: w.copy_(torch_pair(OUT, IN - 1)[0]),
    lambda w: setattr(w, "data", w.clone()),
    lambda w: torch.mm(torch.ones(OUT, 1), torch.ones(1, IN), out=w),
    lambda w: F.relu(w, inplace=True),
    lambda w: torch._foreach_add_([w], 1.0),
    nn.init.normal_,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writes_are_refused(mode):
    w, dense = torch_pair()
    for write in WRITES:
        with mode(), pytest.raises(mw.UsageError, match=r"would write to a stand-in.*materialize\(\)"):
            write(w)
    same(w.materialize(), dense, 0)


def test_a_stand_in_left_trainable_has_a_gradient_and_refuses_the_step(calls):
    w, dense = map(nn.Parameter, torch_pair())
    x = torch.tensor(normal(3, IN))
    for weight in (w, dense):
        F.linear(x, weight).sin().sum().backward()
    same(w.grad, dense.grad)
    assert calls == [(OUT, IN)]
    with pytest.raises(mw.UsageError, match="requires_grad=False"):
        torch.optim.SGD([w], 0.1).step()


def test_torch_compile(calls):
    model, dense = torch_models(linear)

    def run(x, layer):
        return layer(x) + x @ layer.weight.T + (x * layer.weight[0]).sum()

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    same(with_gradient(compiled, model), with_gradient(run, dense))
    assert set(calls) == {(OUT, IN)}


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (OnlyMatmuls, lambda x, w: F.linear(x, w) + x @ w.T),
        (OnlyMatmuls, lambda x, w: x.double() @ w.double().t()),
        (LowRank, lambda x, w: x * w[0] + w.tanh().sum(0)),
        (LowRank, lambda x, w: F.linear(x, w.clone(), w[:, 0]) * F.linear(x, w.detach())),
        (LowRank, torch.compile(lambda x, w: (x @ w.T).sin() * w.sum(), backend="aot_eager")),
    ],
)
def test_a_users_type_trains_in_torch(kind, function):
    arrays = factors(trainable)
    x = torch.tensor(normal(3, IN))

    def run(w):
        y = function(x, w)
        return y, torch.autograd.grad(y.sin().sum(), arrays)

    same(run(nn.Parameter(stand_in(kind(*arrays)), requires_grad=False)), run(LowRank(*arrays).materialize()))


def test_a_whole_graph_is_refused_where_it_would_lose_gradients():
    w = stand_in(LowRank(*factors(trainable)))
    with pytest.raises(Exception, match="Leave out fullgraph"):
        torch.compile(lambda x: F.linear(x, w), backend="aot_eager", fullgraph=True)(torch.ones(IN))


def test_a_users_type_stays_tied_to_its_tensors():
    layer = linear()
    x = torch.tensor(normal(3, IN), dtype=torch.float64)
    layer.up, layer.down = factors(trainable)
    layer.weight = nn.Parameter(stand_in(LowRank(layer.up, layer.down)), requires_grad=False)
    layer = copy.deepcopy(layer).double()
    before = layer(x)
    before.sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    same(layer(x), F.linear(x, 2 * layer.up @ layer.down, layer.bias))
    assert layer.up.grad.any()
    with pytest.raises(mw.UsageError, match="would write"):
        layer.weight.mul_(2)
    with pytest.raises(mw.UsageError, match="Move those first"):
        layer.weight.to("meta")


# JAX

# Unoptimized programs compile faster.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def layer(x, w):
    return jnp.tanh(x @ w.T)


def loss(x, w):
    return layer(x, w).sum()


def wrong_vjp():
    function = jax.custom_vjp(layer)
    function.defvjp(lambda x, w: (layer(x, w), w), lambda w, dy: (3 * dy @ w, None))
    return function


def wrong_jvp():
    function = jax.custom_jvp(layer)
    function.defjvp(lambda primals, tangents: (layer(*primals), 3 * tangents[0] @ primals[1].T))
    return function


def scanned(x, ws):
    return lax.scan(lambda x, w: (layer(x, w), x.sum()), x, ws, reverse=True)[0]


def carried(x, w):
    return lax.scan(lambda carry, _: ((layer(*carry), carry[1]), None), (x, w), length=2)[0][0]


def looped(x, w):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(*c[1:]), c[2]), (x[0] * 9, x, w))[1]


MATRIX = (OUT, IN)
SQUARE = (IN, IN)
STACK = (3, IN, IN)
JAX_MATMULS = {
    "matmul": (MATRIX, layer),
    "vector": (MATRIX, lambda x, w: w @ x[0]),
    "einsum": (MATRIX, lambda x, w: jnp.einsum("oi,bit->obt", w, x.T[None])),
    "jit": (MATRIX, jax.jit(lambda x, w: x @ jax.jit(jnp.transpose)(lax.stop_gradient(jnp.array(w))))),
    "vmap": (MATRIX, jax.vmap(layer, (0, None))),
    "vmap-weights": (STACK, jax.vmap(layer)),
    "index": (STACK, lambda x, ws: layer(layer(x, ws[1]), ws[x[:, 0].argmax()])),
    "scan-stack": (STACK, scanned),
    "scan-closure": (SQUARE, lambda x, w: lax.scan(lambda x, _: (layer(x, w), x), x, length=2)[1]),
    "scan-carry": (SQUARE, carried),
    "cond": (MATRIX, lambda x, w: lax.cond(x[0, 0] < 9, layer, lambda x, w: -layer(x, w), x, w)),
    "checkpoint": (MATRIX, jax.checkpoint(layer)),
    "custom_vjp": (MATRIX, wrong_vjp()),
}


def value_and_gradient(function):
    def run(x, w):
        y, pullback = jax.vjp(lambda x: function(x, w), x)
        return y, pullback(jnp.cos(y))

    return run


def residual_shapes(function, x, w):
    pullback = jax.eval_shape(lambda x, w: jax.vjp(lambda x: function(x, w), x)[1], x, w)
    return {leaf.shape[-2:] for leaf in jax.tree.leaves(pullback)}


@pytest.mark.parametrize(("shape", "function"), JAX_MATMULS.values(), ids=JAX_MATMULS)
def test_jax_matmuls_reach_the_op_and_save_no_dense_weight(shape, function, calls):
    w, dense = jax_pair(*shape)
    x = normal(3, IN)
    inside = implicit(value_and_gradient(function))
    outside = value_and_gradient(implicit(function))
    for run in (inside, outside):
        calls.clear()
        jax.eval_shape(run, x, w)
        assert set(calls) == {shape[-2:]}
    *results, wanted = jit(lambda x, w, dense: (inside(x, w), outside(x, w), inside(x, dense)))(x, w, dense)
    same(results, [wanted, wanted])
    matrices = {shape[-2:], shape[:-3:-1]}
    assert residual_shapes(function, x, dense) & matrices
    assert not residual_shapes(implicit(function), x, w) & matrices


@pytest.mark.parametrize("function", [wrong_vjp(), wrong_jvp()])
def test_custom_rules_are_kept(function, calls):
    w, dense = jax_pair()
    x = normal(3, IN)
    same(jit(implicit(function))(x, w), layer(x, dense))
    assert calls
    gradient = jit(jax.grad(lambda x, w: jax.jit(implicit(function))(x, w).sum()))(x, w)
    assert_close(gradient, 3 * np.ones((3, OUT)) @ np.asarray(dense), 1e-5)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        (SQUARE, lambda x, w: looped(x[0], w)),
        (SQUARE, jax.vmap(looped, (0, None))),
        (MATRIX, lambda x, w: x.astype(jnp.bfloat16) @ w.T),
        (MATRIX, lambda x, w: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T),
    ],
)
def test_while_loops_and_casts(shape, function, calls):
    w, dense = jax_pair(*shape)
    x = normal(3, IN)
    same(jit(implicit(function))(x, w), jit(function)(x, dense))
    assert set(calls) == {shape}


def test_transformations_outside_see_a_pytree(calls):
    ws, dense = jax_pair(*STACK)
    x = normal(3, IN)

    def run(x, ws):
        return jax.vmap(implicit(layer))(x, ws), lax.scan(lambda x, w: (implicit(layer)(x, w), None), x, ws)

    same(jit(run)(x, ws), jit(run)(x, dense))
    assert calls == [SQUARE, SQUARE]


def test_other_jax_operations_materialize(calls):
    w, dense = jax_pair()
    x = normal(3, IN)

    def function(x, w):
        rows = lax.scan(lambda total, row: (total + row, None), x[0], w)[0]
        doubled = lax.fori_loop(0, 2, lambda _, w: 2 * w, w)
        return x[:, :OUT] @ w, w[1:3], w.at[0].set(1), jax.nn.relu(w), w.astype(jnp.float8_e5m2), rows, doubled

    same(jit(implicit(function))(x, w), jit(function)(x, dense))
    assert not calls


def test_an_unmodified_nnx_layer(calls):
    w, dense = jax_pair()
    x = normal(3, IN)
    ones = nnx.initializers.ones
    model = nnx.Linear(IN, OUT, kernel_init=ones, bias_init=ones, rngs=nnx.Rngs(0))
    model.kernel = nnx.Param(w.T)
    same(nnx.jit(implicit(lambda model, x: model(x)))(model, x), x @ dense.T + 1)
    assert calls == [MATRIX]
    with pytest.raises(mw.UsageError, match="outside `implicit`"):
        model(x)


def test_arguments_and_results_need_not_be_arrays():
    array = LowRank(*factors(np.asarray))
    x = normal(3, IN)
    token = object()
    w = stand_in(LowRank(*factors(jax.device_put)))
    dense = array.materialize()

    @implicit
    def function(weights, count, *, function):
        return {"y": layer(x, weights["w"]) if count == 2 else None, "rest": (function, count), "w": weights["w"].T}

    result = function({"w": w}, 2, function=token)
    same(result["y"], layer(x, dense))
    assert result["rest"] == (token, 2)
    assert repr(result["w"]) == "StandIn(LowRank, (70, 6), float32)"


@pytest.mark.parametrize(
    "use", [lambda x, w: x @ w.T, lambda x, w: w * 2, jnp.dot, lambda x, w: implicit(lambda x: layer(x, w))(x)]
)
def test_use_outside_implicit_is_explained(use):
    with pytest.raises(mw.UsageError, match=r"outside `implicit`.*as an argument"):
        use(jax.device_put(normal(3, IN)), jax_pair()[0])


@pytest.mark.parametrize("function", [loss, lambda x, w: (x * w[0]).sum() + loss(x, lax.stop_gradient(w))])
def test_a_users_type_trains_in_jax(function):
    array = LowRank(*factors(jax.device_put))
    x = normal(3, IN)
    got = jit(jax.grad(implicit(function), 1))(x, stand_in(array)).array
    wanted = jit(jax.grad(lambda *arrays: function(x, LowRank(*arrays).materialize()), (0, 1)))
    same((got.up, got.down), wanted(array.up, array.down))


def test_a_users_matmul_needs_no_dense_array_in_jax():
    program = jax.make_jaxpr(implicit(layer))(normal(3, IN), stand_in(LowRank(*factors(jax.device_put))))
    assert "f32[3,2]" in str(program)
    assert f"f32[{OUT},{IN}]" not in str(program)


@pytest.mark.parametrize(
    ("convert", "transform"), [(torch.tensor, lambda f: f), (jax.device_put, lambda f: jit(implicit(f)))]
)
def test_a_users_type_can_hold_others(convert, transform):
    weight, dense = quantized(convert, OUT, IN)
    update = LowRank(*factors(convert))
    x = convert(normal(3, IN))
    w = stand_in(Sum((weight, update), (OUT, IN), x.dtype))
    wanted = normal(3, IN) @ (np.asarray(dense) + LowRank(*factors(np.asarray)).materialize()).T
    assert_close(transform(lambda x, w: x @ w.T)(x, w), wanted, 1e-5)


def test_a_table_of_scales_follows_its_codes(calls):
    w, dense = torch_pair(quantizer="nf4-dq")
    same(with_gradient(F.linear, copy.deepcopy(w).clone()), with_gradient(F.linear, dense))
    ws, dense = jax_pair(*STACK, quantizer="nf4-dq")
    x = normal(3, IN)
    run = jit(implicit(lambda x, ws: scanned(layer(x, ws[2]), ws[:2])))
    same(run(x, ws), run(x, dense))
    assert calls == [MATRIX, SQUARE, SQUARE]
