"""What the benchmarks need: the libraries of their baselines, and a text."""

from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.files.text import read_text
from meshwright.installing import require


def require_baselines(*modules: str) -> None:
    """Raise an error that says how to install these modules, if any is missing."""
    require(*modules, extras="bench", what="The comparison")


def format_versions(versions: dict[str, str]) -> str:
    """The libraries' versions as one line of a report."""
    return ", ".join(f"{library} {version}" for library, version in versions.items())


def sample_text(path: Path | None) -> str:
    """A file of plain text, or else Python's own help texts."""
    from pydoc_data.topics import topics

    return read_text(path) if path else "\n".join(topics[name] for name in sorted(topics))


def read_tokens(tokenizer: Any, path: Path | None, *, at_least: int) -> list[int]:
    """The tokens of `sample_text`, of which there must be `at_least` so many."""
    tokens: list[int] = tokenizer(sample_text(path), verbose=False)["input_ids"]
    if len(tokens) < at_least:
        raise UsageError(f"The text has {len(tokens)} tokens, fewer than {at_least}. Give a longer one with --data.")
    return tokens
