"""The one error that users see."""

from collections.abc import Iterable
from difflib import get_close_matches

_KEPT_AT_EACH_END = 400


class GpumemError(Exception):
    """Bad input or usage. The message names the cause and the remedy, and needs no traceback."""

    def __str__(self) -> str:
        """A message can quote input of any length. The cause is at its start, and the remedy at its end."""
        text = super().__str__()
        if len(text) <= 2 * _KEPT_AT_EACH_END + 3:
            return text
        return f"{text[:_KEPT_AT_EACH_END]}...{text[-_KEPT_AT_EACH_END:]}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that gives the right spelling of `word`, or else all the choices."""
    known = list(choices)
    close = get_close_matches(word[:100].lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
