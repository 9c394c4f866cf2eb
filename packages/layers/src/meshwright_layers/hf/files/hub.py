"""Fetches a model's files from the Hugging Face Hub or a mirror of it, and explains what cannot be fetched."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_layers.options import ModelOptions

# The files to ask for in place of a pattern, where a repository's files cannot be listed.
_USUAL_NAMES = {
    "tokenizer*": ("tokenizer.json", "tokenizer_config.json"),
    "vocab.*": ("vocab.json", "vocab.txt"),
    "*.model": ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
    "chat_template.*": ("chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja": ("additional_chat_templates/tool_use.jinja",),
}
# Beside a tokenizer.json these are only copied into a result, and transformers may not have fetched them.
_OPTIONAL_FILES = (
    *("*.model", "tokenizer.model*", "*.tiktoken", "vocab.*", "merges.txt", "tekken.json", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_NOT_CACHED_ERRORS = errors.LocalEntryNotFoundError, errors.RevisionResolutionError
_log = logging.getLogger("meshwright.layers")


def inside(subfolder: str | None, file: str) -> str:
    """A file's path in a repository."""
    return f"{subfolder}/{file}" if subfolder else file


def fetch_matching(
    name: str, revision: str, patterns: Iterable[str], options: ModelOptions, subfolder: str | None = None
) -> Path:
    """Fetch the files that match, and any code that is trusted. The result is a folder named for the commit."""
    patterns = list(patterns)
    with _explaining_errors(name, revision, options), warnings.catch_warnings(action="ignore"), disable_progress_bars():
        try:
            return _snapshot(name, revision, patterns, options, subfolder)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if not _is_offline(options) and _is_transient(error):
                with suppress(*_NOT_CACHED_ERRORS):
                    offline = options.model_copy(update={"offline": True})
                    folder = _snapshot(name, revision, patterns, offline, subfolder)
                    _log.warning("The Hub is busy or cannot be reached, so %s is taken from the cache.", name)
                    return folder
            raise


def fetch_file(name: str, commit: str, file: str, options: ModelOptions) -> Path | None:
    """The path of one file, or None if the model has no such file."""
    with _explaining_errors(name, commit, options):
        try:
            return Path(hub.hf_hub_download(name, file, revision=commit, **_access(options)))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.RemoteEntryNotFoundError) or _is_bare_404(error.__cause__):
                return None
            raise


def _snapshot(name: str, revision: str, patterns: list[str], options: ModelOptions, subfolder: str | None) -> Path:
    commit = hub.HfApi().resolve_revision(name, revision=revision, **_access(options)).resolved
    if _is_unlisted(name, commit, options):
        _fetch_usual_files(name, commit, patterns, options, subfolder)
    allowed = [*patterns, "*.py"] if options.trust_remote_code else patterns
    # To the Hub's client, a star matches slashes too.
    ignored = [f"*/{pattern}" if pattern.startswith("*") else f"{pattern}/*" for pattern in patterns]
    if _is_offline(options) and _is_cached(name, commit, inside(subfolder, "tokenizer.json"), options):
        ignored += _OPTIONAL_FILES
    allowed = [inside(subfolder, pattern) for pattern in allowed]
    ignored = [inside(subfolder, pattern) for pattern in ignored]
    folder = hub.snapshot_download(
        name, revision=commit, allow_patterns=allowed, ignore_patterns=ignored, **_access(options)
    )
    return Path(str(folder))


def _fetch_usual_files(
    name: str, commit: str, patterns: list[str], options: ModelOptions, subfolder: str | None
) -> None:
    if options.trust_remote_code:
        raise UsageError(
            f"{constants.ENDPOINT} does not list the files of {name}, so its code cannot be found. "
            "Remove model.trust_remote_code, or name a folder."
        )
    for pattern in patterns:
        for file in _USUAL_NAMES.get(pattern, [pattern]):
            if "*" not in file:
                fetch_file(name, commit, inside(subfolder, file), options)


def _is_cached(name: str, commit: str, file: str, options: ModelOptions) -> bool:
    return isinstance(hub.try_to_load_from_cache(name, file, options.cache_dir, commit), str)


def _is_unlisted(name: str, commit: str, options: ModelOptions) -> bool:
    """Some mirrors serve a commit's files but no list of them. `snapshot_download` then returns whatever is cached."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        hub.get_cached_repo_tree(name, revision=commit, cache_dir=options.cache_dir)
        return False
    if _is_offline(options):
        return False
    try:
        entries = hub.HfApi().list_repo_tree(name, recursive=True, revision=commit, token=_access(options)["token"])
        next(iter(entries), None)  # Only this sends the request.
    except Exception as error:  # `snapshot_download` meets any other again, and falls back on the cache or reports it.
        return _is_bare_404(error)
    return False


def _is_bare_404(error: BaseException | None) -> bool:
    """The Hub says what it has not found, which selects a subclass, and a mirror may not."""
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404


def _is_transient(error: Exception) -> bool:
    """Whether the error is about the connection or the server, and says nothing about the model."""
    if not isinstance(error, errors.HfHubHTTPError):
        return True
    return error.response.status_code in (408, 429) or error.response.status_code >= 500


def _is_offline(options: ModelOptions) -> bool:
    return options.offline or constants.HF_HUB_OFFLINE


def _access(options: ModelOptions) -> dict[str, Any]:
    """The arguments that every call of the Hub's client takes."""
    token = options.token and options.token.get_secret_value()
    return {"token": token, "cache_dir": options.cache_dir, "local_files_only": _is_offline(options)}


@contextmanager
def _explaining_errors(name: str, revision: str, options: ModelOptions) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise UsageError(f"{name!r} is neither a folder nor a Hub name of the form owner/model. Check it.") from None
    except (
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        errors.RevisionResolutionError,
    ) as error:
        raise UsageError(_explanation(error, name, revision, options)) from error


def _explanation(error: Exception, name: str, revision: str, options: ModelOptions) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    if isinstance(cause, errors.GatedRepoError):
        return f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"The model {name} has no revision {revision!r}. Check model.revision."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return (
            f"{name} is no folder, and no model that the Hub will give. "
            f"Check the name; if it is private or gated, {log_in}."
        )
    if _is_offline(options):
        return (
            f"{name} is not wholly in the cache, and offline mode is on. "
            "Run once without model.offline and HF_HUB_OFFLINE."
        )
    reason = summary(error.__cause__ or error)
    return (
        f"{name} is not in the cache, and the Hub cannot be reached ({reason}). Check the connection, or name a folder."
    )
