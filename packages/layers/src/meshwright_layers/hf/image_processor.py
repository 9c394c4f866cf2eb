"""Opens a vision-language model's processor, also without torchvision, which only its video processor needs."""

import inspect
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.installing import require
from meshwright_layers.hf.files.source import read_json

_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json")


def load_processor(folder: Path, config: Any, tokenizer: Any, *, trust_remote_code: bool = False) -> Any:
    """transformers' processor of a model, around a tokenizer of the caller's.

    Args:
        folder: The model's files.
        config: Its config, whose type says which processor it has if the files do not.
        tokenizer: It takes the place of the one in the files.
        trust_remote_code: Whether the model's own code may run.
    """
    require("PIL", extras="images", what="Reading images")
    import transformers

    if not any((folder / name).is_file() for name in _SETTINGS_FILES):
        raise UsageError(
            f"This model has no {' or '.join(_SETTINGS_FILES)}, so nothing says how to prepare an image for it. "
            "Copy its processor's files into its folder."
        )
    try:
        processor_class = _processor_class(folder, config)
        has_video = processor_class is not None and "video_processor" in processor_class.get_attributes()
        if has_video and find_spec("torchvision") is None:
            return _without_video(processor_class, folder, tokenizer)
        auto: Any = transformers.AutoProcessor if processor_class is None or trust_remote_code else processor_class
        processor = auto.from_pretrained(folder, tokenizer=tokenizer, trust_remote_code=trust_remote_code)
    except ImportError as error:
        if "torchvision" in str(error).lower():
            raise UsageError(
                "This model's processor needs torchvision. Install the version that goes with your PyTorch."
            ) from error
        raise UsageError(f"This model's processor needs a library that is not installed: {summary(error)}.") from error
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"This model's processor cannot be opened ({summary(error)}). Check its files.") from error
    if getattr(processor, "image_processor", None) is None:
        raise UsageError("transformers has no processor that joins this model's images and text. Use it with text.")
    return processor


def _processor_class(folder: Path, config: Any) -> Any:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

    for name in _SETTINGS_FILES:
        if (folder / name).is_file() and (class_name := read_json(folder / name).get("processor_class")):
            return processor_class_from_name(class_name)
    return PROCESSOR_MAPPING.get(type(config), None)


def _without_video(processor_class: Any, folder: Path, tokenizer: Any) -> Any:
    """With None for the video processor, and for any of audio."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    stored, _ = processor_class.get_processor_dict(folder)
    parameters = inspect.signature(processor_class.__init__).parameters
    arguments = {key: value for key, value in stored.items() if key in parameters}
    arguments |= dict.fromkeys(processor_class.get_attributes())
    arguments["tokenizer"] = tokenizer
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(folder)

    processor = object.__new__(processor_class)
    # The constructor checks each part's class, which None would fail. This hides the check from one instance only.
    processor.check_argument_for_proper_class = lambda *_: None
    processor.__init__(**arguments)
    del processor.check_argument_for_proper_class
    return processor
