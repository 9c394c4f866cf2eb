"""`model.vision`: which of a wrapper's towers and projectors train. None is quantized."""

import sys
from collections.abc import Callable
from typing import Any

from meshwright import UsageError
from meshwright.modules import Module
from meshwright.preparation import Preparation
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.models.towers import TOWERS, wrapper_class
from meshwright_layers.options import ModelOptions


def set_up_towers(preparation: Preparation) -> Callable[[], None]:
    options = preparation.plan.model
    _check_vision(options, preparation.backend.NAME, is_wrapper=_is_wrapper(preparation.model, options))
    if preparation.backend.NAME != "torch" or not _is_wrapper(preparation.model, options):
        return lambda: None
    from . import torch

    return torch.set_up_towers(preparation)


def check_wrapper(config: Any, options: ModelOptions, framework: str) -> None:
    """Refuse a `model.vision` or a `model.wrapper` that a model of this config cannot follow."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_wrapper = wrapper_class(config) is not None
    _check_vision(options, framework, is_wrapper=is_wrapper)
    if options.wrapper or not is_wrapper:
        return
    if framework != "torch":
        raise UsageError('model.wrapper = false opens an image-text model only in PyTorch. Set framework = "torch".')
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not getattr(config, "auto_map", None):
        raise UsageError(f"AutoModelForCausalLM does not open a {config.model_type} model. Remove model.wrapper.")


def _check_vision(options: ModelOptions, framework: str, *, is_wrapper: bool) -> None:
    """Refuse a `model.vision` that asks for a tower which this model cannot have."""
    if options.loads_towers and (reason := why_no_images(options, framework, is_wrapper=is_wrapper)):
        raise UsageError(f'model.vision = "{options.vision}" needs a vision tower, and {reason}')


def why_no_images(options: ModelOptions, framework: str, *, is_wrapper: bool) -> str | None:
    """Why a model cannot take images, with the remedy. None if it can."""
    if not options.wrapper:
        return "with model.wrapper = false the model is opened for text. Remove that key."
    if not is_wrapper:
        return "this model has none. Name an image-text model."
    if framework != "torch":
        return 'JAX has only the text model of an image-text model. Set framework = "torch".'
    return None


def _is_wrapper(model: Module, options: ModelOptions) -> bool:
    if DESCRIBED.get(model) is not None:  # `Pretrained` has found out.
        return TOWERS.get(model) is not None
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return False
    return options.wrapper and not model.config.is_encoder_decoder and wrapper_class(model.config) is not None
