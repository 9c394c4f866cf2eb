"""Size limits of an example. A larger one most likely comes from a broken file, and must not exhaust memory or time."""

from typing import Any

from meshwright import UsageError

#: The most characters in an example.
MAX_CHARACTERS = 2**24
#: The deepest nesting of lists and objects.
MAX_DEPTH = 64
#: The most messages in a chat.
MAX_MESSAGES = 2000


def too_long_error(where: object) -> UsageError:
    return UsageError(
        f"{where}: this row has more than {MAX_CHARACTERS:,} characters. Look for a quote or a bracket that is not "
        "closed, or split the row. A long text can be a .txt file, which has no limit."
    )


def too_deep_error(where: object) -> UsageError:
    return UsageError(f"{where}: this row is nested more than {MAX_DEPTH} deep. Flatten it, or remove it.")


def check_depth(value: Any, where: object) -> None:
    """Refuse a JSON value that is nested too deep.

    Args:
        value: The value.
        where: Its place, for the error.
    """
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep_error(where)
