"""A document's images, as they are kept beside its tokens. They become pixels only when a step needs them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright_layers.generation.images import decode_image, read_image


class Image(NamedTuple):
    """An image that has been checked.

    Attributes:
        digest: A hash of its file's content.
        path: That file, unless the image is embedded in the data.
        stamp: What `file_stamp` gave for it, before it was read.
        content: For an embedded image, the content as any buffer.
    """

    digest: str
    path: str = ""
    stamp: str = ""
    content: Any = b""


class ImagePrompt(NamedTuple):
    """A prompt in a document that has more images than the one before it.

    Attributes:
        text: All of the rendered chat up to its end, with the template's placeholders.
        image_count: How many of the document's images that has.
        start: How many tokens the document has before this turn.
        end: How many it has with this prompt.
        pixel_values: How many numbers the processor makes of those images.
    """

    text: str
    image_count: int
    start: int
    end: int
    pixel_values: int


@dataclass(frozen=True)
class DocumentImages:
    """The images of a document, and the prompts that bring them.

    Attributes:
        where: The place of its example.
        images: The images, in their order.
        prompts: The last has them all.
    """

    where: str
    images: tuple[Image, ...]
    prompts: tuple[ImagePrompt, ...]

    @property
    def digest(self) -> bytes:
        return "".join(image.digest for image in self.images).encode()

    def truncated(self, length: int) -> tuple["DocumentImages | None", int]:
        """What is left of the images within a length, and the length at which no prompt with images is cut."""
        prompts = tuple(prompt for prompt in self.prompts if prompt.end <= length)
        if len(prompts) < len(self.prompts):
            length = min(length, self.prompts[len(prompts)].start)
        if not prompts:
            return None, length
        return replace(self, images=self.images[: prompts[-1].image_count], prompts=prompts), length

    def decode(self) -> list[Any]:
        """Read and decode the images, which must be those that were checked."""
        decoded = []
        for index, image in enumerate(self.images):
            content = read_image(Path(image.path), self.where) if image.path else bytes(image.content)
            name = describe_image(self.where, image.path, index)
            if digest_of(content) != image.digest:
                raise UsageError(f"{name} has changed since this command began. Put it back, or begin a new run.")
            decoded.append(decode_image(content, name))
        return decoded


def describe_image(where: object, path: str, index: int) -> str:
    """The start of an error about an example's image, which has a path unless it is embedded."""
    return f"{where}: the image {path!r}" if path else f"{where}: image {index + 1}"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def file_stamp(path: str) -> str:
    """A fingerprint that changes when a file does. It is empty if the file is gone."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
