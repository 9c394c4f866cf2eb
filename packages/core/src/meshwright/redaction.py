"""Keeps the passwords and signatures of URLs out of messages and stored files."""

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
    """The text, with *** for each secret of the URLs in it.

    >>> redacted("See https://ann:pw@example.org/a.jsonl?download=true&X-Amz-Signature=9f3 and abfs://box@account/b")
    'See https://ann:***@example.org/a.jsonl?download=true&X-Amz-Signature=*** and abfs://box@account/b'
    """
    return _URL.sub(lambda url: _PARAMETER.sub(_parameter, _USER.sub(_user, url[0])), text)


def redacted_values(value: Any) -> Any:
    """The same for every text in some JSON values."""
    if isinstance(value, dict):
        return {key: redacted_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted_values, value))
    return redacted(value) if isinstance(value, str) else value


def _user(found: re.Match[str]) -> str:
    scheme, name, password = found.groups()
    if password:
        return f"{scheme}://{name}:{_HIDDEN}@"
    return f"{scheme}://{_HIDDEN}@" if scheme.startswith("http") else found[0]  # There a lone name is a token.


def _parameter(found: re.Match[str]) -> str:
    name, value = found.groups()
    return f"{name}={_HIDDEN}" if _SECRET_NAME.search(name) or len(value) > _LONGEST_HARMLESS else found[0]
