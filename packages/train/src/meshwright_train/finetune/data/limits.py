"""How large a row may be. Beyond that it is most likely a broken file, which must not exhaust the memory or the day."""

from typing import Any

from meshwright import UsageError

CHARACTERS = 2**24
DEPTH = 64
MESSAGES = 2000


def too_long(where: object) -> UsageError:
    return UsageError(
        f"{where}: this row has more than {CHARACTERS:,} characters. Look for a quote or a bracket that is not "
        "closed, or split the row. A long text can be a .txt file, which has no limit."
    )


def too_deep(where: object) -> UsageError:
    return UsageError(f"{where}: this row is nested more than {DEPTH} deep. Flatten it, or remove it.")


def check_depth(value: Any, where: object) -> None:
    level = [value]
    for _ in range(DEPTH + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(where)
