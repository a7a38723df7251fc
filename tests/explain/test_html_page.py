import random
import shutil
from itertools import count

import msgspec
import pytest
from chromium import Chromium
from small_traces import DEVICE, linear_then_relu, log_of, operator

from pytest_gpumem import Figures
from pytest_gpumem.analysis.detail import describe
from pytest_gpumem.analysis.profile import profile_trace
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.gate import results
from pytest_gpumem.measuring.measured import Blame, Holder, SourceLine
from pytest_gpumem.report.html import run_page, trace_page
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog, OutOfMemory, Trace

pytestmark = pytest.mark.browser

FINDER = SiteFinder("/project")
MARKUP = "</script><script>document.title='ran'</script><img src=x><!--"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    chromium = Chromium(program, tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    numbers = count()

    def show(page, fragment=""):
        file = tmp_path / f"{next(numbers)}.html"
        file.write_text(page, encoding="utf-8")
        browser.open(file.as_uri() + fragment)
        return browser

    yield show
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    assert len(browser.seen("Network.requestWillBeSent")) == 1


def detail_of(trace, regions=()):
    return describe(trace, profile_trace(trace), FINDER, regions)


def result(name="test_a", status="ok", **fields):
    return results.Result(nodeid=name, status=status, path="test_net.py", name=name, **fields)


def page_of(*tests, **fields):
    return run_page(results.Run(**{"platform": "cuda-sm90", "torch": "2.14.1"} | fields, tests=list(tests)))


def regressed(**fields):
    defaults = {
        "peak": 6144,
        "unreleased": 2048,
        "baseline": results.Entry(peak=4096, peak_sites={"net.py::forward": 4096}),
        "budgets": results.Budgets(max_peak=8192),
        "violations": [results.Violation("peak", 5120, 6144, DEVICE, None, 4096)],
        "peak_blame": [
            Blame("net.py::forward", "net.py", 4096, 1),
            Blame("net.py::activate", "net.py", 2048, 1, [SourceLine(7, 2048, "y = x.relu()")]),
        ],
        "holders": [Holder("net.py::activate", 2048, 1, "float32[512]", "net.CACHE[0]")],
        "hints": ["Seed the test."],
        "regions": {"forward": results.Peak(4608)},
        "detail": detail_of(linear_then_relu(), [("forward", {DEVICE: (1, 5)})]),
    }
    return result("test_step", "regressed", **defaults | fields)


def test_a_failure_comes_first_and_explains_itself(show):
    page = show(page_of(result(peak=1 << 30), regressed()))
    assert page.each(".violations li") == [
        "Peak on cuda:0 is 6.00 KiB, 1.00 KiB over its limit of 5.00 KiB (baseline 4.00 KiB)."
    ]
    assert page.rows("#peak-sites")[1] == [
        "net.py::activateline 7: y = x.relu()",
        "2.00 KiB",
        "1",
        "0 B",
        "+2.00 KiB",
    ]
    assert page.rows("#holders") == [["net.py::activate", "float32[512]", "2.00 KiB", "1", "net.CACHE[0]"]]
    assert page.rows("#regions") == [["forward", "4.50 KiB", "", ""]]
    assert page.each(".notes li") == ["Seed the test."]
    assert page.each("#dry-run") == []


def test_the_chart_draws_its_marks_to_the_scale_of_the_curve(show):
    page = show(page_of(regressed()))
    assert page.each(".mark text") == ["peak 6.00 KiB", "baseline 4.00 KiB", "budget 8.00 KiB"]
    top, bottom = page.each(".layer", "[node.getBBox().y, node.getBBox().y + node.getBBox().height]")[0]
    heights = [(bottom - y) / (bottom - top) for y in page.each(".mark line", "node.y1.baseVal.value")]
    assert heights == pytest.approx([1, 4096 / 6144, 8192 / 6144], abs=0.01)
    assert page.each(".legend li") == ["net.py::forward", "net.py::activate"]
    assert page.each(".region text") == ["forward"]
    assert page.each("tspan.reserved") == ["reserved up to 3.00 MiB"]
    page.mouse(".chart svg", ("mouseMoved", 0.85))
    assert page.each(".tip b")[:3] == ["6.00 KiB", "2.00 KiB", "4.00 KiB"]


def test_a_budget_far_above_does_not_flatten_the_curve(show):
    page = show(page_of(regressed(budgets=results.Budgets(max_peak=2 << 30))))
    assert page.each(".mark.budget") == ["↑ budget 2.00 GiB"]
    assert page.each(".layer", "node.getBBox().height")[0] > 150


def test_tests_sort_by_number_with_unknown_last(show):
    page = show(page_of(result("small", peak=900), result("lost", "unmeasured"), result("big", peak=2048)))
    for expected in (["2.00 KiB", "900 B", "?"], ["900 B", "2.00 KiB", "?"]):
        page.click("#tests th:nth-child(3) button")
        assert [row[2] for row in page.rows("#tests")] == expected
    assert page.each(".figures dd") == ["?"] * 8


def test_sizes_read_as_they_do_in_the_terminal(show):
    sizes = [0, 1, 999, 1024, 10_234, 10_240, 102_300, 5 << 20, (3 << 30) + 12345, 1 << 41, -2048, None]
    found = show(page_of()).evaluate(f"{msgspec.json.encode(sizes).decode()}.map(size => sizeText(size))")
    assert found == [format_size(size) for size in sizes]


def test_operator_tables_follow_the_window_and_the_units(show):
    page = show(page_of(regressed()))
    page.enter("size-unit", "B")
    page.enter("time-unit", "us")
    linear = "aten::linear|1|2|4,608 B|4,096 B|1|512 B|+4,096 B|512 B|4,096 B|0 B|5,032 B"
    assert "|".join(page.rows("#operators")[0]) == linear
    assert [row[:5] for row in page.rows("#events")] == [
        ["?", "64 B", "earlier", "5.0 us", ""],
        ["aten::linear (aten::empty)", "4,096 B", "12.0 us", "70.0 us", "58.0 us"],
        ["aten::addmm", "512 B", "22.0 us", "28.0 us", "6.0 us"],
        ["aten::relu", "2,048 B", "52.0 us", "never", ""],
    ]
    assert page.rows("#reserved") == [["aten::linear", "1", "2,097,152 B", "0", "0 B", "+2,097,152 B"]]
    assert page.rows("#gpu-time") == [[DEVICE, "25.0 us", "5.0 us", "10.0 us"]]
    page.enter("from", "50")
    page.enter("to", "60")
    assert [row[0] for row in page.rows("#operators")] == ["aten::relu"]
    assert page.rows("#sizes") == [["2,048 B", "4,096 B", "1", "2,048 B"]]
    page.enter("to", "20")
    assert [row[0] for row in page.rows("#events")] == ["aten::addmm", "aten::relu"]
    page.click("[name=whole]")
    assert len(page.rows("#operators")) == 4


@pytest.mark.parametrize(("axis", "left", "right"), [("time", 0.6, 0.85), ("events", 0.75, 0.8)])
def test_dragging_across_the_chart_sets_the_window(show, axis, left, right):
    page = show(page_of(regressed()))
    page.enter("axis", axis)
    page.mouse(".chart svg", ("mousePressed", left), ("mouseMoved", right), ("mouseReleased", right))
    assert [row[0] for row in page.rows("#operators")] == ["aten::relu"]


def test_whatever_a_user_named_stays_text(show):
    trace = Trace("live", {MARKUP: log_of((1, 8, 1, MARKUP))}, [operator(MARKUP, 0, 2)], notes=[MARKUP])
    test = result(
        MARKUP + "\udce9",
        notes=[MARKUP],
        regions={MARKUP: results.Peak(8), "__proto__": results.Peak(8)},
        holders=[Holder(MARKUP, 8, 1, MARKUP, MARKUP)],
        peak_blame=[Blame(MARKUP, MARKUP, 8, 1, [SourceLine(1, 8, MARKUP)])],
        violations=[results.Violation("peak", 0, 8, MARKUP, MARKUP)],
        detail=detail_of(trace, [(MARKUP, {MARKUP: (0, 1)})]),
    )
    run = page_of(test, result("<script>"), platform=MARKUP, dry_run=MARKUP, notes=[MARKUP])
    for text, title in ((trace_page(trace, MARKUP, FINDER), MARKUP), (run, "pytest-gpumem report")):
        page = show(text)
        assert (page.evaluate("document.title"), len(page.each("script, img"))) == (title, 2)
        assert page.rows("#operators")[0][0] == MARKUP
    assert page.rows("#tests")[1][0] == "<script>"


def test_a_dry_run_says_so(show):
    [banner] = show(page_of(regressed(), dry_run="H100")).each("#dry-run")
    assert banner.startswith("Dry run for H100: no GPU was used")


def with_curve(**changes):
    detail = detail_of(linear_then_relu())
    detail["devices"][DEVICE]["curve"] |= changes
    return detail


def test_a_test_with_no_usable_picture_keeps_its_figures(show):
    details = [
        (None, "No chart was recorded"),
        ({"devices": 3}, "damaged"),
        (with_curve(positions=[0]), "differ in length"),
        (with_curve(times=[float("nan")] * 7), "damaged"),
        (detail_of(Trace("live", {DEVICE: MemoryLog(unknown_because="no history")})), "no history"),
        (detail_of(Trace("live", {DEVICE: log_of()})), "no memory events"),
    ]
    tests = [result(peak=64, peak_sites={"a.py::f": 64}, detail=detail) for detail, _ in details]
    page = show(page_of(*tests))
    for row, (_, reason) in enumerate(details, 1):
        page.click(f"#tests tbody tr:nth-child({row})")
        assert reason in page.each("#no-chart")[0]
        assert page.each("#peak") == ["64 B"]


def test_each_device_has_its_own_chart_and_baseline(show):
    trace = Trace("live", {"cuda:10": log_of((0, 300, 1, "second")), "cuda:2": log_of((0, 100, 1, "first"))})
    baseline = results.Entry(peak=200, devices=[results.DeviceEntry(90, 0), results.DeviceEntry(200, 0)])
    devices = {"cuda:10": Figures(peak=300), "cuda:2": Figures(peak=100)}
    page = show(page_of(result(baseline=baseline, devices=devices, detail=detail_of(trace))))
    assert page.each(".mark text") == ["peak 300 B", "baseline 200 B"]
    page.enter("device", "cuda:2")
    assert page.each(".mark text") == ["peak 100 B", "baseline 90 B"]
    assert page.rows("#peak-sites") == [["net.py::firstline 1", "100 B", "1"]]


def test_a_thousand_tests_can_be_searched_and_linked_to(show):
    detail, draw = detail_of(linear_then_relu()), random.Random(0)
    tests = [result(f"test[{index} é]", peak=draw.randrange(1 << 30), detail=detail) for index in range(1000)]
    page = show(page_of(*tests), "#test%5B777%20%C3%A9%5D")
    assert page.each("h2") == ["ok test[777 é]"]
    page.click("#tests .more")
    assert len(page.rows("#tests")) == 400
    page.enter("search", "TEST[123 ")
    page.click("#tests tbody tr")
    assert (page.each("h2"), len(page.each(".layer"))) == (["ok test[123 é]"], 2)


def test_a_trace_without_addresses_says_what_is_unknown(show):
    trace = linear_then_relu(addresses=None, out_of_memory=[OutOfMemory(3, 1 << 30)])
    page = show(trace_page(trace, "old.json", FINDER))
    assert page.each("#peak, #unreleased") == [format_size(6080), "?"]
    assert "no addresses" in page.each("#unreleased-sites")[0]
    assert page.rows("#operators")[0][8:11] == ["?"] * 3
    assert page.each(".violations li") == ["Out of memory: a request for 1.00 GiB failed."]
