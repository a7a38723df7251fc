import json
import re
import sys

import pytest
from trace_samples import MIB, chrome, entry, freed, memory, segment, snapshot, span, training_step

import pytest_gpumem
from pytest_gpumem import readers

STEP = training_step()
HOST_ONLY = chrome(memory(1, 8, 1, kind=0), span("kernel", "k", 0, 1))


def has_row(text, *cells):
    return re.search("^" + " +".join(map(re.escape, cells)), text, re.MULTILINE) is not None


def test_show(command):
    code, out, _ = command("show", STEP)
    assert code == 0
    assert has_row(
        out, "cuda:0", "12.0 MiB", "4.00 MiB", "1", "2", "2.00 MiB", "100 MiB", "112 MiB", "256 MiB"
    )
    assert has_row(out, "train.py::step (line 3)", "12.0 MiB", "2")
    assert has_row(out.partition("unreleased, by operator")[2], "aten::linear (aten::empty)", "4.00 MiB", "1")
    assert "busy 0.400 ms" in out


def test_show_with_no_memory_events_says_how_to_record_them(command):
    content = chrome(span("cpu_op", "aten::mm", 0, 1))
    code, out, _ = command("show", content)
    assert (code, has_row(out, "(none)", "?", "?"), "profile_memory=True" in out) == (0, True, True)
    assert command("show", content, "--json").json["gpu_time_us"]["busy"] is None
    for words in (["events"], ["ops"], ["diff", STEP]):
        code, _, err = command(*words, content)
        assert (code, "profile_memory=True" in err) == (2, True)


@pytest.mark.parametrize("name", ["events", "ops"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([chrome()], "profile_memory=True"),
        ([STEP, "--device=cuda:1"], "Use: cuda:0"),
        ([snapshot([segment(512)])], "no allocation history"),
    ],
)
def test_a_device_with_no_events_to_list_says_why(command, name, arguments, cause):
    code, _, err = command(name, *arguments)
    assert (code, cause in err) == (2, True)


def lives(outcome):
    keys = "operator", "size", "allocated_at", "released_at", "duration"
    return [tuple(event[key] for key in keys) for event in outcome.json["events"]]


def test_events_count_time_from_the_start_of_the_recording(command):
    assert lives(command("events", STEP, "--json")) == [
        ("aten::linear (aten::empty)", 4 * MIB, 500, None, None),
        ("aten::mm", 8 * MIB, 1000, 1300, 300),
        (None, 2 * MIB, None, 3500, None),
    ]


def test_events_take_a_device_a_window_and_an_order(command):
    assert [life[1] for life in lives(command("events", STEP, "--json", "--device=cpu"))] == [64 * MIB]
    assert [life[1] // MIB for life in lives(command("events", STEP, "--json", "--sort=size"))] == [8, 4, 2]
    windowed = command("events", STEP, "--json", "--since=900us", "--until=1.2 ms")
    assert lives(windowed) == [("aten::mm", 8 * MIB, 1000, None, None)]


def test_events_take_units_paths_and_a_row_count(command):
    out = command("events", STEP, "--size-unit=kb", "--time-unit=us", "--paths", "--top=2").out
    path = "nn.Module: Linear_0 > aten::linear > aten::mm"
    assert has_row(out, path, "8,192.00 KiB", "1,000.000", "1,300.000", "300.000")
    assert "and 1 more" in out


def test_ops(command):
    allocated, lifetimes, reserved, sizes = command("ops", STEP).out.split("\n\n")
    assert has_row(allocated, "aten::linear", "1", "2", "12.0 MiB", "4.00 MiB", "1", "8.00 MiB", "4.00 MiB")
    assert has_row(lifetimes, "aten::linear", "8.00 MiB", "4.00 MiB", "4.00 MiB", "104 MiB")
    assert has_row(reserved, "aten::mm", "1", "128 MiB", "0", "0 B", "128 MiB")
    assert has_row(sizes, "8.00 MiB", "1", "8.00 MiB")


def test_diff_names_what_grew_even_on_another_gpu(command):
    grown = training_step(scratch=20 * MIB, index=3)
    code, out, _ = command("diff", STEP, grown)
    assert code == 0
    assert has_row(out, "peak", "12.0 MiB", "24.0 MiB", "+12.0 MiB")
    assert has_row(out, "train.py::step", "12.0 MiB", "24.0 MiB", "+12.0 MiB")
    (device,) = command("diff", STEP, grown, "--by=operator", "--json").json["devices"]
    rows = [found["rows"] for found in device["breakdowns"]]
    assert rows == [[{"name": "aten::mm", "old": 8 * MIB, "new": 20 * MIB, "change": 12 * MIB}], []]


def test_diff_says_what_it_could_not_compare(command):
    history = [entry("alloc", 8, 1), entry("alloc", 8, 2)]
    out = command(
        "diff", STEP, snapshot([segment(512, n, active_allocated=16) for n in (0, 1)], history, history)
    ).out
    for note in ("formats differ", "don't both name sites or operators", "Only the new trace has cuda:1"):
        assert note in out


def test_diff_never_sets_the_host_against_a_gpu(command):
    code, _, err = command("diff", STEP, HOST_ONLY)
    assert (code, "--device" in err) == (2, True)
    assert command("diff", STEP, HOST_ONLY, "--device=cpu").code == 0


@pytest.mark.parametrize(
    ("content", "options", "status"),
    [
        (STEP, "--max-peak=12M --max-leak=4M", "ok"),
        (STEP, f"--max-peak={12 * MIB - 1}", "over-budget"),
        (STEP, "--max-peak=1G --max-leak=0", "over-budget"),
        (STEP, "--max-peak=12M --device=cuda", "ok"),
        (STEP, "--max-peak=12M --device=*", "over-budget"),
        (chrome(memory(1, 8, 1), memory(1, 8, 1, index=1)), "--max-leak=8", "ok"),
        (chrome(memory(1, 8, 1), memory(1, 9, 1, index=1)), "--max-leak=8", "over-budget"),
        (chrome(memory(1, 8)), "--max-peak=8", "ok"),
        (chrome(memory(1, 8)), "--max-leak=1G", "unmeasured"),
        (chrome(), "--max-peak=1G", "unmeasured"),
        (chrome(), "--max-peak=1G --device=cuda:0", "unmeasured"),
        (snapshot([segment(512)]), "--max-peak=1G", "unmeasured"),
        (HOST_ONLY, "--max-peak=1G", "unmeasured"),
        (HOST_ONLY, "--max-peak=1G --device=cpu", "ok"),
    ],
    ids=lambda value: "trace" if isinstance(value, bytes) else value,
)
def test_check(command, content, options, status):
    outcome = command("check", content, "--json", *options.split())
    assert (outcome.json["status"], outcome.code) == (status, int(status != "ok"))
    assert command("check", content, *options.split()).out.startswith(
        "PASSED" if status == "ok" else "FAILED"
    )


def test_a_failed_check_explains_itself(command):
    out = command("check", STEP, "--max-peak=10M").out
    assert has_row(out, "cuda:0 peak", "12.0 MiB", "10.0 MiB", "over by 2.00 MiB")
    assert has_row(out, "aten::mm", "8.00 MiB")
    assert "--device=cpu" in command("check", HOST_ONLY, "--max-peak=1G").out


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("check", "--max-peak=SIZE"),
        ("check --max-peak=lots", "512M"),
        ("check --max-peak=1G --device=cuda:5", "cuda:0, cpu"),
        ("events --since=5", "1.5ms"),
        ("events --since=2s --until=1s", "Swap"),
        ("events --size-unit=bits", "KiB"),
        ("ops --top=-1", "0 for all"),
    ],
)
def test_bad_usage(command, words, remedy):
    code, _, err = command(*words.split(), STEP)
    assert (code, remedy in err) == (2, True)


def test_a_timeline_has_the_kernels_arrow_and_reads_back(command, tmp_path):
    path = tmp_path / "new" / "timeline.json"
    assert command("timeline", STEP, "-o", path).code == 0
    events = json.loads(path.read_text("utf-8"))["traceEvents"]
    (kernel,) = [event for event in events if event["name"] == "gemm"]
    assert [
        event["ph"] for event in events if (event["pid"], event.get("ts")) == (kernel["pid"], kernel["ts"])
    ].count("f") == 1
    assert command("show", path, "--json").json["devices"] == command("show", STEP, "--json").json["devices"]


@pytest.mark.parametrize("name", ["html", "timeline"])
def test_an_output_that_cannot_be_written(command, saved, tmp_path, name):
    trace = saved(STEP)
    for output in (trace, tmp_path, trace / "below"):
        code, _, err = command(name, trace, "-o", output)
        assert (code, str(output) in err) == (2, True)
    assert trace.read_bytes() == STEP
    assert "can't be written: Is a directory" in command(name, trace, "-o", tmp_path).err


def every_output(command, content, folder):
    for words in (["show"], ["events", "--paths"], ["ops"], ["diff", STEP], ["check", "--max-peak=0"]):
        for options in ([], ["--json"]):
            outcome = command(*words, content, *options)
            assert outcome.code < 2
            yield outcome.out
    for name in ("html", "timeline"):
        assert command(name, content, "-o", folder / name).code == 0
        yield (folder / name).read_text(encoding="utf-8")


def test_metadata_reaches_no_report(command, tmp_path):
    content = training_step(metadata={"env": {"TOKEN": "hunter2"}}, host_name="hunter2")
    assert not any("hunter2" in text for text in every_output(command, content, tmp_path))


def test_text_from_a_file_cannot_drive_the_terminal(command, tmp_path):
    content = training_step(operator="\x1b[2J\x9b\u202e\nPASSED")
    texts = list(every_output(command, content, tmp_path))[:-2]
    error = command("show", chrome(memory(1, 8, pid="\x1b"), memory(1, 8)), "--device=x").err
    assert not re.search("\x1b|\x9b|\u202e|\nPASSED", "".join([*texts, error]))
    assert r"\x1b[2J" in texts[0]


@pytest.mark.parametrize(
    ("is_terminal", "chunk", "shown"), [(True, 512, True), (False, 512, False), (True, MIB, False)]
)
def test_only_a_long_read_on_a_terminal_shows_progress(command, monkeypatch, is_terminal, chunk, shown):
    monkeypatch.setattr(readers, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    outcome = command("show", STEP, "--json")
    assert outcome.json["source"] == "kineto"
    assert ("read 1.00 KiB" in outcome.err and outcome.err.endswith("\r\x1b[K")) if shown else not outcome.err


def train_then_evaluate(scores):
    def called(function, line):
        return [("/home/me/job.py", line, function), ("/home/me/job.py", 20, "main")]

    events = [entry("alloc", 8 * MIB, 1 << 30, called("train", 3)), *freed(8 * MIB, 1 << 30)]
    events += [entry("alloc", scores, 1 << 30, called("evaluate", 9)), *freed(scores, 1 << 30)]
    return snapshot([], events)


def test_a_function_that_grew_under_the_peak_fails_a_check_against_an_earlier_trace(command, saved):
    against = f"--against={saved(train_then_evaluate(MIB))}"
    assert command("check", train_then_evaluate(MIB), against).code == 0
    code, out, _ = command("check", train_then_evaluate(3 * MIB), against)
    assert (code, "peak of job.py::evaluate is 3.00 MiB, 2.00 MiB over the baseline" in out) == (1, True)
    assert "job.py:9: 3.00 MiB" in out
    (found,) = command("check", train_then_evaluate(9 * MIB), against, "--json").json["regressions"]
    assert (found["figure"], found["function"], found["baseline"]) == ("peak", "job.py::evaluate", 8 * MIB)
    code, _, err = command("check", STEP, against)
    assert (code, "Record both alike" in err) == (2, True)


def test_show_and_load_give_each_functions_peak(command, saved):
    content = train_then_evaluate(3 * MIB)
    assert has_row(command("show", content).out, "job.py::main", "8.00 MiB", "11.0 MiB", "0 B")
    assert pytest_gpumem.load(saved(content)).functions["job.py::evaluate"]["peak"] == 3 * MIB
