"""Reads the text files that users bring, however their editor saved them."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from meshwright.errors import UsageError

__all__ = ["read_text", "reading", "text_blocks"]

_BLOCK_BYTES = 2**18


def read_text(path: Path) -> str:
    """Read a user's text file, in any encoding that `text_blocks` takes. A failure is a `UsageError`.

    Args:
        path: The file.
    """
    with reading(path), path.open("rb") as file:
        return "".join(text_blocks(file, path))


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """A context that turns an `OSError` into a `UsageError` that names the file.

    Args:
        path: The file that the block reads.
    """
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"The file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}. Name a readable file.") from None


def text_blocks(file: IO[bytes], path: Path | str) -> Iterator[str]:
    """Decode a text file a block at a time, with "\\n" for line ends. It may be in UTF-8, 16 or 32.

    Args:
        file: The file, opened for bytes.
        path: What an error calls it.

    Raises:
        UsageError: It is not text. The message names the line.
    """
    raw = file.read(_BLOCK_BYTES)
    encoding = json.detect_encoding(raw)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    while raw:
        following = file.read(_BLOCK_BYTES)
        try:
            text = decoder.decode(raw, final=not following)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            kind = encoding.removesuffix("-sig").upper()
            raise UsageError(f"{path}, line {line}: this is not {kind} text. Save the file as UTF-8.") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UsageError(f"{path}, line {line}: it has NUL bytes, so it is not text. Save it as UTF-8.")
        if text:
            yield text
        raw = following
        line += text.count("\n")
