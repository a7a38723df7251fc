"""The one error that users see, and words for messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Begin an error's message with where the bad input came from."""
    try:
        yield
    except GpumemError as error:
        raise GpumemError(f"{subject}: {error}") from None


def first_few(names: Sequence[str], most: int = 1) -> str:
    """As "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that gives the right spelling of `word`, or else all the choices."""
    known = list(choices)
    close = get_close_matches(word[:100].lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
