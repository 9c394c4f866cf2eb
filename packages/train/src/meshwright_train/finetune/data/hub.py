"""Datasets of the Hugging Face Hub, which the optional library `datasets` fetches."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.errors import summary
from meshwright.installing import require
from meshwright_train.finetune.data import files
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.records import Example


class HubDataset:
    """One split of a Hub dataset, which is downloaded if need be.

    Args:
        source: A source whose path is `hf://datasets/OWNER/NAME`.

    Attributes:
        files: Its files in the library's cache, which change with the content.
    """

    def __init__(self, source: Source) -> None:
        require("datasets", what=str(source.path))
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets

        self._name = str(source.path)
        try:
            self._dataset: Any = datasets.load_dataset(
                source.hub_name,
                source.subset,
                split=source.split or "train",
                revision=source.revision,
                keep_in_memory=False,
            )
        except (FileNotFoundError, ValueError) as error:
            raise UsageError(
                f"{source.path} cannot be loaded ({summary(error)}). Check its name, and the source's subset, split "
                "and revision. For a gated data set, set HF_TOKEN."
            ) from error
        except Exception as error:  # It passes on those of its readers and of the network.
            raise MeshwrightError(f"{source.path} cannot be loaded ({summary(error)}). Try again.") from error
        paths = [Path(cache_file["filename"]) for cache_file in self._dataset.cache_files]
        self.files = [file for path in paths for file in files.find(path)]

    def examples(self) -> Iterator[Example]:
        from meshwright_train.finetune.data.formats import columnar

        batches = self._dataset.with_format("arrow").iter(columnar.EXAMPLES_PER_BATCH)
        return columnar.examples_of(self._name, batches)
