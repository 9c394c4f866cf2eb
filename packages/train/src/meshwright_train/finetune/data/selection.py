"""Which of the files that a folder or a glob holds are its data."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from meshwright_train.finetune.data.files import DataFile

Split = Literal["train", "validation", "test"]

#: What a run writes into its folder.
RUN_FILES = ("plan.json", "run.json", "log.jsonl", "model", "checkpoints")
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Shards' numbers, and what follows them in a data set of the Hub.
_NUMBERING = re.compile(r"[-_. ]?\d+(-of-\d+(-[0-9a-f]+)?)?$")
_WEIGHTS = (".safetensors", ".bin", ".gguf")


def split_of(file: DataFile, root: PurePath) -> Split:
    """By the last word of its name, or the name of a folder between `root` and it.

    So `gsm8k_test.jsonl`, `test-00000-of-00002.parquet` and `test/a.csv` are tests, and `test_results.txt` is not.
    """
    path = PurePath(file.name)
    stem = path.name.lower().removesuffix(".gz").removesuffix(file.suffix)
    stem = _NUMBERING.sub("", re.sub("h(e|o)ld[-_ ]out", r"h\1ldout", stem))
    folders = path.parent.relative_to(root).parts if path.parent.is_relative_to(root) else ()
    names = [re.split(r"[-_. ]", stem)[-1], *(re.sub("[-_ ]", "", folder.lower()) for folder in folders)]
    return next((_SPLITS[name] for name in names if name in _SPLITS), "train")


def without_results(files: Sequence[DataFile], root: PurePath) -> list[DataFile]:
    """Without those of runs, checkpoints and models. If `root` is itself a run's folder, its other files stay."""
    paths = {PurePath(file.name) for file in files}
    with_weights = {path.parent for path in paths if path.suffix in _WEIGHTS}
    results = set()
    for path in paths:
        is_run = path.name == "run.json" and path.with_name("plan.json") in paths
        if is_run and path.parent == root:
            results |= {root / name for name in RUN_FILES}
            results |= {it for it in paths if it.parent == root and it.stem == "log.jsonl"}
        elif is_run or (
            path.name in ("config.json", "adapter_config.json", "manifest.json") and path.parent in with_weights
        ):
            results.add(path.parent)
    results.discard(root)
    return [file for file in files if results.isdisjoint((path := PurePath(file.name), *path.parents))]
