"""Statistics of the weights and their gradients."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from meshwright import UsageError, namespace
from meshwright.arrays import Array, widen
from meshwright.modules import backend_of
from meshwright.options import Names
from meshwright_train.extensions.accumulators import check_statistics
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.devices import backend_for, models_in
from meshwright_train.optimizers.layout import Layout, TensorGroup, trainable_parameters
from meshwright_train.triggers import When

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_STATISTICS = ("mean", "std", "min", "max", "norm", "zeros")


@dataclass(eq=False)
class ParameterStatistics(Extension):
    """Reports statistics of each trainable tensor as MODEL/NAME/STATISTIC, by the tensor's name in files.

    Args:
        statistics: Some of "mean", "std", "min", "max", "norm", and "zeros", which is the fraction of zeros.
        targets: Patterns that select the tensors. By default, all.
        gradients: Whether a torch parameter that has a gradient also gives MODEL/NAME/grad_STATISTIC.
        trigger: When it reports.
    """

    name = "parameter_statistics"
    priority = Extension.WRITER
    statistics: Names = ("mean", "std", "norm")
    _: KW_ONLY
    targets: Names | None = None
    gradients: bool = False
    trigger: When = 100

    def __post_init__(self) -> None:
        self.statistics = check_statistics(self.statistics, _STATISTICS)

    def initialize(self, manager: "Manager") -> None:
        self._backend = backend_for(manager)
        #: By the model's key in the state, and the parameter's path.
        self._selected: dict[str, dict[str, tuple[TensorGroup, ...]]] = {}
        self._is_pipelined: dict[str, bool] = {}
        for model_key, model in models_in(manager).items():
            layout = Layout.of(model)
            self._is_pipelined[model_key] = bool(layout.holders)
            if self.gradients and layout.framework == "jax":
                raise UsageError("A JAX model holds no gradients. Remove that option, and report them from the step.")
            if self.gradients and layout.holders:
                raise UsageError("Under mesh.pp, parameter_statistics reports no gradients. Remove that option.")
            paths = layout.select("targets", as_names(self.targets)) if self.targets else layout.tensors
            self._selected[model_key] = {path: groups for path, groups in layout.tensors.items() if path in paths}

    def __call__(self, manager: "Manager") -> None:
        for model_key, selected in self._selected.items():
            model = manager.state[model_key]
            parameters = trainable_parameters(model)
            if self._is_pipelined[model_key]:  # These know which stage has their values.
                parameters = {path: item.value for path, item in backend_of(model).parameters(model).items()}
            for path, groups in selected.items():
                parameter = parameters[path]
                self._report(manager, model_key, groups, parameter, prefix="")
                if self.gradients and parameter.grad is not None:
                    self._report(manager, model_key, groups, parameter.grad, prefix="grad_")

    def _report(
        self, manager: "Manager", model_key: str, groups: tuple[TensorGroup, ...], array: Array, prefix: str
    ) -> None:
        full = widen(self._backend.full_array(array))
        for group in groups:
            results = self._compute(group, full)
            for index, name in enumerate(group.names):
                for statistic, per_tensor in results.items():
                    manager.report({f"{model_key}/{name}/{prefix}{statistic}": per_tensor[index]})

    def _compute(self, group: TensorGroup, parameter: Array) -> dict[str, Array]:
        """Each statistic, with one value for each of the group's tensors."""
        flat = namespace(parameter).reshape(group.extract(parameter), (len(group.names), -1))
        return {statistic: _per_row(statistic, flat) for statistic in self.statistics}


def _per_row(statistic: str, x: Array) -> Array:
    xp = namespace(x)
    if statistic == "norm":
        return xp.sqrt(xp.sum(x * x, axis=1))
    if statistic == "zeros":
        return xp.mean(xp.astype(x == 0, x.dtype), axis=1)
    return getattr(xp, statistic)(x, axis=1)
