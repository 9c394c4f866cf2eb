"""Keeps the images of a corpus's documents in its cache entry: the paths of files, and embedded files as they are.

Parquet and JSON cannot be read a row at a time in a shuffled order, so what they embed is copied, still compressed.
"""

import hashlib
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from meshwright_train.finetune.data import cache
from meshwright_train.finetune.data.document_images import DocumentImages, Image, ImagePrompt, file_stamp

# For a document that has images: its first token's index in the corpus, and where its line of JSON is.
_INDEX = np.dtype([("start", "<i8"), ("offset", "<i8"), ("size", "<i8")])
_FILES = ("image_index", "image_lines", "image_contents", "image_paths")


class ImageWriter(ExitStack):
    """Appends documents' images to a cache entry, in the documents' order. It is a context manager."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._stamps = hashlib.sha256()
        self._offset_by_digest: dict[str, int] = {}
        self._count = 0
        self._most_pixel_values = 0

    def __enter__(self) -> Self:
        files = (self.enter_context((self._folder / name).open("wb")) for name in _FILES)
        self._index, self._lines, self._contents, self._paths = files
        return self

    def add(self, start: int, document: DocumentImages) -> None:
        """Add the images of the document whose first token has the index `start` in the corpus."""
        images = [self._store(image) for image in document.images]
        line = json.dumps([document.where, images, document.prompts]).encode()
        self._index.write(np.array((start, self._lines.tell(), len(line)), _INDEX).tobytes())
        self._lines.write(line + b"\n")
        self._count += len(images)
        self._most_pixel_values = max(self._most_pixel_values, document.prompts[-1].pixel_values)

    def metadata(self) -> dict[str, Any]:
        return {"count": self._count, "most_pixel_values": self._most_pixel_values, "stamps": self._stamps.hexdigest()}

    def _store(self, image: Image) -> tuple[str, str, int, int]:
        """Its digest and path, and the offset and size of its content."""
        if image.path:
            self._paths.write(json.dumps(image.path).encode() + b"\n")
            self._stamps.update(f"{image.stamp}\n".encode())
            return image.digest, image.path, 0, 0
        if image.digest not in self._offset_by_digest:
            self._offset_by_digest[image.digest] = self._contents.tell()
            self._contents.write(image.content)
        return image.digest, "", self._offset_by_digest[image.digest], len(image.content)


class ImageStore:
    """Reads what an `ImageWriter` wrote.

    Attributes:
        count: How many images the documents have in all.
        most_pixel_values: The most numbers that the processor makes of one document's images.
    """

    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        self.count: int = metadata["count"]
        self.most_pixel_values: int = metadata["most_pixel_values"]
        self._index = cache.MappedArray(folder / "image_index", _INDEX)
        self._lines = cache.MappedArray(folder / "image_lines", np.uint8)
        self._contents = cache.MappedArray(folder / "image_contents", np.uint8)
        self._starts = np.array(self._index.array["start"])

    def find(self, start: int) -> DocumentImages | None:
        """The images of the document whose first token has the index `start` in the corpus, if it has any."""
        number = int(np.searchsorted(self._starts, start))
        if number == len(self._starts) or self._starts[number] != start:
            return None
        _, line_offset, line_size = self._index.array[number].tolist()
        where, stored, prompts = json.loads(self._lines.array[line_offset : line_offset + line_size].tobytes())
        images = tuple(
            Image(digest, path, content=self._contents.array[offset : offset + size])
            for digest, path, offset, size in stored
        )
        return DocumentImages(where, images, tuple(ImagePrompt(*prompt) for prompt in prompts))

    def release(self) -> None:
        for file in (self._index, self._lines, self._contents):
            file.release()


def files_are_unchanged(folder: Path, metadata: cache.Metadata) -> bool:
    """Whether the image files that a corpus's entry names are as they were when it was made."""
    if "images" not in metadata:
        return True
    stamps = hashlib.sha256()
    with (folder / "image_paths").open("rb") as paths:
        for line in paths:
            stamps.update(f"{file_stamp(json.loads(line))}\n".encode())
    return bool(stamps.hexdigest() == metadata["images"]["stamps"])
