"""Stop strings: ends a stream of text at the first one."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the beginning of one.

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
        matches = []
        for string in self._strings:
            start = text.find(string)
            if start >= 0:
                matches.append((start + len(string), start))
        if matches:
            self.is_met = True
            _, start = min(matches)
            return text[:start]
        safe = len(text) if is_last else self._partial_match(text)
        self._held = text[safe:]
        return text[:safe]

    def _partial_match(self, text: str) -> int:
        """Where the longest ending begins that may still become a stop string. Without one, the text's length."""
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                return start
        return len(text)
