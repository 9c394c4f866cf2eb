"""Throughput, model FLOP utilisation (MFU) and peak memory."""

import math
import re
import timeit
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from meshwright import UsageError
from meshwright.accelerators.host_memory import peak_resident_bytes
from meshwright.modules import backend, linear_sites, output_head, walk
from meshwright.runtime.run import active
from meshwright_checkpoint.state.kinds import Model, kind_of
from meshwright_train.extensions.base import Extension
from meshwright_train.extensions.devices import backend_for, first_weight, models_in, weights_of
from meshwright_train.triggers import When
from meshwright_train.values import Values, token_count

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

# Dense bf16 TFLOP/s by the makers' data sheets, by words in a device's name. The first that matches counts.
_PEAK_TFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6": 918,
}
_FLOPS_PER_TRAINABLE_WEIGHT = 6
_FLOPS_PER_FROZEN_WEIGHT = 4


@dataclass(eq=False, kw_only=True)
class Utilisation(Extension):
    """Reports model FLOP utilisation as `mfu`, with `tokens_per_second` and `peak_memory`.

    The first two cover the steps since it last fired. They come from the reported `tokens`, which count the global
    batch, and may be samples.

    Args:
        flops_per_token: By default 6 for each trainable weight, and 4 for each frozen one.
        peak_flops: One device's. By default its data sheet's, or else that of a timed matmul.
        trigger: When it reports. It also does at the last step.
    """

    name = "utilisation"
    priority = Extension.WRITER
    at_end = True
    flops_per_token: float | None = None
    peak_flops: float | None = None
    trigger: When = 20

    def __post_init__(self) -> None:
        if not all(flops is None or flops > 0 for flops in (self.flops_per_token, self.peak_flops)):
            raise UsageError("flops_per_token and peak_flops must be positive.")
        self._pending: deque[Values] = deque()
        self._last_step = 0
        self._tokens = 0.0
        self._seconds = 0.0

    def initialize(self, manager: "Manager") -> None:
        models = models_in(manager).values()
        self._backend = backend_for(manager)
        self._device = self._backend.device_of(first_weight(manager))
        self._token_flops = self.flops_per_token or sum(_flops_per_token(model) for model in models)
        device_count = active.run.mesh.devices if active.run and active.run.mesh else manager.process_group.size
        self._total_peak_flops = device_count * (self.peak_flops or self._device_peak_flops())

    def passed(self, manager: "Manager") -> None:
        manager.has("tokens")  # So that it warns if no step reports them.
        if self._last_step != manager.step:
            self._last_step = manager.step
            self._pending.append(manager.values.only("tokens", "_tokens", "seconds"))
        while self._pending and self._pending[0].is_ready():
            self._add_step(self._pending.popleft())

    def __call__(self, manager: "Manager") -> None:
        self.passed(manager)
        self.flush(manager)
        if self._tokens and self._seconds:
            speed = self._tokens / self._seconds
            manager.report(tokens_per_second=speed, mfu=speed * self._token_flops / self._total_peak_flops)
        self._tokens = 0.0
        self._seconds = 0.0
        peak_memory = self._backend.peak_memory(self._device) or peak_resident_bytes()
        if manager.process_group.size > 1:
            peak_memory = max(manager.process_group.exchange(peak_memory))
        manager.report(peak_memory=peak_memory)

    def flush(self, manager: "Manager") -> None:
        while self._pending:
            self._add_step(self._pending.popleft())

    def _add_step(self, values: Values) -> None:
        self._tokens += token_count(values)
        self._seconds += values["seconds"]

    def _device_peak_flops(self) -> float:
        modules = backend(self._backend.NAME)
        if peak := _data_sheet_peak(modules.name_of(self._device)):
            return peak
        size = 1024 if modules.kind_of(self._device) == "cpu" else 8192
        matmul = self._backend.matmul_benchmark(self._device, size)
        seconds = min(timeit.repeat(matmul, number=1, repeat=8))
        return 2 * size**3 / seconds


def _data_sheet_peak(device_name: str) -> float | None:
    """A known device's FLOP/s.

    >>> [_data_sheet_peak(name) for name in ("NVIDIA A100-SXM4-80GB", "TPU v6e", "NVIDIA RTX A1000")]
    [312000000000000.0, 918000000000000.0, None]
    """
    for words, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"{words}(?!\d)", device_name):
            return tflops * 1e12
    return None


def _flops_per_token(model: Any) -> float:
    """Of the matmuls with weights, where only the experts that a token is routed to count.

    Attention's own matmuls, and what gradient checkpointing computes again, are left out.
    """
    kind = kind_of(model)
    if not isinstance(kind, Model):
        return sum(_FLOPS_PER_TRAINABLE_WEIGHT * math.prod(weight.shape) for weight in weights_of(model))
    lookup_tables = _lookup_tables(model, kind)
    flops = []
    for path, size in _weight_counts(model, kind).items():
        if path not in lookup_tables:
            per_weight = _FLOPS_PER_TRAINABLE_WEIGHT if kind.trains[path] else _FLOPS_PER_FROZEN_WEIGHT
            fraction = _routed_fraction(model) if ".experts." in path else 1
            flops.append(per_weight * size * fraction)
    return float(sum(flops))


def _weight_counts(model: Any, kind: Model) -> dict[str, int]:
    """By path. A quantized layer's codes count as its dense weight, and its scales not at all."""
    counts = {path: math.prod(kind.arrays[path].shape) for path in kind.trains}
    for site in linear_sites(model):
        layout = site.layout
        if "codes" in layout.parameters:
            counts |= {site.path_of(role): 0 for role in layout.parameters if role.startswith("scale")}
            counts[site.path_of("codes")] = math.prod((*layout.stack, layout.in_features, layout.out_features))
    return counts


def _lookup_tables(model: Any, kind: Model) -> set[str]:
    """The paths of the embeddings' weights, but for one that is tied to the head, which multiplies by it."""
    head = output_head(model)
    embeddings = {path for path, module in walk(model) if "Embed" in type(module).__name__ and module is not head}
    head_weights = [] if head is None else weights_of(head)
    tables = set()
    for path in kind.trains:
        owner = path.rpartition(".")[0]
        if owner in embeddings and not any(kind.arrays[path] is weight for weight in head_weights):
            tables.add(path)
    return tables


def _routed_fraction(model: Any) -> float:
    """The fraction of a layer's experts that each token is routed to."""
    config = getattr(model, "config", None)
    experts = _first_setting(config, "num_local_experts", "num_experts", "experts") or 1
    experts_per_token = _first_setting(config, "num_experts_per_tok", "experts_per_token") or experts
    return experts_per_token / experts


def _first_setting(config: Any, *keys: str) -> int:
    """The first of these that is set, or 0."""
    return next((getattr(config, key) for key in keys if getattr(config, key, 0)), 0)
