"""Compiles backward passes and optimizers, at which `torch.compile` alone would break its graph."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from meshwright.modules.keys import Key
from meshwright.modules.torch import is_sharded, local
from meshwright_train.optimizers.torch.scheduled import Scheduled, bare_step, parameters_of
from meshwright_train.step import Compilation

# After this many signatures, the user is warned that the step keeps being compiled.
_MANY_SIGNATURES = 16
#: A block's `forward` as it was before it was first compiled.
_EAGER_FORWARD = Key[Callable[..., Any]]("eager")
_log = logging.getLogger("meshwright.train")


class Traced:
    """A function that changes these modules and optimizers, as one graph of ATen ops for each signature of a call.

    The first call with a signature runs eagerly, so that lazy state exists. The second is recorded while it runs.
    Weights and state are the graph's attributes. Its inputs are the arguments' tensors, and the *scalars*: each
    optimizer's learning rates, and what multiplies its gradients.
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
        self._backend = _check_backend(compilation.backend)
        self._decompositions = compilation.decompositions
        self._seen_signatures: deque[Any] = deque(maxlen=4 * _MANY_SIGNATURES)
        #: By signature, the compiled graph, and a tree like its result to put the outputs into.
        self._graphs: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        leaves = trees.flatten(args)
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor)]
        signature = self._signature(leaves)
        if signature in self._graphs:
            graph, result_template = self._graphs[signature]
            with torch.no_grad():
                outputs = graph(*tensors, *self._scalars_as_tensors())
                return _replace_tensors(result_template, outputs)
        if signature in self._seen_signatures:
            return self._record(signature, args, tensors)
        with self._using_scalars(self._scalars()):
            result = self._function(*args)
        self._seen_signatures.append(self._signature(leaves))  # Anew, since the call may have made lazy state.
        if len(self._seen_signatures) == _MANY_SIGNATURES:
            _log.warning(
                "A compiled step has had %d kinds of call, and compiles each. Keep the shapes few, pass numbers that "
                "change as tensors, and let schedulers change only the rate.",
                _MANY_SIGNATURES,
            )
        return result

    def _record(self, signature: Any, args: Any, tensors: list[Tensor]) -> Any:
        """Run the function, and keep its graph for later calls."""
        results = []

        def flat_function(*inputs: Tensor) -> list[Tensor]:
            with self._using_scalars(inputs[len(tensors) :]):
                traced_args = _replace_tensors(args, inputs[: len(tensors)])
                results.append(self._function(*traced_args))
            return [leaf for leaf in trees.flatten(results[0]).values() if isinstance(leaf, Tensor)]

        inputs = [tensor.detach() for tensor in tensors] + self._scalars_as_tensors()
        graph = self._trace(flat_function, inputs)
        compiled = torch.compile(graph, backend=self._backend, fullgraph=True, dynamic=False)
        result_template = trees.map_arrays(lambda *_: torch.empty(0), results[0])
        self._graphs[signature] = (compiled, result_template)
        return results[0]

    def _trace(self, flat_function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Any:
        decompositions = None if self._decompositions is None else dict(self._decompositions)
        try:
            with _as_if_compiling(self._optimizers), _TensorsAsFactors():
                graph = make_fx(flat_function, decompositions)(*inputs)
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
        return graph

    def _signature(self, leaves: dict[str, Any]) -> tuple[Any, ...]:
        """All that a graph takes for constant."""
        signature: list[Any] = []
        for path, leaf in leaves.items():
            if isinstance(leaf, Tensor):
                signature.append((path, leaf.shape, leaf.dtype, leaf.device))
            else:
                signature.append((path, repr(leaf)))
        attributes: list[Tensor] = []
        for module in self._modules:
            signature += [submodule.training for submodule in module.modules()]
            attributes += [*module.parameters(), *module.buffers()]
        for optimizer in self._optimizers:
            signature += [("address", hex(local(parameter).data_ptr())) for parameter in parameters_of(optimizer)]
            for group in optimizer.param_groups:
                signature += [(key, repr(value)) for key, value in group.items() if key not in ("lr", "params")]
            for state in optimizer.state.values():
                attributes += [value for value in state.values() if isinstance(value, Tensor)]
        signature += [(id(tensor), tensor.requires_grad) for tensor in attributes]
        return tuple(signature)

    def _scalars(self) -> list[float]:
        """For each optimizer, its groups' scheduled learning rates, and then what multiplies its gradients."""
        scalars = []
        for optimizer in self._optimizers:
            schedule_factor = getattr(optimizer, "factor", 1.0)
            scalars += [float(group["lr"] * schedule_factor) for group in optimizer.param_groups]
            scalars.append(float(getattr(optimizer, "gradient_scale", 1.0)))
        return scalars

    def _scalars_as_tensors(self) -> list[Tensor]:
        if not self._optimizers:
            return []
        device = local(parameters_of(self._optimizers[0])[0]).device
        return [torch.full((), scalar, device=device) for scalar in self._scalars()]

    @contextmanager
    def _using_scalars(self, scalars: Sequence[Any]) -> Iterator[None]:
        """Put these into the optimizers for a while. They are in the order of `_scalars`."""
        locations = []
        for optimizer in self._optimizers:
            locations += [(group, "lr") for group in optimizer.param_groups]
            attributes = vars(optimizer) if hasattr(optimizer, "gradient_scale") else {}
            locations.append((attributes, "gradient_scale"))
        previous = [owner.get(key, 1.0) for owner, key in locations]
        try:
            for (owner, key), scalar in zip(locations, scalars, strict=True):
                owner[key] = scalar
            yield
        finally:
            for (owner, key), scalar in zip(locations, previous, strict=True):
                owner[key] = scalar


class CompiledUpdate:
    """An optimizer's step, compiled by itself. It clears the gradients."""

    def __init__(self, optimizer: Any, compilation: Compilation) -> None:
        self._optimizer = optimizer
        self._traced = Traced(self._update, compilation, (), [optimizer])

    def step(self) -> None:
        run_as_step([self._optimizer], self._clip_and_update)

    @torch.no_grad()
    def _clip_and_update(self) -> None:
        if isinstance(self._optimizer, Scheduled):
            self._optimizer.clip()
        parameters = parameters_of(self._optimizer)
        self._traced([None if parameter.grad is None else local(parameter.grad) for parameter in parameters])
        self._optimizer.zero_grad()

    def _update(self, local_gradients: list[Any]) -> None:
        for parameter, gradient in zip(parameters_of(self._optimizer), local_gradients, strict=True):
            if gradient is not None and is_sharded(parameter):
                parameter.grad = _sharded_like(parameter, gradient)
            else:
                parameter.grad = gradient
        bare_update(self._optimizer, clips=False)


def _sharded_like(parameter: Any, shard: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def run_as_step(optimizers: Sequence[Any], work: Callable[[], Any]) -> Any:
    """Do `work` as the closure of steps that then find no gradients. Hooks and schedulers so see real steps."""
    results = []

    def do_work() -> None:
        results.append(work())

    closure: Callable[[], Any] = do_work
    for optimizer in optimizers:
        closure = partial(optimizer.step, closure)
    closure()
    return results[0]


def bare_update(optimizer: Any, *, clips: bool) -> None:
    """Update the weights, without the optimizer's hooks, or the schedule and counting of a `Scheduled` one."""
    if isinstance(optimizer, Scheduled):
        if clips:
            optimizer.clip()
        optimizer = optimizer.inner
    bare_step(optimizer)


def compile_blocks(model: nn.Module, compilation: Compilation) -> None:
    """Compile only each block's own `forward`, so that FSDP's hooks stay outside. A model with no blocks is one."""
    backend = _check_backend(compilation.backend)
    if compilation.decompositions:
        backend = _with_decompositions(backend, compilation.decompositions)
    for path in list(blocks(model)) or [""]:
        block = model.get_submodule(path)
        eager_forward = _EAGER_FORWARD.own(block) or block.forward
        _EAGER_FORWARD.set(block, eager_forward)
        block.forward = torch.compile(eager_forward, backend=backend)


def _with_decompositions(backend: Any, decompositions: Mapping[Any, Callable[..., Any]]) -> Any:
    """`torch.compile` takes no decompositions, so its backend is wrapped in AOTAutograd, which does."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    compiler = torch._dynamo.lookup_backend(backend)
    return aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(compiler(graph, inputs)),
        decompositions=dict(decompositions),
    )


def _check_backend(backend: Any) -> Any:
    """Return the backend or the default one, and refuse an unknown name."""
    if isinstance(backend, str):
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            raise UsageError(f"torch.compile has no back end {backend!r}. {suggest(backend, known)}")
    return backend or "inductor"


@contextmanager
def _as_if_compiling(optimizers: Sequence[Any]) -> Iterator[None]:
    """torch's optimizers, and our ops, then leave their scalars on the device. Fusing is left to the compiler."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [(group, key, group[key]) for group in groups for key in ("foreach", "fused") if key in group]
    compile_session = getattr(torch.compiler, "_compile_session_context", _compile_session_of_older_torch)
    try:
        for group, key, _ in settings:
            group[key] = False
        with compile_session():
            yield
    finally:
        for group, key, setting in settings:
            group[key] = setting


@contextmanager
def _compile_session_of_older_torch() -> Iterator[None]:
    previous = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = previous


class _TensorsAsFactors(TorchFunctionMode):
    """In `add_(x, alpha=lr)` and its like, torch would read a rate that is a tensor into Python. So it multiplies x."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        op_name = getattr(function, "__name__", "").rstrip("_")
        if op_name in ("add", "sub", "addcdiv", "addcmul") and len(args) > 1:
            for key in ("alpha", "value"):
                if isinstance(kwargs.get(key), Tensor):
                    factor = kwargs.pop(key)
                    args = (args[0], args[1] * factor, *args[2:])
        return function(*args, **kwargs)


def _replace_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """The tree with these in the places of its tensors, in order."""
    remaining = iter(tensors or ())
    return trees.map_with_path(lambda _, leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, tree)
