"""Tokenizes a prompt that has images, and prepares the model's arguments for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright import UsageError
from meshwright_layers.generation.images import (
    ImageProcessing,
    decode_image,
    image_of_part,
    is_image_part,
    locate_image,
    read_image,
)
from meshwright_layers.generation.texts import is_chat, render_chat
from meshwright_layers.hf.prompting import Prompting
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained


def encode_with_images(
    pretrained: "Pretrained",
    prompt: Any,
    given: Sequence[Any],
    options: GenerateOptions,
    template: str | None,
    where: str,
) -> tuple[list[int], dict[str, Any]]:
    """A prompt's token ids, and the other arguments of the model's first call. It gives the model its vision tower.

    Args:
        pretrained: The model.
        prompt: A text or a chat.
        given: The decoded images that come beside it.
        options: The settings of this generation.
        template: A chat template to use in place of the model's.
        where: The prompt's name, for errors.
    """
    if options.chat is False:
        raise UsageError("It is the chat template that places an image. Remove generate.chat = false, or --no-chat.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not is_chat(messages):
        raise UsageError(f"{where} has images, so it must be a text or a list of messages with a role each.")
    messages, images = _with_placeholders(messages, given, where)
    pretrained.use_images()
    tuned = pretrained.prompting or Prompting()
    image_options = tuned.image_options if options.image_options is None else options.image_options
    processing = ImageProcessing(pretrained.processor, image_options, "generate.image_options")
    template = template or processing.template
    if not (template or pretrained.tokenizer.chat_template):
        raise UsageError(
            "It is the chat template that places an image, and this model has none. Set data.chat_template."
        )
    text = render_chat(pretrained.tokenizer, messages, options, template, tuned)
    processed = processing([text], [images], where)
    by_token = {name: values[None] for name, (values,) in processed.by_token.items()}
    return processed.input_ids[0].tolist(), processed.pixels | by_token


def open_image(value: Any, where: str) -> Any:
    """Decode a path, a `data:` URL, bytes, or an image of Pillow's."""
    if hasattr(value, "getexif"):
        return decode_image(value, f"{where}: an image")
    source = locate_image(value, Path(), where)
    name = f"the image {str(source)!r}" if isinstance(source, Path) else "an image"
    return decode_image(read_image(source, where), f"{where}: {name}")


def has_image_parts(prompt: Any) -> bool:
    """Whether a prompt of any kind is a chat that has images, or their placeholders."""
    if not isinstance(prompt, Sequence) or isinstance(prompt, str):
        return False
    return any(_is_image(part) for message in prompt if isinstance(message, Mapping) for part in _parts(message))


def _with_placeholders(
    messages: Sequence[Mapping[str, Any]], given: Sequence[Any], where: str
) -> tuple[list[dict[str, Any]], list[Any]]:
    """A copy of the messages with a placeholder for each image, and the decoded images in that order.

    Args:
        messages: A chat. Its image parts hold an image each, or else take the next of those that are `given`.
        given: Decoded images. If the chat has no image part, they go before the user's first words.
        where: The prompt's name, for errors.
    """
    copies = [dict(message) for message in messages]
    if not has_image_parts(copies):
        question = next((message for message in copies if message["role"] == "user"), None)
        if question is None:
            raise UsageError(f"{where} has no message of the user's to put the images in. Add one.")
        words = _parts(question) or [{"type": "text", "text": question.get("content") or ""}]
        question["content"] = [*({"type": "image"} for _ in given), *words]

    held = [image_of_part(part) for message in copies for part in _parts(message) if _is_image(part)]
    placeholder_count = sum(value is None for value in held)
    if placeholder_count != len(given):
        raise UsageError(
            f"{where} has {placeholder_count} placeholder(s) for images, and {len(given)} are given. Give one for each."
        )
    for message in copies:
        if parts := _parts(message):
            message["content"] = [{"type": "image"} if _is_image(part) else part for part in parts]
    remaining = iter(given)
    return copies, [next(remaining) if value is None else open_image(value, where) for value in held]


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    return list(content) if isinstance(content, list | tuple) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and is_image_part(part)
