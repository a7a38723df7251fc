"""Each command in the docs is run as it is written, here or by another test.

A `console` block runs on the examples, and shows real output. An `sh` block runs in a small project.
"""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
ELSEWHERE = {
    "pip install": ".ci/check_installs.py",
    "python benchmarks/": "by hand, since they time things",
    "pytest examples/dry_run": "tests/dryrun/test_large_examples.py",
}
RUN_BY_TESTS_OF_REVISIONS = "pull-requests.md"

LIBRARY = "import os, torch\n" + "\n" * 8 + "def step(device):\n"
LIBRARY += "    return torch.ones(int(os.getenv('SIZE', 1)) << 18, device=device)\n"  # on line 11
TEST = """
import lib, torch
def test_step():
    lib.step("cuda" if torch.cuda.is_available() else "cpu")
"""
TRAIN = """
import os, torch
if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    torch.distributed.all_reduce(torch.ones(1, device="cuda"))
    torch.distributed.destroy_process_group()
torch.cuda.memory._record_memory_history(stacks="python")
torch.ones(8, device="cuda")
for name in ("snapshot", "before", "after"):
    torch.cuda.memory._dump_snapshot(f"{name}.pickle")
"""
TRACES = (
    "pytest --gpumem-ops --gpumem-traces=kept && cp kept/*.trace.json TRACE && gzip -c TRACE > trace.json.gz"
)
BEFORE = {
    "ci.md": "pytest --gpumem-update && { SIZE=2 pytest --gpumem-json=shards/1.json; test $? = 1; }",
    "html-report.md": f"{TRACES} && mkdir traces && cp TRACE traces/NAME.trace.json",
    "recorded-traces.md": f"{TRACES} && pytest-gpumem dry-run h100 -- python train.py",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if not line.startswith(tuple(ELSEWHERE))]


@pytest.fixture
def shell(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ours = ("LD_PRELOAD", "GPUMEM_DRY_RUN", "PYTEST_", "GITHUB_ACTIONS")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "CUDA_VISIBLE_DEVICES": "",
        "COLUMNS": "80",
        "USE_HUB_KERNELS": "0",
        "PYTEST_ADDOPTS": "--maxprocesses=2 -pno:randomly",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda command: subprocess.run(["bash", "-c", command], cwd=tmp_path, env=environment, **pipes)


PAGES = [
    page for page in sorted(DOCS.rglob("*.md")) if commands(page) and page.name != RUN_BY_TESTS_OF_REVISIONS
]


@pytest.mark.very_slow
@pytest.mark.dryrun
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_work(page, tmp_path, shell):
    (tmp_path / "tests/distributed").mkdir(parents=True)
    files = {"lib.py": LIBRARY, "tests/distributed/test_it.py": TEST, "train.py": TRAIN, "conftest.py": ""}
    for name, text in {**files, "pytest.ini": ""}.items():
        (tmp_path / name).write_text(text)
    for command in ["git init -q", BEFORE.get(page.name, ""), *commands(page)]:
        done = shell(command)
        expected = 1 if command.startswith("pytest-gpumem report") else 0  # that job had failed
        assert done.returncode == expected, f"{command}\n{done.stdout}"


@pytest.mark.very_slow
@pytest.mark.dryrun
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("guide/*.md"))], ids=lambda page: page.name
)
def test_the_guide_shows_what_its_commands_print(page, tmp_path, shell):
    if page.name == "fitting.md" and importlib.util.find_spec("peft") is None:
        pytest.skip("needs peft")
    for folder in ("examples", "baselines"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "pytest.ini").write_text("[pytest]")
    commit = "git -c user.name=Test -c user.email=test@example.com commit -qm Start"
    assert shell(f"git init -qb main && git add . && {commit}").returncode == 0
    for change in blocks(page, "diff"):
        old, new = (line[1:] for line in change.splitlines())
        model = tmp_path / "examples/tiny_gpt.py"
        model.write_text(model.read_text("utf-8").replace(old, new), "utf-8")
    steps = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    assert steps
    for command, _, shown in (step.partition("\n") for step in steps):
        done = shell(command)
        assert done.returncode == (" over the " in shown), done.stdout
        # `...` stands for any lines, and so do the start and the end.
        parts = (re.escape(part) for part in shown.split("...\n"))
        assert re.search("^" + "(?:.*\n)*?".join(parts), done.stdout, re.MULTILINE), done.stdout
