import gzip
import os
import pickle
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trace_samples import chrome, entry, every_format, memory, run_metadata, segment, snapshot, training_step

from pytest_gpumem import readers

FORMATS = every_format()
GZIPPED = gzip.compress(training_step())
PICKLE = b"\x80\x04"

REFUSED = {
    "empty": (b"", "is empty"),
    "empty-gzip": (gzip.compress(b" \n"), "is empty"),
    "text": (b"step 1: loss 0.3\n", "is not a trace"),
    "other-json": (b'{"lr": 0.1}', "is not a trace"),
    "list-of-numbers": (b"[1, 2]", "is not a trace"),
    "other-chrome-trace": (b'{"traceEvents": [{"ph": "X", "cat": "v8"}]}', "some other tool"),
    "other-pickle": (pickle.dumps({"weights": [1.0]}), "is not a trace"),
    "other-pickle-with-sets": (pickle.dumps({"weights": {(1, (2,))}}), "is not a trace"),
    "checkpoint": (b"PK\x03\x04data.pkl", "torch.save"),
    "memory-timeline": (b"[[1, 2], [[0, 8], [0, 16]]]", "export_memory_timeline"),
    "legacy-profiler": (
        b'[{"name": "add", "ph": "X", "ts": 1, "dur": 2, "tid": 1, "pid": "CPU functions", "args": {}}]',
        "legacy profiler",
    ),
    "lfs-pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut-gzip": (GZIPPED[:-20], "is truncated"),
    "gzip-checksum": (GZIPPED[:-8] + bytes(8), "is damaged"),
    "zeroed-json": (training_step()[:500] + bytes(100) + training_step()[600:], "is damaged"),
    "size-is-text": (chrome(memory(1, "eight")), "Bytes"),
    "no-time": (chrome(memory(None, 8)), "no ts"),
    "huge-size": (chrome(memory(1, 1 << 70)), "1,024 TiB"),
    "huge-level": (chrome(memory(1, 8, 1, 10**400)), "is damaged"),
    "nan-as-text": (chrome(memory("nan", 8)), "is damaged"),
    "huge-time": (chrome(memory(1e300, 8)), "is damaged"),
    "no-address": (snapshot([], [entry("alloc", 8)]), "no address"),
    "negative-size": (snapshot([], [entry("alloc", -8, 1)]), "is damaged"),
    "nan-time": (snapshot([], [entry("alloc", 8, 1, time_us=float("nan"))]), "is damaged"),
    "frames-are-text": (snapshot([], [entry("alloc", 8, 1) | {"frames": "x"}]), "is damaged"),
    "key-is-not-text": (snapshot([], [entry("alloc", 8, 1) | {"\ud800": 1}]), "is damaged"),
    "gzip-bomb": (gzip.compress(bytes(20 << 20)), "expands to more than"),
    "deep-json": (b'{"traceEvents": [], "x": ' + b"[" * 200_000, "nested"),
    "deep-text": (b"step_stats {" + b"x {" * 200_000, "nested"),
    # Unvetted, these three crash the interpreter, hang it, and take 32 GiB.
    "deep-tuple-as-key": (PICKLE + b"})" + b"\x85" * 1_000_000 + b"Ns.", "tuples"),
    "doubling-tuple-as-key": (PICKLE + b"}N" + b"q\x00h\x00\x86" * 100 + b"Ns.", "tuples"),
    "huge-memo-index": (PICKLE + b"}r\xff\xff\xff\x7f.", "LONG_BINPUT"),
    "huge-string-length": (PICKLE + b"\x8d" + (1 << 60).to_bytes(8, "little") + b"x.", "is truncated"),
    "huge-frame": (PICKLE + b"\x95" + (1 << 60).to_bytes(8, "little") + b"}.", "is truncated"),
    "huge-allocation": (snapshot([], [entry("alloc", 1 << 60, 1)]), "1,024 TiB"),
    "shared-history": (
        snapshot([], *[[entry("alloc", 8, 1)] * 2000] * 2000),
        "more entries than it has bytes",
    ),
    "shared-blocks": (
        snapshot([segment(8) | {"blocks": [{}] * 2000}] * 2000),
        "more entries than it has bytes",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_named_with_its_cause(command, saved, case):
    content, cause = REFUSED[case]
    path = saved(content)
    code, out, err = command("check", path, "--max-peak=1T")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert str(path) in err
    assert cause in err


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_notices_truncation(command, name):
    code, _, err = command("show", FORMATS[name][:-9])
    assert (code, "truncated" in err.partition(" is ")[2]) == (2, True)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_cannot_run_code(command, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    code, _, err = command("show", snapshot([MakesFolder()], protocol=protocol))
    assert (code, (tmp_path / "made").exists()) == (2, False)
    assert protocol < 2 or "could run code" in err


def test_paths_with_no_trace(command, tmp_path):
    for path, cause in ((tmp_path / "missing.json", "No such file"), (tmp_path, "holds no trace")):
        code, _, err = command("show", path)
        assert (code, cause in err, str(path) in err) == (2, True, True)


def test_the_size_limit(command, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BYTES", 1024)
    assert "larger than 1.00 KiB" in command("show", training_step()).err
    assert "expands to more than 1.00 KiB" in command("show", GZIPPED).err


def test_protobuf_is_optional(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf", None)
    assert "pytest-gpumem[protobuf]" in command("show", run_metadata()).err
    assert command("show", training_step()).code == 0


@pytest.mark.parametrize("name", FORMATS)
@settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=2)), min_size=1, max_size=3))
def test_damage_never_ends_in_a_traceback(command, name, edits):
    content = bytearray(FORMATS[name])
    for place, replacement in edits:
        at = int(place * len(content))
        content[at : at + len(replacement)] = replacement
    code, out, err = command("show", bytes(content))
    assert (code, bool(out), bool(err)) in ((0, True, False), (2, False, True))
