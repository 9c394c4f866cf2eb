"""A stand-in for a GPU: the torch device "rehearsal", which computes on the CPU. Use it as `pytest -p rehearsal`.

It refuses to mix with the host's tensors as CUDA does, runs backward passes on a thread of its own, autocasts by
CUDA's lists, and has graphs. It counts its launches, and the places where the host would wait for it.
"""

import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace

import torch
import torch.testing._internal.distributed.fake_pg  # Its collectives do nothing, which is right for one process.
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from meshwright import hookimpl
from meshwright.accelerators import Accelerator
from meshwright.descriptions import Candidate
from meshwright.registry import Plugin, registry
from meshwright_kernels_gpu import support as abilities
from meshwright_kernels_gpu.launching import interpreter
from meshwright_train.values import torch as values

NAME = "rehearsal"
launches, waits = Counter(), Counter()
#: Off, a Triton kernel is only counted.
interprets = True

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ALLOCATING = {"empty", "empty_strided", "resize_"}
_NARROWED = "linear mm addmm matmul bmm baddbmm einsum conv1d scaled_dot_product_attention"
_WIDENED = "exp log rsqrt softplus layer_norm pow.Tensor_Scalar softmax.int log_softmax.int sum sum.dim_IntList cumsum"


class Graph:
    """As CUDA's: a capture changes no memory that was there before, and a replay uses the same addresses again."""

    capturing = None

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.steps, self.own, self.random_state = [], set(), _generator.get_state()
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None
        _generator.set_state(self.random_state)

    def pool(self):
        return None

    def replay(self):
        launches["graph"] += 1
        with torch.no_grad(), torch._C._DisableAutocast():
            for step in self.steps:
                step()


class Event:
    """The device is as slow as can be: it passes an event only when the host waits for it."""

    recorded = passed = 0

    def __init__(self, device=None):
        self.number = None

    def record(self, stream=None):
        self.number = Event.recorded = Event.recorded + 1
        self.launched = launches.total()

    def query(self):
        return self.number <= Event.passed

    def synchronize(self):
        if not self.query():
            Event.passed = self.number
            # With more work queued behind it, the device does not fall idle.
            waits["behind later work" if launches.total() > self.launched + 4 else "event"] += 1


class Stream(nullcontext):
    """All work is done in the order of its launches, so no stream has to wait for another."""

    def __init__(self, device=None, priority=0):
        super().__init__()

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def wait_event(self, event):
        pass

    wait_stream = wait_event


_generator = torch.Generator()
_setup_privateuseone_for_python_backend(
    NAME,
    SimpleNamespace(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda *_: nullcontext(),
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda *_: _generator.get_state(),
        set_rng_state=lambda state, *_: _generator.set_state(state),
        set_device=lambda device: None,
        CUDAGraph=Graph,
        graph_pool_handle=lambda: None,
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=lambda stream: nullcontext(),
        synchronize=lambda device=None: _wait("synchronize"),
        empty_cache=lambda: None,
        mem_get_info=lambda device: (2**34, 2**34),
        memory_reserved=lambda device: 0,
        memory_allocated=lambda device: 0,
        get_per_process_memory_fraction=lambda device: 1.0,
    ),
)
DEVICE = torch.device(NAME, 0)


class Rehearsal(Accelerator):
    name, torch_backend, planned_like = NAME, f"cpu:gloo,{NAME}:fake", "h100"
    has_fast_f16 = has_f32_output_matmul = True

    def count(self, framework):
        return int(framework == "torch")


@hookimpl
def meshwright_accelerators():
    yield Candidate(NAME, "rehearsal:Rehearsal", priority=25)


def _on_host(x):
    """The same memory, as a CPU tensor."""
    if x.is_cpu:
        return x
    memory = getattr(x.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())


def _on_device(x, into=None):
    host = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    memory.host = host
    if Graph.capturing:
        Graph.capturing.own.add(host.data_ptr())
        Graph.capturing.steps.append(lambda: host)  # A graph keeps what it has allocated.
    y = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, y, memory, x.storage_offset(), x.shape, x.stride()
    )
    return y


def _wait(why):
    """Counted under the function that called torch."""
    if Graph.capturing:
        raise RuntimeError(f"operation not permitted when stream is capturing: {why}")
    frame = sys._getframe(1)
    while frame.f_globals["__name__"].partition(".")[0] in ("torch", "array_api_compat", __name__) and frame.f_back:
        frame = frame.f_back
    waits[frame.f_code.co_name] += 1


def _launch(name, work, written=()):
    """`work` gives its results. In a capture, it runs only if all that is `written` is the graph's own."""
    if not (graph := Graph.capturing):
        launches[name] += 1
        return work()
    if any(x.untyped_storage().data_ptr() not in graph.own for x in written):
        graph.steps.append(work)
        return written[0]
    results = work()

    def again():
        for old, new in zip(tree_leaves(results), tree_leaves(work()), strict=True):
            if isinstance(old, torch.Tensor) and old is not new:
                old.copy_(new)

    graph.steps.append(again)
    return results


def _compute(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    strays = [x for x in given if x.is_cpu and x.ndim]
    if name in _INDEXING and not args[0].is_cpu:  # CUDA takes indices from the host, and waits for masks.
        indices = [x for x in args[1] if x is not None]
        strays = [x for x in strays if not any(x is index for index in indices)]
        if any(x.is_cpu or x.dtype == torch.bool for x in indices):
            _wait(name)
    if strays:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {DEVICE} and cpu")
    if name in _READING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _wait(name)
    twins = {id(x): _on_host(x) for x in given}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    by_name = dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs
    written = tree_leaves([by_name[it.name] for it in op._schema.arguments if it.is_write and it.name in by_name])
    # A Python number that stood for a tensor arrives as a number, which only another overload takes.
    has_number = any(
        type(by_name.get(it.name)) in (int, float, bool) and str(it.type) == "Tensor" for it in op._schema.arguments
    )
    work = partial(op.overloadpacket if has_number else op, *args, **kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags:
        work = partial(_with_own_generator, work)
    with torch._C._DisableAutocast():
        results = work() if name in _ALLOCATING else _launch(name, work, written)
    originals = {id(twins[id(x)]): x for x in given}

    def placed(y):
        if (x := originals.get(id(y))) is None:
            return _on_device(y)
        is_unmoved = x.is_cpu or (x.shape, x.stride(), x.data_ptr()) == (y.shape, y.stride(), y.data_ptr())
        return x if is_unmoved else _on_device(y, x)

    return tree_map_only(torch.Tensor, placed, results) if op._schema.returns else None


def _with_own_generator(work):
    with torch.random.fork_rng([]):
        torch.set_rng_state(_generator.get_state())
        results = work()
        _generator.set_state(torch.get_rng_state())
    return results


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and source.numel() and (Graph.capturing or not non_blocking):
        _wait("copy")
    _launch("copy", partial(_on_host(target).copy_, _on_host(source)), [target])
    return target


def _to_copy(x, **options):
    """A copy to the host that does not block would ask for pinned memory."""
    if options.get("non_blocking") and options.get("device") == torch.device("cpu"):
        return _launch("copy", _on_host(x).clone).to(options.get("dtype"))
    return torch.ops.aten._to_copy.default.redispatch(_ON_CPU, x, **options)


def _wide_product(a, b, dtype):
    return _on_device(_launch("mm", lambda: _on_host(a).to(dtype) @ _on_host(b).to(dtype)))


def _autocast(op, dtype, /, *args, **kwargs):
    def cast(x):
        is_eligible = x.is_floating_point() and x.itemsize < 8 and not x.is_cpu
        return x.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _overload(name):
    return reduce(getattr, (name if "." in name else f"{name}.default").split("."), torch.ops.aten)


def _register(library):
    library.impl("_copy_from", _copy, "PrivateUse1")
    library.impl("mm.dtype", _wide_product, "PrivateUse1")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd"):
            op = _overload(name.removeprefix("aten::"))
            touches_no_memory = op.is_view or op.overloadpacket.__name__ == "set_"
            library.impl(
                op, partial(op.redispatch, _ON_CPU) if touches_no_memory else partial(_compute, op), "PrivateUse1"
            )
    for names, dtype in ((_NARROWED, None), (_WIDENED, torch.float32)):
        for op in map(_overload, names.split()):
            library.impl(op, partial(_autocast, op, dtype), "AutocastPrivateUse1")


_ATEN, _ALL = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_ALL.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_register(_ATEN)


# The host has no pinned memory here, and memory cannot be resized. What FSDP frees is filled with NaN instead.
_fsdp_param.free_storage = lambda x: x.untyped_storage().host.fill_(255)
torch.Tensor.pin_memory = torch.Tensor.clone
values.torch = SimpleNamespace(Event=Event, accelerator=SimpleNamespace(current_stream=lambda device: None))


def _run_kernel(call, *memory):
    _launch(call.name, partial(_interpret, call, *memory) if interprets else lambda: None)


# With MESHWRIGHT_INTERPRET=1, the Triton kernels serve it too.
_declines, _interpret = abilities.triton_declines, interpreter.interpret
abilities.triton_declines = lambda call: _declines(replace(call, device="cpu" if call.device == NAME else "meta"))
interpreter.interpret = _run_kernel

MESHWRIGHT_API = 1
registry().add(Plugin(NAME, NAME, "0"), lambda: sys.modules[__name__])
