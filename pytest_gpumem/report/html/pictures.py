"""Pictures as a page carries them. They are nearly all of its bytes, so the browser unpacks only one."""

import json
import zlib
from base64 import b64encode
from typing import Any

import msgspec

from pytest_gpumem.analysis.picture import Picture


def packed(picture: dict[str, Any]) -> str:
    text = json.dumps(picture, separators=(",", ":"), allow_nan=False)
    return b64encode(zlib.compress(text.encode())).decode()


def saved_picture(detail: dict[str, Any]) -> dict[str, str]:
    """A test's `picture`, or else its `damage`: a report may have been edited."""
    try:
        picture = msgspec.convert(detail, Picture)
        _count_from_first_event(picture)
        return {"picture": packed(msgspec.to_builtins(picture))}
    except (msgspec.ValidationError, ValueError) as error:
        return {"damage": str(error)}


def _count_from_first_event(picture: Picture) -> None:
    """A recording can begin long before a test's first allocation, as when torch's profiler starts."""
    devices = picture.devices.values()
    timed = [each.curve for each in devices if each.curve and each.curve.times]
    zero = min((curve.times[0] for curve in timed if curve.times), default=0.0)

    def shifted(time: float | None) -> float | None:
        return None if time is None else round(time - zero, 3)

    for curve in timed:
        curve.times = [round(time - zero, 3) for time in curve.times or ()]
    for device in devices:
        for span in device.regions + (device.operators.slices if device.operators else []):
            span.start_time, span.end_time = shifted(span.start_time), shifted(span.end_time)
        for block in device.operators.blocks if device.operators else ():
            block.allocated_at, block.released_at = shifted(block.allocated_at), shifted(block.released_at)
