"""Tokenizes the prompts of a chat that has images, through the model's processor, and checks the images."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_layers.generation.images import ImageProcessing, decode_image, read_image
from meshwright_train.finetune.data.chat_images import PLACEHOLDER
from meshwright_train.finetune.data.chat_tokens import TokenRun
from meshwright_train.finetune.data.chats import Turn
from meshwright_train.finetune.data.document_images import (
    DocumentImages,
    Image,
    ImagePrompt,
    describe_image,
    digest_of,
    file_stamp,
)
from meshwright_train.finetune.data.records import Chat


class ImagesFoundError(UsageError):
    """An example has images, and the encoder has no processor. Its one argument is the example's place."""


class ImageEncoder:
    """What an `Encoder` needs for images.

    Args:
        processing: The model's processor.
        config: The model's config, which says what token it replaces by an image's features.
    """

    def __init__(self, processing: ImageProcessing, config: Any) -> None:
        self.processing = processing
        self.image_token: int | None = getattr(config, "image_token_id", None)

    def refuse_placeholder(self, chat: Chat) -> None:
        """In data that have images, a chat with a placeholder and no image has most likely lost it."""
        questions = (message["content"] for message in chat.messages if message["role"] != "assistant")
        if not chat.images and any(PLACEHOLDER in question for question in questions):
            raise UsageError(
                f"{chat.where}: it has the placeholder {PLACEHOLDER}, and no image. Add it, or remove that."
            )

    def refuse_stray_token(self, where: object, tokens: Array, images: DocumentImages | None) -> None:
        """The model would look for features to put in the place of such a token."""
        without_images = tokens if images is None else tokens[images.prompts[-1].end :]
        if self.image_token is not None and self.image_token in without_images:
            raise UsageError(
                f"{where}: its text has the token that this model keeps for images, and no image there. Remove it."
            )


class ChatImages:
    """The images of one chat, which are decoded once for all its turns."""

    def __init__(self, encoder: ImageEncoder, chat: Chat) -> None:
        self._encoder = encoder
        self._chat = chat

    def tokenize_prompt(self, turn: Turn) -> tuple[Array, int]:
        """The tokens of a turn's prompt, and how many numbers the processor makes of its images."""
        where = self._chat.where
        decoded = [decoded for _, decoded in self._images[: turn.image_count]]
        processed = self._encoder.processing([turn.prompt], [decoded], where)
        (ids,) = processed.input_ids
        image_token = self._encoder.image_token
        if image_token is not None and np.count_nonzero(ids == image_token) < len(decoded):
            raise UsageError(
                f"{where}: the chat template drops an image, so the model would not see it. Set data.chat_template "
                "to one that renders the parts of a message's content."
            )
        pixel_values = sum(math.prod(getattr(value, "shape", ())) for value in processed.pixels.values())
        return ids.astype(np.int32), pixel_values

    def of_document(self, runs: list[TokenRun]) -> DocumentImages | None:
        """The images that a document has, from its runs."""
        prompts = []
        start = 0
        for run in runs:
            end = start + len(run.ids)
            if run.turn is not None:
                prompts.append(ImagePrompt(run.turn.prompt, run.turn.image_count, start, end, run.pixel_values))
            start = end
        if not prompts:
            return None
        images = tuple(image for image, _ in self._images[: prompts[-1].image_count])
        return DocumentImages(str(self._chat.where), images, tuple(prompts))

    @cached_property
    def _images(self) -> list[tuple[Image, Any]]:
        return [self._check(index, source) for index, source in enumerate(self._chat.images)]

    def _check(self, index: int, source: Path | bytes) -> tuple[Image, Any]:
        where = self._chat.where
        if isinstance(source, bytes):
            content = source
            image = Image(digest_of(content), content=content)
        else:
            path = str(source.absolute())
            stamp = file_stamp(path)
            content = read_image(source, where)
            image = Image(digest_of(content), path, stamp)
        return image, decode_image(content, describe_image(where, image.path, index))
