"""The fine-tuning commands. Each imports its heavy parts only when it runs, so that --help is quick."""

import os


def quieten_libraries() -> None:
    """Settings that only a command may make, before the libraries that read them are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
