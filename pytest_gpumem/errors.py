"""The one error that users see."""

import difflib
from collections.abc import Iterable


class GpumemError(Exception):
    """Bad input or usage. The message names the cause and the remedy, and needs no traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that gives the right spelling of `word`, or else all the choices."""
    known = list(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
