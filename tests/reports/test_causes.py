"""One cause is told once, and it is the line that grew."""

import re
import xml.etree.ElementTree as ET

import pytest

from pytest_gpumem.cli import main
from pytest_gpumem.report.markdown import MOST_BYTES

MIB = 1 << 20
LIBRARY = """
def forward():
    weights = torch.empty(64 << 18, device=DEVICE)
    cache = torch.empty(32 << 18, device=DEVICE)
    more = torch.empty(16 << 18, device=DEVICE)
    mask = torch.empty({mask} << 18, device=DEVICE)
def other():
    return torch.empty({other} << 18, device=DEVICE)
"""
TESTS = """
import lib
@pytest.mark.parametrize("case", range({count}))
def test_model(case): lib.forward()
def test_other(): lib.other()
def test_both():
    kept = lib.other()
    lib.forward()
"""


@pytest.fixture
def grown(best):
    def make(count=4, above="", **sizes):
        best.write(LIBRARY.format(mask=1, other=1), "lib.py")
        best.write(TESTS.format(count=count))
        best.gate("--gpumem-update", "--gpumem-tolerance=1K")
        best.write(above + LIBRARY.format(**{"mask": 3, "other": 1, **sizes}), "lib.py")
        best.options.append("--gpumem-tolerance=1K")
        return best

    return make


@pytest.mark.slow
def test_two_hundred_tests_with_one_cause_read_as_one(grown):
    project = grown(199)
    run = project.run("--gpumem-markdown=summary.md", "-rN").expect(failed=200, passed=1)
    failures, summary = re.split("=+ gpumem =+", run.output.partition(" FAILURES ")[2])
    assert "200 tests grew by 2.00 MiB at lib.py:9\n    mask = torch.empty(3 << 18" in summary
    assert len(summary.splitlines()) < 20
    assert failures.count("If this is intended") == 3
    assert failures.count("it grew at lib.py:9, as in test_it.py::test_model[0]\n") == 197
    assert len(failures.splitlines()) < 2 * 200 + 30
    markdown = (project.path / "summary.md").read_text()
    assert markdown.count("####") == 1
    assert "#### 200 tests grew by 2.00 MiB at lib.py:9" in markdown


def test_one_cause_and_one_kind_of_note_are_told_once_in_a_failure(best):
    source = """
        import gc
        def cycle():
            links = [block({} * MIB)]
            links.append(links)
        def test_it(gpumem):
            small = torch.empty({}, device=DEVICE)
            for name in "xy":
                with gpumem.region(name):
                    for _ in range(2): cycle(); gc.collect(1)
    """
    best.write(source.format(1, 1))
    best.gate("--gpumem-update")
    best.write(source.format(2, 2))
    failure = best.gate().expect(failed=1).output.partition("= gpumem =")[0]
    assert (failure.count("def block"), failure.count("Note:"), failure.count("small =")) == (1, 1, 0)
    assert "Likewise in region 'x' (4.00 MiB), region 'y' (4.00 MiB)." in failure


def test_the_line_that_grew_leads_though_it_is_the_smallest_and_has_moved(grown):
    run = grown(1, above="a = b = 1\n\n").run()
    (site, *_) = run.tests["test_model[0]"]["violations"][0]["sites"]
    assert [(at["line"], at["size"], at["before"]) for at in site["lines"][:1]] == [(12, 3 * MIB, MIB)]
    assert "lib.py:12: 3.00 MiB, up from 1.00 MiB" in run.output
    assert "weights" not in run.output


def test_an_older_baseline_names_the_function_and_guesses_no_line(best):
    best.write("""
        class First:
            def forward(self): return torch.empty(4 << 18, device=DEVICE)
        class Second:
            def forward(self): return torch.empty(3 << 18, device=DEVICE)
        def test_it(): First().forward(), Second().forward(), block(8 * MIB)
    """)
    best.baseline_file().parent.mkdir(parents=True)
    sites = "{test_it.py::forward: 5 MiB, test_it.py::block: 8 MiB}"
    best.baseline_file().write_text(
        f"format: 1\ntests:\n  test_it:\n    peak: 13 MiB\n    peak_sites: {sites}\n"
    )
    run = best.gate().expect(failed=1)
    assert "5.00 MiB 7.00 MiB +2.00 MiB test_it.py::forward" in run.words
    assert "1 test grew by 2.00 MiB in test_it.py::forward" in run.words


def test_accept_takes_one_cause_and_leaves_the_others(grown, capsys):
    project = grown(other=5)
    project.run().expect(failed=6)
    assert main(["accept", "report.json", "--cause=lib.py:99"]) == 2
    assert "The causes are: lib.py:11, lib.py:9." in capsys.readouterr().err
    assert main(["accept", "report.json", "--cause=lib.py:9"]) == 0
    assert "0 added and 4 changed" in capsys.readouterr().out
    run = project.run().expect(failed=2, passed=4)
    assert run.tests["test_other"]["status"] == run.tests["test_both"]["status"] == "regressed"
    assert main(["accept", "report.json", "--cause=lib.py:9", "--cause=lib.py:11"]) == 0
    project.run().expect(passed=6)


def test_a_fixture_that_grew_is_one_cause(best):
    source = """
        @pytest.fixture(scope="module")
        def model(): return torch.empty({} << 18, device=DEVICE)
        @pytest.mark.parametrize("case", range(5))
        def test_it(model, case): block(MIB)
    """
    best.write(source.format(4))
    best.gate("--gpumem-update")
    best.write(source.format(6))
    assert "for 5 tests, fixture 'model' grew by 2.00 MiB at test_it.py:6" in best.gate().words


def test_a_failure_names_the_dependency_that_was_upgraded(best):
    package = best.path / "env" / "site-packages" / "models"
    package.mkdir(parents=True)
    best.pytester.syspathinsert(package.parent)
    source = "import torch\n__version__ = {!r}\ndef run(device): torch.empty({} << 18, device=device)\n"
    best.write("import models\ndef test_it(): models.run(DEVICE)")
    (package / "__init__.py").write_text(source.format("5.26", 1))
    best.gate("--gpumem-update")
    (package / "__init__.py").write_text(source.format("5.27", 3))
    run = best.gate().expect(failed=1)
    assert "models went from 5.26 to 5.27" in run.words
    assert "of which 3.00 MiB in models/__init__.py::run, line 3" in run.words


def test_github_gets_one_annotation_for_each_cause(grown, monkeypatch):
    project = grown(other=5)
    project.write(TESTS.format(count=4).replace("range(4)", '[0, 1, 2, "50%,\\n::x"]'))
    project.write(LIBRARY.format(mask=1, other=1), "lib.py")
    project.gate("--gpumem-update")
    project.write(LIBRARY.format(mask=3, other="5 % 9"), "lib.py")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path.parent))
    first, second = (line for line in project.gate().output.splitlines() if line.startswith("::"))
    file = f"file={project.path.name}/lib.py"
    assert first.startswith(f"::error {file},line=9,title=gpumem%3A 4 tests grew by 2.00 MiB at lib.py%3A9::")
    assert "test_model[50%25,\\n::x]%0A" in first
    assert second.startswith(f"::error {file},line=11,")
    assert "torch.empty(5 %25 9 << 18" in second
    assert "\n::warning " in project.gate("--gpumem-warn").output
    assert "\n::" not in project.gate("--gpumem-update").output


def test_markdown_fits_a_comment(cpu):
    name = "\N{CJK UNIFIED IDEOGRAPH-6E2C}" * 90
    cpu.write("".join(f"def test_{name}{number}(): block(MIB)\n" for number in range(150)))
    cpu.run("--gpumem-max-peak=1K", "--gpumem-top=0", "--gpumem-markdown=summary.md").expect(failed=150)
    text = (cpu.path / "summary.md").read_text("utf-8")
    assert MOST_BYTES // 2 < len(text.encode()) <= MOST_BYTES
    assert text.count("```") % 2 == 0
    assert "| **over-budget** |" in text
    assert "The rest is left out" in text


def test_junit_properties_can_be_left_out(cpu):
    cpu.write("def test_it(): block(MIB)")
    for options, count in (([], 1), (["-o", "gpumem_no_junit=true"], 0)):
        cpu.gate("--junitxml=junit.xml", *options)
        assert len(ET.parse(cpu.path / "junit.xml").findall(".//testcase/properties")) == count


def test_rows_can_be_told_apart_and_notes_keep_their_tests(cpu, no_tracker):
    cpu.write("""
        @pytest.mark.parametrize("size", [1, 2], ids=lambda size: f"{'a long id ' * 5}{size}{'-tail' * 9}")
        def test_with_a_long_name(size):
            cycle = [block(size * MIB)]
            cycle.append(cycle)
            del cycle
            __import__("gc").collect(1)
            block(size * MIB)
        @pytest.mark.parametrize("case", range(12))
        def test_blind(case):
            with torch.profiler.profile(): block(MIB)
    """)
    summary = re.split("=+ gpumem =+", cpu.gate().output)[1]
    for size in (1, 2):
        name = f"test_with_a_long_name[{'a long id ' * 5}{size}{'-tail' * 9}]"
        assert f"test_it.py::{name}\n" in summary
        assert re.search(rf"{re.escape(name)}:\s+the\speak\smay\sbe\sup\sto\s{size}.00\sMiB", summary)
    assert summary.count(" unmeasured\n") == 3
    assert summary.index("2.00 MiB") < summary.index(" unmeasured\n")
    assert "(also 11 other tests)" in " ".join(summary.split())


def test_an_update_never_ends_by_advising_one(cpu):
    cpu.write("def test_new(): block(MIB)\ndef test_broken(): assert False")
    words = cpu.gate("--gpumem-update").words
    assert "see the failures" in words
    assert "with --gpumem-update" not in words


@pytest.mark.dryrun
def test_the_dry_runs_skip_is_not_called_the_tests(cuda):
    source = "def test_ours(): block(MIB); {}\ndef test_own(): block(MIB); {}"
    cuda.write(source.format("", ""))
    cuda.gate("--gpumem-update", "-k", "own")
    cuda.write(source.format("assert torch.ones(1 << 31, device=DEVICE).sum() > 1", "pytest.skip()"))
    words = cuda.gate().expect(skipped=2).words
    assert (
        "1 skipped by gpumem, since the dry run can't run them to their end. 1 skipped with a baseline"
        in words
    )


@pytest.mark.dryrun
def test_another_card_is_named_in_the_header_and_the_failure(cuda):
    cuda.write("""
        def test_it():
            images, weights = (torch.empty(size, 64, 32, 32, device=DEVICE) for size in (8, 64))
            torch.nn.functional.conv2d(images, weights[..., :3, :3])
    """)
    cuda.baseline_file().parent.mkdir(parents=True)
    cuda.baseline_file().write_text(
        "format: 2\ncard: NVIDIA L4\nworld_size: 8\ntests:\n  test_it:\n    peak: 1 MiB\n"
    )
    header, failure = cuda.gate().expect(failed=1).words.split(" FAILURES ")
    for text in (header, failure):
        assert re.search(r"recorded on NVIDIA L4, and this is NVIDIA .* pass --gpumem-platform=\S+", text)
    assert "a world size of 8, not 1" in failure


def test_the_summary_says_what_holds_a_leak(best):
    source = "kept = []\ndef test_it(): {}(block(MIB))"
    best.write(source.format("len"))
    best.gate("--gpumem-update")
    best.write(source.format("kept.append"))
    summary = best.gate().words.rpartition("1 test left 1.00 MiB more unreleased")[2]
    assert "held by the global test_it.kept[0]" in summary
