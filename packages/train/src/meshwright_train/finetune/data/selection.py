"""Tells which of the files in a folder or a glob are data, and to which split each belongs."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from meshwright_train.finetune.data.files import DataFile

#: The split that a file belongs to.
Split = Literal["train", "validation", "test"]

#: The file of an online run that has a few samples of each step.
ROLLOUTS_FILE = "rollouts.jsonl"
#: What a run writes into its folder.
RUN_FILES = (
    *("plan.json", "run.json", "log.jsonl", ROLLOUTS_FILE, "reference.safetensors"),
    *("model", "checkpoints", "starting-model"),
)
_SPLIT_BY_NAME: dict[str, Split] = {
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Shards' numbers, and what follows them in a dataset of the Hub.
_SHARD_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+(-[0-9a-f]+)?)?$")
# A folder with one of these files, and with weights, is a model, an adapter or a checkpoint.
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "manifest.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")


def split_of(file: DataFile, root: PurePath) -> Split:
    """A file's split, by the last word of its name, or the name of a folder between `root` and it.

    So `gsm8k_test.jsonl`, `test-00000-of-00002.parquet` and `test/a.csv` are tests, and `test_results.txt` is not.

    Args:
        file: The file.
        root: The source's folder.
    """
    path = PurePath(file.name)
    stem = path.name.lower().removesuffix(".gz").removesuffix(file.suffix)
    stem = re.sub("h(e|o)ld[-_ ]out", r"h\1ldout", stem)
    stem = _SHARD_NUMBER.sub("", stem)
    last_word = re.split(r"[-_. ]", stem)[-1]
    folders = path.parent.relative_to(root).parts if path.parent.is_relative_to(root) else ()
    folder_names = [re.sub("[-_ ]", "", folder.lower()) for folder in folders]
    return next((_SPLIT_BY_NAME[name] for name in (last_word, *folder_names) if name in _SPLIT_BY_NAME), "train")


def without_outputs(files: Sequence[DataFile], root: PurePath) -> list[DataFile]:
    """Leave out the files of runs, checkpoints and models.

    Args:
        files: All the files of a source.
        root: The source's folder. If it is itself a run's folder, the files that the run did not write stay.
    """
    paths = {PurePath(file.name) for file in files}
    folders_with_weights = {path.parent for path in paths if path.suffix in _WEIGHT_SUFFIXES}
    outputs: set[PurePath] = set()
    for path in paths:
        is_run = path.name == "run.json" and path.with_name("plan.json") in paths
        is_model = path.name in _MODEL_CONFIGS and path.parent in folders_with_weights
        if is_run and path.parent == root:
            outputs.update(root / name for name in RUN_FILES)
            outputs.update(
                other for other in paths if other.parent == root and other.stem in ("log.jsonl", ROLLOUTS_FILE)
            )
        elif is_run or is_model:
            outputs.add(path.parent)
    outputs.discard(root)

    def is_output(path: PurePath) -> bool:
        return not outputs.isdisjoint((path, *path.parents))

    return [file for file in files if not is_output(PurePath(file.name))]
