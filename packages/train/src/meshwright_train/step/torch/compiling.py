"""Compiles backward passes and optimizers, at which `torch.compile` alone would break its graph."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from meshwright import UsageError, trees
from meshwright.errors import suggest, summary
from meshwright.modules import blocks
from meshwright.modules.torch import is_sharded, local
from meshwright_train.optimizers.torch.scheduled import Scheduled, bare_step, parameters_of
from meshwright_train.step import Compilation

_MANY_KINDS = 16
_log = logging.getLogger("meshwright.train")


class Traced:
    """A function that changes these modules and optimizers, as one graph of ATen ops for each kind of call.

    The first call of a kind runs eagerly, so that lazy state exists. The second is recorded while it runs. Weights and
    state are the graph's attributes, and the rates its inputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        compilation: Compilation,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Any] = (),
    ) -> None:
        self._function = function
        self._modules = modules
        self._optimizers = optimizers
        self._backend = _checked_backend(compilation.backend)
        self._decompositions = compilation.decompositions
        self._seen: deque[Any] = deque(maxlen=4 * _MANY_KINDS)
        self._graphs: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        leaves = trees.flatten(args)
        tensors = [x for x in leaves.values() if isinstance(x, Tensor)]
        if (kind := self._kind(leaves)) in self._graphs:
            graph, result = self._graphs[kind]
            with torch.no_grad():
                return _filled(result, graph(*tensors, *self._rates_as_tensors()))
        if kind in self._seen:
            return self._record(kind, args, tensors)
        with self._at(self._rates()):
            result = self._function(*args)
        self._seen.append(self._kind(leaves))
        if len(self._seen) == _MANY_KINDS:
            _log.warning(
                "A compiled step has had %d kinds of call, and compiles each. Keep the shapes few, pass numbers that "
                "change as tensors, and let schedulers change only the rate.",
                _MANY_KINDS,
            )
        return result

    def _record(self, kind: Any, args: Any, tensors: list[Tensor]) -> Any:
        results = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            with self._at(inputs[len(tensors) :]):
                results.append(self._function(*_filled(args, inputs[: len(tensors)])))
            return [x for x in trees.flatten(results[0]).values() if isinstance(x, Tensor)]

        inputs = *(x.detach() for x in tensors), *self._rates_as_tensors()
        try:
            with _as_if_compiling(self._optimizers), _TensorsAsFactors():
                graph = make_fx(flat, self._decompositions and dict(self._decompositions))(*inputs)
        except RuntimeError as error:
            if "tracing tensor" not in str(error):
                raise
            raise UsageError(
                f"This step reads a tensor's value in Python, which a graph cannot ({summary(error)}). Write that "
                "with torch.where, or use a Step, which does not compile."
            ) from error
        for node in reversed(graph.graph.nodes):
            if getattr(node.target, "namespace", None) == "profiler":
                graph.graph.erase_node(node)
        graph.recompile()
        compiled = torch.compile(graph, backend=self._backend, fullgraph=True, dynamic=False)
        self._graphs[kind] = compiled, trees.map_arrays(lambda *_: torch.empty(0), results[0])
        return results[0]

    def _kind(self, leaves: dict[str, Any]) -> Any:
        """All that the graph has taken for constant."""
        given = [(k, x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (k, repr(x)) for k, x in leaves.items()]
        parts = [part for module in self._modules for part in module.modules()]
        held = [x for module in self._modules for x in (*module.parameters(), *module.buffers())]
        for optimizer in self._optimizers:
            given += [("address", hex(local(x).data_ptr())) for x in parameters_of(optimizer)]
            held += [x for own in optimizer.state.values() for x in own.values() if isinstance(x, Tensor)]
            given += [(k, repr(x)) for it in optimizer.param_groups for k, x in it.items() if k not in ("lr", "params")]
        return *given, *(part.training for part in parts), *((id(x), x.requires_grad) for x in held)

    def _rates(self) -> list[float]:
        """For each optimizer, its groups' rates and then what multiplies its gradients."""
        return [
            float(rate)
            for it in self._optimizers
            for rate in (
                *(group["lr"] * getattr(it, "factor", 1.0) for group in it.param_groups),
                getattr(it, "gradient_scale", 1.0),
            )
        ]

    def _rates_as_tensors(self) -> list[Tensor]:
        device = local(parameters_of(self._optimizers[0])[0]).device if self._optimizers else None
        return [torch.full((), rate, device=device) for rate in self._rates()]

    @contextmanager
    def _at(self, rates: Sequence[Any]) -> Iterator[None]:
        places = [
            place
            for it in self._optimizers
            for place in (
                *((group, "lr") for group in it.param_groups),
                (vars(it) if hasattr(it, "gradient_scale") else {}, "gradient_scale"),
            )
        ]
        former = [owner.get(key, 1.0) for owner, key in places]
        try:
            for (owner, key), rate in zip(places, rates, strict=True):
                owner[key] = rate
            yield
        finally:
            for (owner, key), rate in zip(places, former, strict=True):
                owner[key] = rate


class CompiledUpdate:
    """An optimizer's step by itself. The gradients are used up."""

    def __init__(self, optimizer: Any, compilation: Compilation) -> None:
        self._optimizer, self._traced = optimizer, Traced(self._update, compilation, (), [optimizer])

    def step(self) -> None:
        stepping([self._optimizer], self._take)

    @torch.no_grad()
    def _take(self) -> None:
        if isinstance(self._optimizer, Scheduled):
            self._optimizer.clip()
        self._traced([None if x.grad is None else local(x.grad) for x in parameters_of(self._optimizer)])
        self._optimizer.zero_grad()

    def _update(self, gradients: list[Any]) -> None:
        for x, part in zip(parameters_of(self._optimizer), gradients, strict=True):
            if part is not None and is_sharded(x):
                from torch.distributed.tensor import DTensor

                part = DTensor.from_local(part, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
            x.grad = part
        bare_update(self._optimizer, clips=False)


def stepping(optimizers: Sequence[Any], work: Callable[[], Any]) -> Any:
    """Do `work` as the closure of steps that then find no gradients. Hooks and schedulers so see real steps."""
    results = []
    closure: Callable[[], Any] = lambda: results.append(work())  # noqa: E731
    for optimizer in optimizers:
        closure = partial(optimizer.step, closure)
    closure()
    return results[0]


def bare_update(optimizer: Any, *, clips: bool) -> None:
    if clips and isinstance(optimizer, Scheduled):
        optimizer.clip()
    bare_step(optimizer.inner if isinstance(optimizer, Scheduled) else optimizer)


def compile_blocks(model: nn.Module, compilation: Compilation) -> None:
    """Only each block's own `forward`, so that FSDP's hooks stay outside."""
    backend = _checked_backend(compilation.backend)
    if compilation.decompositions:
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        inner = torch._dynamo.lookup_backend(backend)
        backend = aot_autograd(
            fw_compiler=lambda graph, inputs: make_boxed_func(inner(graph, inputs)),
            decompositions=dict(compilation.decompositions),
        )
    for block in map(model.get_submodule, list(blocks(model)) or [""]):
        block.forward = torch.compile(vars(block).setdefault("meshwright_eager", block.forward), backend=backend)


def _checked_backend(backend: Any) -> Any:
    if isinstance(backend, str) and backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise UsageError(f"torch.compile has no back end {backend!r}. {suggest(backend, known)}")
    return backend or "inductor"


@contextmanager
def _as_if_compiling(optimizers: Sequence[Any]) -> Iterator[None]:
    """torch's optimizers, and our ops, then leave their scalars on the device. Fusing is left to the compiler."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [(group, key, group[key]) for group in groups for key in ("foreach", "fused") if key in group]
    try:
        for group, key, _ in settings:
            group[key] = False
        with getattr(torch.compiler, "_compile_session_context", _session_of_older_torch)():
            yield
    finally:
        for group, key, setting in settings:
            group[key] = setting


@contextmanager
def _session_of_older_torch() -> Iterator[None]:
    former = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = former


class _TensorsAsFactors(TorchFunctionMode):
    """In `add_(x, alpha=lr)` and its like, torch would read a rate that is a tensor into Python."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "").rstrip("_") in ("add", "sub", "addcdiv", "addcmul") and len(args) > 1:
            for key in ("alpha", "value"):
                if isinstance(kwargs.get(key), Tensor):
                    args = args[0], args[1] * kwargs.pop(key), *args[2:]
        return function(*args, **kwargs)


def _filled(tree: Any, tensors: Sequence[Tensor]) -> Any:
    rest = iter(tensors or ())
    return trees.map_with_path(lambda _, x: next(rest) if isinstance(x, Tensor) else x, tree)
