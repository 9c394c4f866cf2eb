"""Statistics of the weights."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from meshwright import UsageError, namespace
from meshwright.arrays import Array, widen
from meshwright.options import Names
from meshwright_train.extensions.accumulators import checked_statistics
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.devices import half_for, models_in
from meshwright_train.optimizers.layout import Layout, Tensors, trained
from meshwright_train.triggers import When

_STATISTICS = ("mean", "std", "min", "max", "norm", "zeros")


@dataclass(eq=False)
class ParameterStatistics(Extension):
    """Reports MODEL/NAME/STATISTIC for each tensor that trains, or those that `targets` select, by its name in files.

    "zeros" is their share. With `gradients`, a torch parameter that has one also gives MODEL/NAME/grad_STATISTIC.
    """

    name = "parameter_statistics"
    priority = Extension.WRITER
    statistics: Names = ("mean", "std", "norm")
    _: KW_ONLY
    targets: Names | None = None
    gradients: bool = False
    trigger: When = 100

    def __post_init__(self) -> None:
        self.statistics = checked_statistics(self.statistics, _STATISTICS)

    def initialize(self, manager: Any) -> None:
        self._half = half_for(manager)
        self._chosen = {}
        for key, model in models_in(manager).items():
            layout = Layout.of(model)
            if self.gradients and layout.framework == "jax":
                raise UsageError("A JAX model holds no gradients. Remove that option, and report them from the step.")
            paths = layout.select("targets", as_names(self.targets)) if self.targets else layout.tensors
            self._chosen[key] = {path: own for path, own in layout.tensors.items() if path in paths}

    def __call__(self, manager: Any) -> None:
        for key, chosen in self._chosen.items():
            arrays = trained(manager.state[key])
            for path, own in chosen.items():
                self._report(manager, key, own, arrays[path], "")
                if self.gradients and arrays[path].grad is not None:
                    self._report(manager, key, own, arrays[path].grad, "grad_")

    def _report(self, manager: Any, key: str, own: tuple[Tensors, ...], x: Array, prefix: str) -> None:
        whole = widen(self._half.whole(x))
        for tensors in own:
            manager.report({f"{key}/{name}/{prefix}{what}": y for name, what, y in self._of(tensors, whole)})

    def _of(self, tensors: Tensors, whole: Array) -> list[tuple[str, str, Array]]:
        xp = namespace(whole)
        x = xp.reshape(tensors.cut(whole), (len(tensors.names), -1))

        def compute(what: str) -> Array:
            if what == "norm":
                return xp.sqrt(xp.sum(x * x, axis=1))
            return xp.mean(xp.astype(x == 0, x.dtype), axis=1) if what == "zeros" else getattr(xp, what)(x, axis=1)

        found = {what: compute(what) for what in self.statistics}
        return [(name, what, y[i]) for i, name in enumerate(tensors.names) for what, y in found.items()]
