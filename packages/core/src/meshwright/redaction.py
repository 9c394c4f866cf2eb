"""Redaction: keeps the passwords and signatures of URLs out of messages and stored files."""

import re
from typing import Any

__all__ = ["redacted"]

_URL = re.compile(r"""[A-Za-z][\w+.-]*://[^\s"'<>]+""")
_USER = re.compile(r"^([\w+.-]+)://([^/?#:@]*)(:[^/?#]*)?@")
_PARAMETER = re.compile(r"([?&;][^=&;#]+)=([^&;#]*)")
_SECRET_NAME = re.compile(r"sig|token|key|secret|pass|credential|auth", re.IGNORECASE)
_LONGEST_HARMLESS = 19
_HIDDEN = "***"


def redacted(text: str) -> str:
    """Replace each secret of the URLs in a text by ***.

    Args:
        text: Any text, such as an error's message.

    >>> redacted("See https://ann:pw@example.org/a.jsonl?download=true&X-Amz-Signature=9f3 and abfs://box@account/b")
    'See https://ann:***@example.org/a.jsonl?download=true&X-Amz-Signature=*** and abfs://box@account/b'
    """
    return _URL.sub(_redact_url, text)


def redacted_values(value: Any) -> Any:
    """Redact every text in some JSON values."""
    if isinstance(value, dict):
        return {key: redacted_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted_values, value))
    return redacted(value) if isinstance(value, str) else value


def _redact_url(match: re.Match[str]) -> str:
    url = _USER.sub(_redact_user, match[0])
    return _PARAMETER.sub(_redact_parameter, url)


def _redact_user(match: re.Match[str]) -> str:
    scheme, name, password = match.groups()
    if password:
        return f"{scheme}://{name}:{_HIDDEN}@"
    return f"{scheme}://{_HIDDEN}@" if scheme.startswith("http") else match[0]  # There a lone name is a token.


def _redact_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_secret = _SECRET_NAME.search(name) or len(value) > _LONGEST_HARMLESS
    return f"{name}={_HIDDEN}" if is_secret else match[0]
