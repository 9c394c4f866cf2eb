"""Lets one process tokenize for all that share its disk. The others wait on a file lock, not in a collective."""

import atexit
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from meshwright import MeshwrightError
from meshwright.world import detect
from meshwright_train.data.documents import Document, Tokenized


def once(key: str, make: Callable[[], Tokenized]) -> Tokenized:
    """What `make` gives, in whichever process comes first. `key` must change with anything that it depends on."""
    if (world := detect()) is None or world.size == 1:
        return make()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshwright"
    folder = Path(world.rendezvous).parent if world.rendezvous else cache
    path = folder / f"tokens-{hashlib.sha256(f'{world.address}:{world.port}:{key}'.encode()).hexdigest()[:32]}.npz"
    lock, partial = path.with_suffix(".lock"), path.with_suffix(".partial.npz")
    for file in (path, lock, partial):
        atexit.register(file.unlink, missing_ok=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if not path.exists():
                _save(partial, tokenized := make())
                partial.replace(path)
                return tokenized
        return _load(path)
    except OSError as error:
        raise MeshwrightError(
            f"The tokens cannot be shared in {folder} ({error}). Set XDG_CACHE_HOME to a folder with room."
        ) from error


def _save(path: Path, tokenized: Tokenized) -> None:
    documents = [*tokenized.documents, Document(np.zeros(0, np.int32), np.zeros(0, bool))]
    np.savez(
        path,
        tokens=np.concatenate([document.tokens for document in documents]),
        trained=np.concatenate([document.trained for document in documents]),
        ends=np.cumsum([len(document.tokens) for document in tokenized.documents], dtype=np.int64),
        cut=np.array(tokenized.cut, str),
        dropped=np.array(tokenized.dropped, str),
        records=tokenized.records,
    )


def _load(path: Path) -> Tokenized:
    with np.load(path, allow_pickle=False) as file:
        tokens, trained = (np.split(file[name], file["ends"])[:-1] for name in ("tokens", "trained"))
        return Tokenized(
            list(map(Document, tokens, trained)), file["cut"].tolist(), file["dropped"].tolist(), int(file["records"])
        )
