"""Plain text and Markdown. A file is one document of any length, which is tokenized in overlapping chunks."""

from collections.abc import Iterable, Iterator

from meshwright_train.finetune.data.records import Place, Text

#: The most characters in a chunk. A tokenizer takes a hundred times its text in memory.
CHUNK_LENGTH = 2**16
#: The characters of context on each side of a chunk. No token depends on what is further away.
MARGIN_LENGTH = 2**9


def chunks(where: Place, blocks: Iterable[str]) -> Iterator[Text]:
    """Split a text into chunks. Each ends at a space if there is one, which is where most tokenizers break.

    Args:
        where: The text's place.
        blocks: The text, in blocks of any size. If it is all white space, there are no chunks.
    """
    margin_before = ""
    buffer = ""
    for block in blocks:
        buffer += block
        start = 0
        while len(buffer) - start > CHUNK_LENGTH + MARGIN_LENGTH:
            space = buffer.rfind(" ", start + CHUNK_LENGTH // 2, start + CHUNK_LENGTH)
            end = space if space > 0 else start + CHUNK_LENGTH
            margin_after = buffer[end : end + MARGIN_LENGTH]
            yield Text(where, buffer[start:end], margin_before=margin_before, margin_after=margin_after)
            margin_before = buffer[end - MARGIN_LENGTH : end]
            start = end
        buffer = buffer[start:]
    if margin_before or buffer.strip():
        yield Text(where, buffer, margin_before=margin_before)
