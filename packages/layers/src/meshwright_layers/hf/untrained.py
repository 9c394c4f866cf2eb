"""Finds untrained tokens, whose embeddings a model never learnt, from a few rows of its weights."""

from collections.abc import Collection, Sequence

import numpy as np

from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.stored_model import StoredModel

_SAMPLE_ROWS = 64
_MAX_RESERVED_ROWS = 256
# As a share of a usual row's distance from the mean. In SmolLM2-135M, <|im_end|> is 0.02 from an unused token's row. In
# its Instruct version that is 0.2, and the rows of ordinary tokens are 0.4 or more apart.
_NEAR = 0.07


def untrained_tokens(stored: StoredModel, tokens: Sequence[int]) -> tuple[int, ...]:
    """Those of the tokens whose rows, in the embeddings or in the head, the base never trained.

    A row at its random initial values cannot be told from a trained one. So a token that was added to the tokenizer
    counts as untrained unless the base stops at it.
    """
    description = stored.description
    added = set(description.tokenizer.added_tokens_decoder)
    untrained = set(description.new_ids) | (added - set(description.base_stop_tokens))
    pieces = stored.blueprint.map_files(stored.files.shapes).by_live
    tables = [piece.name for path in stored.blueprint.by_token for piece in pieces.get(f"{path}.weight", ())]
    for table in tables:
        rows = stored.files.shapes[table][0]
        untrained |= {token for token in tokens if token >= rows}
        if doubtful := [token for token in tokens if token not in untrained]:
            reserved = {*added, *range(len(description.tokenizer), rows)}
            untrained |= _blank_rows(stored.files, table, doubtful, reserved)
    return tuple(token for token in tokens if token in untrained)


def _blank_rows(files: TensorFiles, table: str, tokens: Sequence[int], reserved: Collection[int]) -> set[int]:
    """The tokens whose rows in a table are all but zero, the mean row, or the row of another reserved token.

    Weight decay shrinks a row that is never used, and in a head all such rows get the same gradient.

    Args:
        files: A checkpoint.
        table: The name of its embeddings or its head.
        tokens: The ids to judge, each within the table.
        reserved: The ids that no ordinary text has.
    """
    vocab, width = files.shapes[table]

    def read_rows(ids: Sequence[int]) -> Array:
        rows = [files.read(table, (slice(token, token + 1), slice(0, width)))[0] for token in ids]
        return np.array(rows, np.float32).reshape(len(ids), width)

    sample = read_rows(np.linspace(0, vocab - 1, _SAMPLE_ROWS).astype(int).tolist())
    mean = sample.mean(0)
    threshold = _NEAR * np.median(np.linalg.norm(sample - mean, axis=1))
    reserved_ids = sorted(token for token in reserved if token < vocab)
    stride = 1 + len(reserved_ids) // _MAX_RESERVED_ROWS
    reserved_ids = reserved_ids[::stride]
    reserved_rows = read_rows(reserved_ids)
    blank = set()
    for token, row in zip(tokens, read_rows(tokens), strict=True):
        other_reserved_rows = reserved_rows[np.not_equal(reserved_ids, token)]
        blank_like = np.vstack([np.zeros(width), mean, other_reserved_rows])
        if np.linalg.norm(blank_like - row, axis=1).min() <= threshold:
            blank.add(token)
    return blank
