"""Baseline files as people save and edit them."""

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.reading import MAX_BYTES, Origin, read_baseline
from pytest_gpumem.gate.baselines.writing import render, rewrite
from pytest_gpumem.gate.formats import Entry
from pytest_gpumem.measuring.measured import Function

CLEAN = "format: 1\ntorch: 2.14.1\ntests:\n  test_é:\n    peak: 125829120\n    unreleased: 1000000\n"
AWKWARD = [
    "no",
    "null",
    "1.0",
    "a: b #c",
    "~",
    "",
    " a ",
    "a:",
    "- x",
    "*x",
    "<<",
    "測試",
    "x" * 5000,
    "\u2028\x85\0",
    "1_0",
    "a\u00a0b",
]

NAMES = st.text(st.characters(exclude_categories=["Cs"]), max_size=12) | st.sampled_from(AWKWARD)
SIZES = st.integers(0, 1 << 50)
SITES = st.dictionaries(NAMES, SIZES, max_size=2)
DEVICES = st.lists(st.builds(Entry, SIZES, st.none() | SIZES, peak_sites=SITES), max_size=2)
PROCESSES = st.dictionaries(NAMES, st.builds(Entry, SIZES, st.none() | SIZES, devices=DEVICES), max_size=2)
WITH_FUNCTIONS = {
    "allocated": SIZES,
    "area": st.none() | SIZES,
    "functions": st.dictionaries(NAMES, st.builds(Function, *[SIZES] * 4, SITES), max_size=2),
}
FIXTURES = st.builds(
    Entry, SIZES, st.none() | SIZES, held=SIZES, held_sites=SITES, processes=PROCESSES, **WITH_FUNCTIONS
)
ENTRIES = st.builds(
    Entry,
    SIZES,
    st.none() | SIZES,
    st.none() | SIZES,
    peak_sites=SITES,
    unreleased_sites=SITES,
    regions=st.dictionaries(NAMES, st.builds(Entry, SIZES, peak_lines=SITES), max_size=2),
    devices=DEVICES,
    read_unknown=st.booleans(),
    stopped_at=st.none() | NAMES.map("test_a.py::test_a: {}".format),
    reserved_peak=st.none() | SIZES,
    pinned=st.none() | SIZES,
    garbage=SIZES,
    compiler_kept=SIZES,
    side_streams=SIZES,
    peak_lines=SITES,
    packages=st.dictionaries(NAMES, NAMES, max_size=2),
    processes=PROCESSES,
    fixtures=st.dictionaries(NAMES, FIXTURES, max_size=2),
    from_format=st.sampled_from([None, 1, 2]),
    fixtures_freed=SIZES,
    **WITH_FUNCTIONS,
)


def with_indices(entry, first):
    return replace(entry, device_indices=[first + 2 * n for n in range(len(entry.devices) or 1)])


FILES = st.dictionaries(NAMES, ENTRIES | st.builds(with_indices, ENTRIES, st.integers(1, 7)), max_size=3)


def read(text):
    return read_baseline(text if isinstance(text, bytes) else text.encode(), "it.yaml")


@given(FILES)
@example({name: Entry(1) for name in AWKWARD})
def test_round_trip_here_and_in_any_yaml_reader(entries):
    text = render(entries, Origin("2.14.1"))
    assert read(text).entries == entries
    assert list(yaml.safe_load(text)["tests"] or ()) == sorted(entries)


@given(FILES, FILES)
def test_an_edited_file_takes_any_change_and_keeps_its_comment(old, changes):
    text = rewrite(read("# why\n" + render(old, Origin("2.5.1", 4))), old | changes, Origin("2.14.1"))
    assert (read(text).entries, read(text).origin) == (old | changes, Origin("2.14.1"))
    assert text.startswith("# why\n")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace(" ", "\u00a0"),
        "---\n# by hand\n" + CLEAN.replace("\n", "  # why\n") + "...\n",
        CLEAN.replace("125829120", "120 MiB").replace("1000000", "1_000_000"),
        CLEAN.replace("125829120", "'120m'").replace("1000000", "1e6").rstrip(),
        CLEAN + "    note: the optimizer's state\n    regions:\n    devices: []\n",
        "tests: {test_é: {unreleased: 1.0e+6, peak: 125829120}}",
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(saved):
    assert read(saved).entries == {"test_é": Entry(120 << 20, 1_000_000, from_format=1)}


@pytest.mark.parametrize(
    "text", ["", "\ufeff", "# nothing yet\n", "---\n", "format: 1\ntests:\n", "tests: {}"]
)
def test_an_empty_body_has_no_entries(text):
    assert read(text).entries == {}


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (CLEAN + "<<<<<<< HEAD\n", 7, "merge conflict"),
        (CLEAN + "  test_é:\n    peak: 1\n", 7, "repeats 'test_é' from line 4"),
        (CLEAN + "    peak: 1\n", 7, "repeats 'peak'"),
        (CLEAN.replace("1000000", "-5"), 6, "is negative"),
        (CLEAN.replace("1000000", "1,000"), 6, "is not a size"),
        (CLEAN.replace("1000000", ""), 6, "is not a size"),
        (CLEAN.replace("125829120", "null"), 5, "is not a size"),
        (CLEAN.replace("peak", "peek"), 5, "Did you mean peak?"),
        (CLEAN.replace("unreleased", "unrelased"), 6, "Did you mean unreleased?"),
        (CLEAN.replace("unreleased", "leak"), 6, "'leak' where the keys are"),
        (CLEAN.replace("tests", "test"), 3, "Did you mean tests?"),
        (CLEAN + "other_name:\n  peak: 1\n", 7, "'other_name' where the keys are"),
        (CLEAN + "  test_b:\n", 7, "without a peak"),
        (CLEAN + "  test_b: 5\n", 7, "needs keys and values"),
        (
            CLEAN.replace("format: 1", "format: 4") + "later: {}",
            1,
            "has format 4, and this release reads up to 3. Upgrade",
        ),
        (CLEAN.replace("    peak", "\tpeak"), 5, "is not YAML"),
        (CLEAN + "---\n" + CLEAN, 8, "second YAML document"),
        (CLEAN + "\0", 7, "control character"),
        (CLEAN.encode("latin-1"), 4, "Save it as UTF-8"),
        ("just words", 1, "needs keys and values"),
        ("tests: " + "[" * 11 + "]" * 11, 1, "nested over 10 deep"),
        ("tests: " + "[" * 100_000, 1, "nest"),
        ("a: &a [x]\nb: [" + "*a, " * 101 + "]", 2, "over 100 aliases"),
        ("tests: &loop {a: *loop}", 1, "unknown anchor"),
        (b" " * (MAX_BYTES + 1), 1, "is over 32.0 MiB"),
    ],
    ids=range(25),
)
def test_a_doubtful_file_is_refused_with_its_line(text, line, message):
    with pytest.raises(GpumemError) as error:
        read(text)
    assert str(error.value).startswith(f"it.yaml:{line}: ")
    assert message in str(error.value)


def test_an_update_keeps_what_people_wrote():
    old = read(
        "# reviewed\nformat: 1\ntorch: 2.5.1\ntests:\n"
        "  # about a\n  test_a:\n    peak: 120 MiB  # agreed\n\n"
        "  # about c\n  test_c:\n    peak: 5  # too low?\n"
    )
    entries = old.entries | {"test_b": Entry(2), "test_c": Entry(3)}
    figures = "    unreleased: 0\n    unreleased_count: 0\n"
    assert rewrite(old, entries, Origin("2.14.1")) == (
        "# reviewed\nformat: 3\ntorch: 2.14.1\ntests:\n"
        "  # about a\n  test_a:\n    from_format: 1\n    peak: 120 MiB  # agreed\n"
        f"  test_b:\n    peak: 2\n{figures}\n"
        f"  # about c\n  # too low?\n  test_c:\n    peak: 3\n{figures}"
    )


def test_changing_an_anchored_entry_leaves_its_alias_as_it_was():
    old = read("tests:\n  a: &same\n    peak: 1\n  b: *same\n")
    assert read(rewrite(old, old.entries | {"a": Entry(2)}, Origin())).entries == {
        "a": Entry(2),
        "b": Entry(1, from_format=1),
    }
