import gc
import gzip
import os
import subprocess
import sys

import pytest
from trace_samples import MIB, chrome, every_format, memory, span, training_step

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.measuring.recorded import load


@pytest.mark.parametrize(("name", "content"), every_format().items(), ids=list(every_format()))
def test_formats_are_told_apart_by_content_gzipped_or_not(saved, name, content):
    trace = load(saved(content))
    assert name.startswith(trace.source)
    assert trace.peak > 0
    assert load(saved(gzip.compress(content))) == trace
    assert gc.isenabled()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_that_windows_saved(saved, encoding):
    assert load(saved(training_step().decode().encode(encoding))).peak == 12 * MIB


def test_peak_is_the_highest_gpus_and_the_rest_are_sums(saved):
    trace = load(saved(chrome(memory(1, 8, 1), memory(2, 4, 1, index=1), memory(3, 99, 1, kind=0))))
    assert (trace.peak, trace.unreleased, trace.unreleased_count) == (8, 12, 2)


def test_host_memory_counts_only_in_a_run_with_no_gpu(saved):
    assert load(saved(chrome(memory(1, 8, 1, kind=0)))).peak == 8
    trace = load(saved(chrome(memory(1, 8, 1, kind=0), span("kernel", "k", 0, 1))))
    assert (trace.peak, trace.unreleased, trace.devices["cpu"].peak) == (None, None, 8)
    assert "only host memory" in trace.notes[0]


def fill(folder, files):
    """Write files, oldest first."""
    for age, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, (age, age))


def test_a_folder_means_its_newest_trace(tmp_path):
    newer = {"run/2/a.json": chrome(memory(1, 8, 1)), "config.json": b'{"lr": 1}', "log.txt": b""}
    fill(tmp_path, {"z.json": training_step(), **newer})
    trace = load(tmp_path)
    assert trace.peak == 8
    assert "a.json" in trace.notes[0]


def test_an_older_trace_does_not_stand_in_for_a_damaged_one(tmp_path):
    fill(tmp_path, {"old.json": training_step(), "new.json": training_step()[:500]})
    with pytest.raises(GpumemError, match=r"new\.json is truncated"):
        load(tmp_path)


def test_nothing_imports_torch_or_pytest(saved):
    script = """if True:
        import sys
        sys.modules.update(torch=None, pytest=None, numpy=None)
        from pytest_gpumem.cli import main
        for path in sys.argv[1:]:
            for words in ["show"], ["ops"], ["html", "-o", path + ".html"], ["timeline", "-o", path + ".out"]:
                assert main([*words, path]) == 0
    """
    paths = [saved(content) for content in every_format().values()]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
