"""The fine-tuning commands. Each imports its heavy parts only when it runs, so that --help is quick."""

import os
import sys


def quieten_libraries() -> None:
    """Settings that only a command may make, before the libraries that read them are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    _use_all_of_a_gpu()


def _use_all_of_a_gpu() -> None:
    """Rows of changing lengths would fragment PyTorch's memory, and JAX would take only three quarters of the card."""
    if sys.platform == "linux" and not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
