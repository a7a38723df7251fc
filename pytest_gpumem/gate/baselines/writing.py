"""Entries as a baseline file's text: the same on every system, and with people's own edits kept."""

import re
from collections.abc import Mapping

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.reading import BaselineFile, Origin, read_baseline
from pytest_gpumem.gate.results import Entry

_PLAIN = re.compile(r"[^\W\d][\w/.:\[\]<>=,+-]*(?<!:)")
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NOT_TEXT_IN_YAML = frozenset({"y", "n", "yes", "no", "on", "off", "true", "false", "null"})
_LONGEST_SIMPLE_KEY = 1000  # YAML's limit is 1,024
_QUOTED_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(?:^|\s)(#.*)""")


def render(entries: Mapping[str, Entry], origin: Origin) -> str:
    return (
        _header(entries, origin)
        + "tests:\n"
        + "".join(_entry(name, entries[name]) for name in sorted(entries))
    )


def rewrite(old: BaselineFile, entries: Mapping[str, Entry], origin: Origin) -> str:
    """The text for `entries`. Where someone has edited the old file, unchanged entries keep their text."""
    fresh = render(entries, origin)
    if old.text in ("", render(old.entries, old.origin)):
        return fresh
    spliced = _splice(old, entries, origin)
    try:
        check = read_baseline(spliced.encode(), "")
        if render(check.entries, check.origin) == fresh:
            return spliced
    except GpumemError:
        pass
    # Flow style, or an alias of an entry that changed: start afresh, but keep what people wrote.
    return "".join(f"{comment}\n" for comment in _comments(old.text.split("\n"))) + fresh


def _splice(old: BaselineFile, entries: Mapping[str, Entry], origin: Origin) -> str:
    lines = old.text.rstrip("\n").split("\n")
    starts = [line - 1 for line in old.lines.values()]
    if not starts or max(starts) >= len(lines):
        return ""
    indent = re.match(" *", lines[starts[0]])[0]  # type: ignore[index]
    leads = [_first_line_of_comments(lines, start, len(indent)) for start in starts]
    blocks = {}
    for name, lead, start, end in zip(old.lines, leads, starts, [*leads[1:], len(lines)], strict=True):
        if entries.get(name) == old.entries[name]:
            blocks[name] = _joined(lines[lead:end])
        elif name in entries:
            comments = [indent + comment for comment in _comments(lines[start:end])]
            blocks[name] = _joined(lines[lead:start] + comments) + _entry(name, entries[name], indent)
    body = "".join(blocks.get(name) or _entry(name, entries[name], indent) for name in sorted(entries))
    head = _joined(lines[: leads[0]])
    if (header := _header(entries, origin)) != _header(old.entries, old.origin):
        keys = {line.partition(":")[0] for line in (header + _header(old.entries, old.origin)).splitlines()}
        head = re.sub(rf"(?m)^(?:{'|'.join(keys)}):[^#\n]*\n?", "", head)
        head = re.sub(r"(?m)^(?=tests:)", lambda _: header, head, count=1)
    return head + body


def _first_line_of_comments(lines: list[str], start: int, indent: int) -> int:
    """Comments and blank lines just above an entry are its own."""
    while start and re.fullmatch(rf" {{0,{indent}}}#.*|\s*", lines[start - 1]):
        start -= 1
    return start


def _comments(lines: list[str]) -> list[str]:
    return [found[1] for line in lines for found in _QUOTED_OR_COMMENT.finditer(line) if found[1]]


def _joined(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _header(entries: Mapping[str, Entry], origin: Origin) -> str:
    """Format 1 wherever it will do."""
    if origin.card or any(_format_2_lines(entry, "") for entry in entries.values()):
        values = {"format": 2, **origin._asdict()}
    else:
        values = {"format": 1, "torch": origin.torch, "threads": origin.threads}
    return "".join(f"{key}: {_scalar(value)}\n" for key, value in values.items() if value is not None)


def _scalar(value: object) -> object:
    is_plain = not isinstance(value, str) or re.fullmatch(r"[0-9]+([.][0-9a-z]+){2,}", value)
    return value if is_plain else _quoted(str(value))


def _entry(name: str, entry: Entry, indent: str = "  ") -> str:
    inner = indent + "  "
    lines = [
        _key(name, indent),
        f"{inner}peak: {entry.peak}",
        f"{inner}unreleased: {_number(entry.unreleased)}",
        f"{inner}unreleased_count: {_number(entry.unreleased_count)}",
    ]
    for key, sites in (("peak_sites", entry.peak_sites), ("unreleased_sites", entry.unreleased_sites)):
        if sites:
            lines.append(f"{inner}{key}:")
            lines += [f"{_key(site, inner + '  ')} {sites[site]}" for site in sorted(sites)]
    if entry.regions:
        lines.append(f"{inner}regions:")
        for region in sorted(entry.regions):
            lines.append(f"{_key(region, inner + '  ')} {{peak: {entry.regions[region].peak}}}")
    if entry.devices:
        lines.append(f"{inner}devices:")
        for device in entry.devices:
            lines.append(f"{inner}  - {{peak: {device.peak}, unreleased: {_number(device.unreleased)}}}")
    return "\n".join(lines + _format_2_lines(entry, inner)) + "\n"


def _format_2_lines(entry: Entry, indent: str) -> list[str]:
    values = {
        "device_indices": entry.device_indices or None,
        "read_unknown": "true" if entry.read_unknown else None,
        "reserved_peak": entry.reserved_peak,
        "pinned": entry.pinned,
        "garbage": entry.garbage or None,
        "peak_lines": _in_one_line(entry.peak_lines),
        "unreleased_lines": _in_one_line(entry.unreleased_lines),
        "packages": _in_one_line(entry.packages),
    }
    lines = [f"{indent}{key}: {value}" for key, value in values.items() if value is not None]
    lines += [f"{indent}fixtures:"] * bool(entry.fixtures)
    for name, each in sorted(entry.fixtures.items()):
        sizes = f"peak: {each.peak}, held: {each.held}, unreleased: {_number(each.unreleased)}"
        garbage = f", garbage: {each.garbage}" if each.garbage else ""
        lines.append(f"{_key(name, indent + '  ')} {{{sizes}{garbage}}}")
    lines += [f"{indent}processes:"] * bool(entry.processes)
    lines += [
        _entry(name, each, indent + "  ").rstrip("\n") for name, each in sorted(entry.processes.items())
    ]
    return lines


def _in_one_line(values: Mapping[str, object]) -> str | None:
    keys = {
        key: key if _WORD.fullmatch(key) and key.lower() not in _NOT_TEXT_IN_YAML else _quoted(key)
        for key in values
    }
    return (
        f"{{{', '.join(f'{keys[key]}: {_scalar(values[key])}' for key in sorted(keys))}}}" if values else None
    )


def _number(size: int | None) -> str:
    return "null" if size is None else str(size)


def _key(text: str, indent: str) -> str:
    plain = _PLAIN.fullmatch(text) and text.lower() not in _NOT_TEXT_IN_YAML
    key = text if plain else _quoted(text)
    return f"{indent}{key}:" if len(key) < _LONGEST_SIMPLE_KEY else f"{indent}? {key}\n{indent}:"


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(each if each.isprintable() else f"\\U{ord(each):08X}" for each in escaped) + '"'
