"""Throughput, model FLOP utilisation and peak memory."""

import math
import re
import timeit
from collections import deque
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright.accelerators.host_memory import peak_resident_bytes
from meshwright.modules import backend, linear_sites, output_head, walk
from meshwright.runtime.run import active
from meshwright_checkpoint.state.kinds import Model, kind_of
from meshwright_train.extensions.base import Extension
from meshwright_train.extensions.devices import half_for, models_in, weights_of
from meshwright_train.triggers import When
from meshwright_train.values import Values, token_count

# Dense bf16 TFLOP/s by the makers' data sheets, by words in a device's name. The first that matches counts.
_PEAKS = {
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


@dataclass(eq=False, kw_only=True)
class Utilisation(Extension):
    """Reports `peak_memory`, and since it last fired `tokens_per_second` and `mfu`, from the reported `tokens`.

    Those count the whole batch, and may be samples. `flops_per_token` is by default 6 for each weight that trains,
    and 4 for each frozen one. `peak_flops` is one device's: by default its data sheet's, or else a timed product's.
    """

    name = "utilisation"
    priority = Extension.WRITER
    at_end = True
    flops_per_token: float | None = None
    peak_flops: float | None = None
    trigger: When = 20

    def __post_init__(self) -> None:
        if not all(x is None or x > 0 for x in (self.flops_per_token, self.peak_flops)):
            raise UsageError("flops_per_token and peak_flops must be positive.")
        self._steps: deque[Values] = deque()
        self._step = 0
        self._tokens = self._seconds = 0.0

    def initialize(self, manager: Any) -> None:
        models = list(models_in(manager).values())
        self._half = half_for(manager)
        self._device = self._half.device_of(weights_of(models[0])[0][0])
        self._flops = self.flops_per_token or sum(map(_flops_per_token, models))
        devices = active.run.mesh.devices if active.run and active.run.mesh else manager.process_group.size
        self._peak = devices * (self.peak_flops or self._device_peak())

    def passed(self, manager: Any) -> None:
        manager.has("tokens")
        if self._step != manager.step:
            self._step = manager.step
            self._steps.append(manager.values.only("tokens", "_tokens", "seconds"))
        while self._steps and self._steps[0].is_ready():
            self._add(self._steps.popleft())

    def __call__(self, manager: Any) -> None:
        self.passed(manager)
        self.flush(manager)
        if self._tokens and self._seconds:
            speed = self._tokens / self._seconds
            manager.report(tokens_per_second=speed, mfu=speed * self._flops / self._peak)
        self._tokens = self._seconds = 0.0
        own = self._half.peak_memory(self._device) or peak_resident_bytes()
        manager.report(peak_memory=max(manager.process_group.exchange(own)) if manager.process_group.size > 1 else own)

    def flush(self, manager: Any) -> None:
        while self._steps:
            self._add(self._steps.popleft())

    def _add(self, values: Values) -> None:
        self._tokens = self._tokens + token_count(values)
        self._seconds = self._seconds + values["seconds"]

    def _device_peak(self) -> float:
        framework = backend(self._half.NAME)
        if known := _data_sheet_peak(framework.name_of(self._device)):
            return known
        size = 1024 if framework.kind_of(self._device) == "cpu" else 8192
        return 2 * size**3 / min(timeit.repeat(self._half.squaring(self._device, size), number=1, repeat=8))


def _data_sheet_peak(device_name: str) -> float | None:
    """
    >>> [_data_sheet_peak(name) for name in ("NVIDIA A100-SXM4-80GB", "TPU v6e", "NVIDIA RTX A1000")]
    [312000000000000.0, 918000000000000.0, None]
    """
    return next((rate * 1e12 for words, rate in _PEAKS.items() if re.search(rf"{words}(?!\d)", device_name)), None)


def _flops_per_token(model: Any) -> float:
    """Of the weights' products. Attention's own, and recomputation, are left out, and only chosen experts count."""
    if not isinstance(kind := kind_of(model), Model):
        return sum(6 * math.prod(x.shape) for x, _ in weights_of(model))
    sizes = {path: math.prod(kind.arrays[path].shape) for path in kind.trains}
    for site in linear_sites(model):
        if "codes" in site.layout.parameters:
            sizes |= {site.path_of(role): 0 for role in site.layout.parameters if role.startswith("scale")}
            sizes[site.path_of("codes")] = math.prod(
                (*site.layout.stack, site.layout.in_features, site.layout.out_features)
            )
    config = getattr(model, "config", None)
    experts = next(filter(None, (getattr(config, k, 0) for k in ("num_local_experts", "num_experts", "experts"))), 1)
    chosen = next(filter(None, (getattr(config, k, 0) for k in ("num_experts_per_tok", "experts_per_token"))), experts)
    head = output_head(model)
    tables = {path for path, it in walk(model) if "Embed" in type(it).__name__ and it is not head}
    multiplied = [x for x, _ in weights_of(head)] if head is not None else []

    def share(path: str) -> float:
        if path.rpartition(".")[0] in tables and not any(kind.arrays[path] is x for x in multiplied):
            return 0
        return chosen / experts if ".experts." in path else 1

    return float(sum((6 if kind.trains[path] else 4) * size * share(path) for path, size in sizes.items()))
