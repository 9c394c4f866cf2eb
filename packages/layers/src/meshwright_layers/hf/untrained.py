"""Tells which tokens' rows a model never trained, from a few of its rows."""

from collections.abc import Collection, Sequence

import numpy as np

from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles

_SAMPLES = 64
_MOST_PEERS = 256
# Of a usual row's distance from the mean. In SmolLM2-135M, <|im_end|> is 0.02 from an unused token's row. In its
# Instruct version that is 0.2, and the rows of ordinary tokens are 0.4 or more apart.
_NEAR = 0.07


def blank_rows(files: TensorFiles, name: str, tokens: Sequence[int], reserved: Collection[int]) -> set[int]:
    """The tokens whose rows in a table are all but zero, the mean row, or the row of another reserved token.

    Weight decay shrinks a row that is never used, and in a head all such rows get the same gradient.

    Args:
        files: a checkpoint.
        name: its embeddings or its head.
        tokens: the ids to judge, each within the table.
        reserved: the ids that no ordinary text has.
    """
    vocab, width = files.shapes[name]

    def read(ids: Sequence[int]) -> Array:
        rows = [files.read(name, (slice(at, at + 1), slice(0, width)))[0] for at in ids]
        return np.array(rows, np.float32).reshape(len(ids), width)

    usual = read(np.linspace(0, vocab - 1, _SAMPLES).astype(int).tolist())
    mean = usual.mean(0)
    near = _NEAR * np.median(np.linalg.norm(usual - mean, axis=1))
    peers = sorted(at for at in reserved if at < vocab)
    peers = peers[:: 1 + len(peers) // _MOST_PEERS]
    peer_rows = read(peers)
    found = set()
    for token, row in zip(tokens, read(tokens), strict=True):
        blanks = np.vstack([np.zeros(width), mean, peer_rows[np.not_equal(peers, token)]])
        if np.linalg.norm(blanks - row, axis=1).min() <= near:
            found.add(token)
    return found
