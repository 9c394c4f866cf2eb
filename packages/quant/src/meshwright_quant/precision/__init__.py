"""The precision stage of `prepare`: parameters take their dtypes, and the model its compute dtype."""

from collections.abc import Callable

from meshwright.arrays import dtype_name, is_floating
from meshwright.modules import matrix_paths
from meshwright.preparation import Preparation


def apply_policy(preparation: Preparation) -> Callable[[], None]:
    backend = preparation.backend
    policy = preparation.plan.precision.policy(has_bf16=preparation.has_bf16)
    preparation.half(__name__).check(policy)

    def apply() -> None:
        model = preparation.model
        matrices = matrix_paths(model)
        parameters = backend.parameters(model)
        for path in list(parameters):
            parameter = parameters.pop(path)
            if not is_floating(parameter.value):
                continue
            # A frozen matrix needs no master copy. Frozen norms and biases are small, and sensitive.
            dtype = policy.compute if path in matrices and not parameter.trainable else policy.params
            if dtype != dtype_name(parameter.value):
                backend.assign(model, path, backend.cast(parameter.value, dtype))
                preparation.changed(path, f"stored as {dtype}")
        kept = preparation.half(__name__).compute_in(model, policy)
        for path, reason in (kept or {}).items():
            preparation.left_alone(path, reason)
        preparation.changed("", f"products in {policy.compute}")

    return apply
