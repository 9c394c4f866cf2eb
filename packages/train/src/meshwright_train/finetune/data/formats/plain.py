"""Plain text and Markdown, which is one document of any length."""

from collections.abc import Iterable, Iterator

from meshwright_train.finetune.data.records import Place, Text

# A tokenizer takes a hundred times its text in memory. No token depends on what is a margin away.
PART = 2**16
MARGIN = 2**9


def parts(where: Place, blocks: Iterable[str]) -> Iterator[Text]:
    """Nothing, if it is all white space. A part ends at a space if there is one, which most tokenizers break at."""
    before = rest = ""
    for block in blocks:
        rest = rest + block
        start = 0
        while len(rest) - start > PART + MARGIN:
            space = rest.rfind(" ", start + PART // 2, start + PART)
            end = space if space > 0 else start + PART
            yield Text(where, rest[start:end], before=before, after=rest[end : end + MARGIN])
            before = rest[end - MARGIN : end]
            start = end
        rest = rest[start:]
    if before or rest.strip():
        yield Text(where, rest, before=before)
