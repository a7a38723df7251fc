"""Python stacks for a Kineto trace's allocations, from the calls that were open at the time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from pytest_gpumem.readers.records import MAX_STACK_DEPTH
from pytest_gpumem.trace import Frame, MemoryLog, Stack, Thread

Call = tuple[float, float, str]
"""Start, end and `file(line): function`. In 2021 an operator had its whole stack, joined by semicolons."""

_FRAME = re.compile(r"(.{1,1000}?)\(([0-9]{1,9})\): (.*)")
_SITE = re.compile(r"([^:]*)::(.*), line ([0-9]{1,9})")


def add_stacks(log: MemoryLog, calls: Mapping[Thread, list[Call]]) -> None:
    if not calls or log.times is None or log.threads is None:
        return
    allocations: dict[Thread, list[int]] = defaultdict(list)
    for index, thread in enumerate(log.threads):
        if log.sizes[index] > 0:
            allocations[thread].append(index)
    stacks: list[Stack] = [()] * len(log.sizes)
    frames_of = cache(_parse_frames)

    @cache
    def stack_of(texts: tuple[str, ...]) -> Stack:
        if texts and ";" in texts[-1]:
            return frames_of(texts[-1])
        return tuple(frame for text in reversed(texts) for frame in frames_of(text))[:MAX_STACK_DEPTH]

    for thread, indexes in allocations.items():
        # Outermost last, so that it is the first to be opened.
        coming = sorted(calls.get(thread, ()), key=lambda call: (-call[0], call[1]))
        ends: list[float] = []
        texts: list[str] = []
        for index in indexes:
            now = log.times[index]
            while ends and ends[-1] < now:
                del ends[-1], texts[-1]
            while coming and coming[-1][0] <= now:
                _, end, text = coming.pop()
                if end >= now:
                    ends.append(end)
                    texts.append(text)
            stacks[index] = stack_of(tuple(texts[-MAX_STACK_DEPTH:]))
    log.stacks = stacks


def site_stack(site: str | None) -> Stack:
    """Our own timelines keep one frame of each stack, as `file::function, line 7`."""
    match = _SITE.fullmatch(site or "")
    return (Frame(match[1], int(match[3]), match[2]),) if match else ()


def _parse_frames(text: str) -> Stack:
    matches = map(_FRAME.fullmatch, text.split(";", MAX_STACK_DEPTH)[:MAX_STACK_DEPTH])
    return tuple(Frame(match[1], int(match[2]), match[3]) for match in matches if match)
