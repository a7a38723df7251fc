"""A baseline file's bytes as entries. Anything doubtful is an error, and never "no baseline"."""

import difflib
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.syntax import BadBaseline, Field, parse
from pytest_gpumem.gate.results import DeviceEntry, Entry, FixtureEntry, Peak
from pytest_gpumem.sizes import format_size, parse_size
from pytest_gpumem.text_files import decode

NEWEST_FORMAT = 2
MAX_BYTES = 32 << 20

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TOP_KEYS: dict[int, tuple[str, ...]] = {1: ("format", "torch", "threads", "tests")}
_TOP_KEYS[2] = (*_TOP_KEYS[1], "plugin", "card", "world_size")
_LINES = ("peak_lines", "unreleased_lines")
_OPTIONAL_SIZES = ("reserved_peak", "pinned", "garbage")
_ENTRY_KEYS: dict[int, tuple[str, ...]] = {
    1: ("peak", "unreleased", "unreleased_count", "peak_sites", "unreleased_sites", "regions", "devices")
}
_ENTRY_KEYS[2] = (*_ENTRY_KEYS[1], "device_indices", "read_unknown", *_OPTIONAL_SIZES, *_LINES)
_PROCESS_KEYS = tuple(key for key in _ENTRY_KEYS[2] if key not in ("regions", "read_unknown"))
_ENTRY_KEYS[2] += ("fixtures", "packages", "processes")
_NOTHING = Field(1, "")


class Origin(NamedTuple):
    """What last wrote a file. Format 1 has only the first two."""

    torch: str | None = None
    threads: int | None = None
    plugin: str | None = None
    card: str | None = None
    world_size: int | None = None


@dataclass
class BaselineFile:
    entries: dict[str, Entry] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    text: str = ""
    lines: dict[str, int] = field(default_factory=dict)
    """Where each entry begins in `text`."""


def read_baseline(data: bytes, name: str) -> BaselineFile:
    """`name` is the file's name in errors."""
    try:
        if len(data) > MAX_BYTES:
            raise BadBaseline(1, f"is over {format_size(MAX_BYTES)}. Restore it, or split the test file.")
        try:
            text = decode(data).replace("\u00a0", " ")  # from a web page; we write it escaped
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadBaseline(line, "is not Unicode text. Save it as UTF-8.") from None
        return _read(text)
    except BadBaseline as error:
        raise GpumemError(f"{name}:{error.line}: this baseline {error}") from None


def _read(text: str) -> BaselineFile:
    top = _mapping(Field(1, parse(text)), "`format: 1` and `tests:`")
    version = _format(top.get("format", Field(1, "1")))
    _check_keys(top, _TOP_KEYS[version])
    tests = _mapping(top.get("tests", _NOTHING), "a test's name and a colon")

    def said(key: str) -> str | None:
        value = top.get(key, _NOTHING).value
        return value if key in _TOP_KEYS[version] and isinstance(value, str) and value not in _NULLS else None

    def count(key: str) -> int | None:
        text = said(key) or ""
        return int(text) if text.isdecimal() and len(text) < 9 else None

    return BaselineFile(
        entries={name: _entry(entry, version) for name, entry in tests.items()},
        origin=Origin(said("torch"), count("threads"), said("plugin"), said("card"), count("world_size")),
        text=text,
        lines={name: entry.line for name, entry in tests.items()},
    )


def _format(version: Field) -> int:
    for known in _TOP_KEYS:
        if version.value in (str(known), f"{known}.0"):
            return known
    if isinstance(version.value, str) and version.value[:1] in tuple("123456789"):
        newer = f"has format {version.value[:20]}, and this release reads up to {NEWEST_FORMAT}."
        raise BadBaseline(version.line, f"{newer} Upgrade pytest-gpumem.")
    raise BadBaseline(version.line, f"has an unknown format. Write `format: {NEWEST_FORMAT}`.")


def _entry(entry: Field, version: int) -> Entry:
    for key, value in entry.value.items() if isinstance(entry.value, dict) else ():
        if key in _ENTRY_KEYS[NEWEST_FORMAT] and key not in _ENTRY_KEYS[version]:
            raise BadBaseline(value.line, f"has {key}. Write `format: {NEWEST_FORMAT}` at its top.")
    return _entry_of(_figures(entry, _ENTRY_KEYS[version]))


def _entry_of(fields: dict[str, Field]) -> Entry:
    result = Entry(
        _size(fields["peak"]), _unless_null(fields, "unreleased"), _unless_null(fields, "unreleased_count")
    )
    for key in ("peak_sites", "unreleased_sites", *_LINES):
        if key in fields:
            sites = _mapping(fields[key], "`path::function: size`")
            setattr(result, key, {site: _size(size) for site, size in sites.items()})
    for name, region in _mapping(fields.get("regions", _NOTHING), "`name: {peak: size}`").items():
        result.regions[name] = Peak(_size(_figures(region, ("peak",))["peak"]))
    devices = fields.get("devices", _NOTHING)
    if isinstance(devices.value, list):
        for device in (_figures(device, DeviceEntry.__struct_fields__) for device in devices.value):
            result.devices.append(DeviceEntry(_size(device["peak"]), _unless_null(device, "unreleased")))
    elif not _is_null(devices):
        raise BadBaseline(devices.line, "needs a list here. Write `- {peak: size}` for each device.")
    if not _is_null(indices := fields.get("device_indices", _NOTHING)):
        result.device_indices = _indices(indices, len(result.each_device()))
    for key in _OPTIONAL_SIZES:
        if key in fields and (size := _unless_null(fields, key)) is not None:
            setattr(result, key, size)
    for name, fixture in _mapping(
        fields.get("fixtures", _NOTHING), "`name: {peak: size, held: size}`"
    ).items():
        sizes = _figures(fixture, FixtureEntry.__struct_fields__)
        held, unreleased, garbage = (_unless_null(sizes, key) for key in ("held", "unreleased", "garbage"))
        result.fixtures[name] = FixtureEntry(_size(sizes["peak"]), held or 0, unreleased, garbage or 0)
    if not _is_null(flag := fields.get("read_unknown", _NOTHING)):
        result.read_unknown = _switch(flag)
    packages = _mapping(fields.get("packages", _NOTHING), "`name: version`")
    result.packages = {name: each.value for name, each in packages.items() if isinstance(each.value, str)}
    for name, process in _mapping(fields.get("processes", _NOTHING), "`name: {peak: size}`").items():
        result.processes[name] = _entry_of(_figures(process, _PROCESS_KEYS))
    return result


def _switch(holder: Field) -> bool:
    word = str(holder.value).lower()
    if word not in ("true", "yes", "false", "no"):
        raise BadBaseline(holder.line, "needs true or false here.")
    return word in ("true", "yes")


def _indices(holder: Field, devices: int) -> list[int]:
    texts = [item.value for item in holder.value] if isinstance(holder.value, list) else [holder.value]
    indices = [int(text) for text in texts if isinstance(text, str) and text.isdecimal() and len(text) < 6]
    if texts and not len(texts) == len(set(indices)) == devices:
        raise BadBaseline(holder.line, "needs one index for each device here, as in [1, 3].")
    return indices


def _figures(holder: Field, known: tuple[str, ...]) -> dict[str, Field]:
    fields = _mapping(holder, "`peak: size`")
    _check_keys(fields, known)
    if "peak" not in fields:
        raise BadBaseline(holder.line, "has an entry without a peak. Add `peak: size`, or delete the entry.")
    return fields


def _check_keys(fields: dict[str, Field], known: tuple[str, ...]) -> None:
    """A plain unknown key, as `note: ...`, is let be. One that may be a figure or an entry is not."""
    for key, unknown in fields.items():
        if key in known:
            continue
        missing = [each for each in known if each not in fields]
        if close := difflib.get_close_matches(key[:100].lower(), missing, n=1):
            raise BadBaseline(unknown.line, f"has an unknown key, {key[:80]!r}. Did you mean {close[0]}?")
        if not isinstance(unknown.value, str) or _is_size(unknown.value) or key in _ENTRY_KEYS[NEWEST_FORMAT]:
            raise BadBaseline(
                unknown.line,
                f"has {key[:80]!r} where the keys are {', '.join(known)}. Check spelling and indents.",
            )


def _is_size(text: str) -> bool:
    try:
        parse_size(text)
    except GpumemError:
        return False
    return True


def _is_null(holder: Field) -> bool:
    return isinstance(holder.value, str) and holder.value in _NULLS


def _mapping(holder: Field, example: str) -> dict[str, Field]:
    if isinstance(holder.value, dict):
        return holder.value
    if _is_null(holder):
        return {}
    raise BadBaseline(holder.line, f"needs keys and values here. Write {example}.")


def _unless_null(fields: dict[str, Field], key: str) -> int | None:
    """A key that is left out is 0, and `null` says that the figure is unknown."""
    if key not in fields:
        return 0
    return None if fields[key].value and _is_null(fields[key]) else _size(fields[key])


def _size(holder: Field) -> int:
    value = holder.value
    if not isinstance(value, str):
        raise BadBaseline(holder.line, "needs a size here. Write whole bytes, or a size such as 120 MiB.")
    if len(value) < 19 and value.isascii() and value.isdigit():
        return int(value)
    try:
        return parse_size(value)
    except GpumemError as error:
        raise BadBaseline(holder.line, f"has a bad size: {error}") from None
