"""Install from a wheel, an sdist and a git URL, and run a dry run with values and a child from each.

Each goes into an environment of its own, outside the checkout, that borrows this one's torch.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = """
import subprocess, sys
import pytest_gpumem

CHILD = "import torch; torch.empty(int(torch.ones(5, device='cuda').sum()) << 18, device='cuda')"

def test_child():
    assert pytest_gpumem.__file__.startswith(sys.prefix)
    subprocess.run([sys.executable, "-c", CHILD], check=True)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def peak_of_a_child(source, folder):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", source, cwd=folder)
    # A path in a .pth file brings none of that folder's own .pth files, so not the editable install.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "test_install.py").write_text(TESTS)
    run(folder / "env/bin/pytest-gpumem", "--version", cwd=folder)
    options = [
        "--gpumem-dry-run=h100",
        "--gpumem-strict",
        "--gpumem-max-peak=6M",
        "--gpumem-json=report.json",
    ]
    run(python, "-m", "pytest", "-q", "test_install.py", *options, cwd=folder)
    (test,) = json.loads((folder / "report.json").read_text())["tests"]
    return test["processes"]["python"]["peak"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "dist")
        run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", built, ROOT, cwd=scratch)
        sources = {"wheel": next(built.glob("*.whl")), "sdist": next(built.glob("*.tar.gz"))}
        for name, source in {**sources, "git": f"git+{ROOT.as_uri()}"}.items():
            Path(scratch, name).mkdir()
            if (peak := peak_of_a_child(source, Path(scratch, name))) != 5 << 20:
                sys.exit(f"From {name}: the child's peak is {peak}, not 5 MiB.")
            print(f"From {name}: the child's peak is exact.")
