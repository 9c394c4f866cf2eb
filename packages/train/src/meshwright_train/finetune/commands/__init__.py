"""The fine-tuning commands. Each imports its heavy parts only when it runs, so that --help is quick."""

import os
import sys


def quieten_libraries() -> None:
    """Set the libraries' environment variables, before they are imported. Only a command may do this."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    _use_all_of_a_gpu()


def _use_all_of_a_gpu() -> None:
    """Batches of changing lengths would fragment PyTorch's memory, and JAX would take only three quarters of it."""
    is_torch_configured = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if sys.platform == "linux" and not is_torch_configured:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
