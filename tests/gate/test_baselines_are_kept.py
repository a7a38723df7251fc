"""No baseline is lost, and none that exists goes unused in silence."""

import os

import pytest

MIB = 1 << 20
SOURCE = """
    import os
    setting = os.environ.get
    def test_one(gpumem):
        with gpumem.region(setting("REGION", "forward")): block(int(setting("INNER", 1)) * MIB)
        block(16 * MIB)
    if not setting("HIDDEN"):
        def test_two():
            if not setting("ELSEWHERE"): block(int(setting("TIMES", 1)) * 2 * MIB)
"""


@pytest.fixture
def file(best):
    best.write(SOURCE, "tests/test_it.py")
    best.gate("--gpumem-update").expect(passed=2)
    return best.baseline_file("tests/test_it")


@pytest.mark.parametrize(
    ("folder", "variable", "options"),
    [
        ("tests", "NONE", ["--gpumem-prune", "--rootdir=.", "--gpumem-baselines=../baselines"]),
        (".", "NONE", ["--gpumem-prune", "-opython_functions=test_one"]),
        (".", "HIDDEN", ["--gpumem-prune"]),
        (".", "ELSEWHERE", ["--gpumem-update"]),
        (".", "ELSEWHERE", ["--gpumem-update", "--gpumem-strict"]),
        (".", "ELSEWHERE", ["--gpumem-ratchet"]),
    ],
)
def test_what_a_run_did_not_see_stays_as_it_was(best, file, monkeypatch, folder, variable, options):
    before = file.read_bytes()
    monkeypatch.chdir(folder)
    monkeypatch.setenv(variable, "1")
    best.gate(*options)
    assert file.read_bytes() == before


def test_a_renamed_region_is_named_and_fails_strict(best, file, monkeypatch):
    monkeypatch.setenv("REGION", "fwd")
    monkeypatch.setenv("INNER", "8")
    assert "region 'forward' has a baseline and did not run" in best.gate().expect(passed=2).words
    best.gate("--gpumem-strict").expect(passed=1, failed=1)
    best.gate("--gpumem-strict", "--gpumem-update").expect(passed=2)
    assert best.entries("tests/test_it")["test_one"]["regions"] == {"fwd": {"peak": 8 * MIB}}


def test_a_linked_folder_is_used(best, file, monkeypatch):
    file.parent.symlink_to(file.parent.rename(best.path / "shared"))
    monkeypatch.setenv("TIMES", "8")
    best.gate().expect(passed=1, failed=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_text(""), "test_it.yaml has no entries"),
        (lambda file: file.rename(file.with_suffix(".yml")), "test_it.yml is not read. Rename it"),
        (lambda file: (file.unlink(), file.symlink_to("gone")), "test_it.yaml is a link to nothing"),
    ],
)
def test_a_file_that_gates_nothing_is_named_and_fails_strict(best, file, damage, message):
    damage(file)
    assert message in best.gate().expect(passed=2).words
    assert best.gate("--gpumem-strict", "--gpumem-max-peak=1G").expect(passed=2).code == 1


def test_an_update_keeps_the_files_mode(best, file, monkeypatch):
    file.chmod(0o640)
    monkeypatch.setenv("TIMES", "8")
    assert "1 changed" in best.gate("--gpumem-update").output
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_region_named_after_a_file_that_is_not_utf8_can_be_read_back(best, monkeypatch):
    monkeypatch.setitem(os.environ, "REGION", os.fsdecode(b"caf\xe9.png"))
    best.write(SOURCE)
    best.run("--gpumem-update").expect(passed=2)
    assert set(best.run("--gpumem-strict").expect(passed=2).each("status").values()) == {"ok"}
