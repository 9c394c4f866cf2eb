"""The towers of a *wrapper*: a model for images and text that has a language model inside it, as Gemma 3 has."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshwright.modules.keys import Key


@dataclass(frozen=True)
class Towers:
    """All of a wrapper that a pass over text does not use. The JAX decoder has none of it, and lists nothing.

    Attributes:
        paths: The outermost modules, and the lone parameters, that text does not use.
        projectors: Those that take a tower's features to the language model. Some families keep theirs in the tower.
        absent: Those of `paths` that were taken out of the model, and are only in its files.
        text_types: The forward's argument for token types and its value on text, if text needs one.
        text_module: The language model's path, if the wrapper's own forward insists on an image.
    """

    paths: tuple[str, ...] = ()
    projectors: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    text_types: tuple[str, int] | None = None
    text_module: str | None = None

    @property
    def are_loaded(self) -> bool:
        """Whether the model has all of them."""
        return not self.absent

    @property
    def takes_images(self) -> bool:
        return len(self.absent) < len(self.paths)

    @property
    def for_audio(self) -> tuple[str, ...]:
        """Those of `paths` that images do not use either."""
        return tuple(path for path in self.paths if "audio" in path)

    def holds(self, path: str) -> bool:
        """Whether a module or a parameter belongs to a tower or a projector."""
        return is_within(path, self.paths)


#: The towers of a wrapper. A plain language model has no such key.
TOWERS = Key[Towers]("towers")


def is_within(path: str, roots: Iterable[str]) -> bool:
    """Whether a path is one of the roots, or lies inside one.

    >>> is_within("visual.merger.weight", ["visual"]), is_within("visual_2", ["visual"])
    (True, False)
    """
    return any(f"{path}.".startswith(f"{root}.") for root in roots)


def wrapper_class(config: Any) -> str | None:
    """The name of the image-text class that a transformers config stands for. None for a plain language model."""
    # Without torch, the package gives a placeholder for this module, so the names come from the module itself.
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    own_code = getattr(config, "auto_map", None) or {}
    name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if name is None and "AutoModelForImageTextToText" in own_code:
        name = own_code["AutoModelForImageTextToText"].rpartition(".")[2]
    if name is None:
        return None
    # The text model of a wrapper's family may have been saved with the whole config.
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return None if text_class != name and config.architectures == [text_class] else str(name)
