"""What extensions ask of a framework's devices. The modules `torch` and `jax` here answer."""

import sys
from importlib import import_module
from typing import Any

from meshwright import UsageError, trees
from meshwright.arrays import Array, framework_of, is_array
from meshwright.runtime.run import active
from meshwright_checkpoint.state.kinds import Model, kind_of


def models_in(manager: Any) -> dict[str, Any]:
    """By their keys in the state: its modules, or else a tree under "params"."""
    models = {key: x for key, x in manager.state.items() if isinstance(kind_of(x), Model)}
    if not models and "params" not in manager.state:
        raise UsageError('The manager\'s state has no model. Put a module there, or a tree of arrays under "params".')
    return models or {"params": manager.state["params"]}


def weights_of(model: Any) -> list[tuple[Array, bool]]:
    """Each with whether it trains."""
    if isinstance(kind := kind_of(model), Model):
        return [(kind.arrays[path], trains) for path, trains in kind.trains.items()]
    return [(x, True) for x in trees.flatten(model).values() if is_array(x)]


def half_for(manager: Any) -> Any:
    if active.run is not None:
        return import_module(f"{__name__}.{active.run.framework}")
    loaded = [framework for framework in ("torch", "jax") if framework in sys.modules]
    framework = (
        loaded[0] if len(loaded) == 1 else framework_of(weights_of(next(iter(models_in(manager).values())))[0][0])
    )
    return import_module(f"{__name__}.{framework}")
