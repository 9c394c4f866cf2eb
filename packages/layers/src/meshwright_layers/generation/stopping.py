"""Ends a stream of text at a stop string."""

from collections.abc import Sequence


class StopStrings:
    """CustomVJP text on up to the first stop string, and holds back what may be the beginning of one.

    >>> stops = StopStrings(["END"])
    >>> [stops.add(text) for text in ("an E", "gg E", "ND!")], stops.is_met
    (['an ', 'Egg ', ''], True)
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.is_met = False

    def add(self, text: str, *, is_last: bool = False) -> str:
        """The text that is now known to belong to the answer."""
        text = self._held + text
        # The string that is complete first wins, so that the answer does not depend on how the text was cut.
        found = [(text.index(string) + len(string), text.index(string)) for string in self._strings if string in text]
        if found:
            self.is_met = True
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(string.startswith(text[at:]) for string in self._strings))
        safe = len(text) if is_last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
