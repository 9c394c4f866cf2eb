"""Images in prompts: finds them, decodes them as transformers does, and puts them through the model's processor."""

import base64
import copy
import io
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.errors import suggest, summary
from meshwright.installing import require
from meshwright_layers.options.generation import ImageOptions

__all__ = [
    "ImageOptions",
    "ImageProcessing",
    "decode_image",
    "image_of_part",
    "is_image_part",
    "locate_image",
    "read_image",
]

#: An image's file, or that file's content.
ImageSource = Path | bytes

_MAX_BYTES = 2**27
# Pillow's own limit, at which it suspects a decompression bomb.
_MAX_PIXELS = 89_478_485
# Pillow has more, of which some start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "url", "path", "source")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_SHOWN_CHARACTERS = 200


def is_image_part(part: Mapping[str, Any]) -> bool:
    """Whether a part of a message's content stands for an image.

    Args:
        part: The part, as transformers, OpenAI or Anthropic spell it.

    >>> is_image_part({"type": "image"}), is_image_part({"image": "cat.png"}), is_image_part({"text": "Hi"})
    (True, True, False)
    """
    if part.get("type"):
        return str(part["type"]).lower() in _PART_TYPES
    return part.get("text") is None and (part.get("image") is not None or part.get("image_url") is not None)


def image_of_part(part: Mapping[str, Any]) -> Any:
    """What an image part holds, for `locate_image`. None if it is only a placeholder.

    Args:
        part: One for which `is_image_part` holds.
    """
    if part.get("base64"):
        return {"data": part["base64"]}
    if part.get("bytes"):
        return part["bytes"]
    return next((part[key] for key in _PART_KEYS if part.get(key) is not None), None)


def locate_image(value: Any, folder: Path | None, where: object) -> ImageSource:
    """The file or the bytes that a value stands for. Nothing is fetched.

    Args:
        value: A path, a `file:` or `data:` URL, bytes, or an object that holds one, such as `{bytes, path}`.
        folder: What a relative path is relative to. Without one, such a path is refused.
        where: Its place, for errors.
    """
    if isinstance(value, Mapping):
        value = f"data:;base64,{value['data']}" if value.get("data") else image_of_part(value)
        return locate_image(value, folder, where)
    if isinstance(value, bytes):
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where}: an image should be a path, a data: URL or bytes, and one is {value!r:.40}.")
    if value[:5].lower() == "data:":
        return _content_of_data_url(value, where)
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    elif _URL.match(value):
        raise UsageError(
            f"{where}: an image is at a URL ({value.partition('://')[0]}://…), and none is fetched. Download it and "
            "give its path, or embed it as a data: URL."
        )
    return _existing_file(value, folder, where)


def _content_of_data_url(url: str, where: object) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except ValueError as error:
        raise UsageError(f"{where}: an image's data: URL is no base64 ({summary(error)}). Encode it again.") from None


def _existing_file(name: str, folder: Path | None, where: object) -> Path:
    path = Path(name)
    if not path.is_absolute():
        if folder is None:
            raise UsageError(
                f"{where}: the image {name[:_SHOWN_CHARACTERS]!r} is relative to a file that is not on this machine. "
                "Download the data with their images, or embed the images."
            )
        path = folder / path
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if the name is too long.)
        raise UsageError(f"{where}: the image {str(path)[:_SHOWN_CHARACTERS]!r} is not there, or is no file. Check it.")
    return path


def read_image(source: ImageSource, where: object) -> bytes:
    """The content of an image's file.

    Args:
        source: What `locate_image` gave.
        where: Its place, for errors.
    """
    if isinstance(source, bytes):
        return source
    try:
        if source.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{where}: the image {str(source)!r} has more than {_MAX_BYTES:,} bytes. Scale it down.")
        return source.read_bytes()
    except OSError as error:
        raise UsageError(f"{where}: the image {str(source)!r} cannot be read ({error.strerror}). Check it.") from None


def decode_image(image: Any, where: object) -> Any:
    """An upright RGB image of Pillow's, as `transformers.image_utils.load_image` makes it.

    Args:
        image: The content of its file, or an image of Pillow's.
        where: The start of an error, which says which image it is.
    """
    require("PIL", extras="images", what="Reading images")
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = UsageError(f"{where} has more than {_MAX_PIXELS:,} pixels. Scale it down.")
    try:
        if isinstance(image, bytes):
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(image), formats=_FORMATS)
        if image.width * image.height <= _MAX_PIXELS:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UsageError(f"{where} is damaged, or is not {', '.join(_FORMATS)}. Mend or convert it.") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise UsageError(f"{where} is damaged ({summary(error)}). Mend or remove it.") from None
    raise too_large


class ProcessedPrompts(NamedTuple):
    """What a processor makes of some prompts and their images.

    Attributes:
        input_ids: Each prompt's tokens, with those of its images.
        by_token: The model's other arguments that have a value for each token, as each prompt's values.
        pixels: Its arguments that describe the images, as tensors.
    """

    input_ids: list[Array]
    by_token: dict[str, list[Array]]
    pixels: dict[str, Any]


class ImageProcessing:
    """Puts rendered prompts and their images through a model's processor.

    Args:
        processor: transformers' processor.
        options: Keyword arguments of its image processor.
        key: The plan's key that has them, for errors.

    Attributes:
        template: The processor's own chat template, if it has one. The tokenizer's may know no images.
    """

    def __init__(self, processor: Any, options: Mapping[str, Any], key: str) -> None:
        self._processor = processor
        self._options = dict(options)
        self._key = key
        template = processor.chat_template
        self.template: str | None = template.get("default") if isinstance(template, dict) else template
        known = set(processor.image_processor.valid_kwargs.__annotations__) - {"return_tensors", "device"}
        if unknown := sorted(options.keys() - known):
            raise UsageError(
                f"{key} has {unknown[0]!r}, which this model's image processor does not take. "
                f"{suggest(unknown[0], known)}"
            )

    def stamp(self) -> str:
        """A fingerprint for a cache key, which changes with the processor's settings."""
        processor = self._processor
        settings = {name: value for name, value in vars(processor).items() if isinstance(value, str | int | float)}
        image_processor = processor.image_processor
        classes = type(processor).__name__, type(image_processor).__name__
        return repr((classes, settings, image_processor.to_json_string(), self.template, self._options))

    def __call__(self, prompts: Sequence[str], images: Sequence[Sequence[Any]], where: object) -> ProcessedPrompts:
        """Process some prompts.

        Args:
            prompts: Texts that the chat template has made, with its placeholder for each image.
            images: Each prompt's decoded images.
            where: Their place, for errors.
        """
        is_batch = len(prompts) > 1
        processor = self._padding_processor if is_batch else self._processor
        try:
            outputs = processor(
                text=list(prompts),
                images=list(map(list, images)),
                add_special_tokens=False,
                padding=is_batch,
                return_tensors="pt",
                **copy.deepcopy(self._options),
            )
        except Exception as error:  # Each processor has errors of its own.
            also = f", and {self._key}" if self._options else ""
            raise UsageError(
                f"{where}: the model's processor fails ({summary(error)}). Check that the chat template gives each "
                f"image one placeholder and that the text has no other, and check the images' sizes{also}."
            ) from error
        return self._sort_outputs(dict(outputs))

    @cached_property
    def _padding_processor(self) -> Any:
        """A tokenizer keeps the padding of its last call, so this has one of its own."""
        processor = copy.copy(self._processor)
        tokenizer = copy.deepcopy(processor.tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        processor.tokenizer = tokenizer
        return processor

    def _sort_outputs(self, outputs: dict[str, Any]) -> ProcessedPrompts:
        input_ids = np.asarray(outputs.pop("input_ids"))
        is_real = np.asarray(outputs.pop("attention_mask", np.ones_like(input_ids))) != 0

        def without_padding(array: Any) -> list[Array]:
            return [row[mask] for row, mask in zip(np.asarray(array), is_real, strict=True)]

        by_token = {}
        for name in sorted(outputs.keys() - set(self._processor.image_processor.model_input_names)):
            shape = tuple(getattr(outputs[name], "shape", ()))
            if shape == input_ids.shape:
                by_token[name] = without_padding(outputs.pop(name))
            elif shape[:2] == input_ids.shape:
                raise UsageError(
                    f"This model's tokens attend to its images through {name}, and only models that put an image's "
                    "tokens among the text's can take images here. Use it with text."
                )
        return ProcessedPrompts(without_padding(input_ids), by_token, outputs)
