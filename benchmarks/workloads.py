"""The test suites that the benchmarks run, as source. DEVICE in the environment picks the device."""

_HEAD = """
import os, pytest, torch
from torch import nn
DEVICE = os.environ["DEVICE"]

def work(size):
    x = torch.ones(size, device=DEVICE)
    for _ in range(10):
        x = x * x + x
    assert x.shape == (size,)

def make_model():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=DEVICE)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.ones(2, 16, 32, device=DEVICE)
    for _ in range(10):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

_SMALL = """
@pytest.mark.parametrize("n", range({count}))
def test_small(n{fixture}):
    work(n + 1)
"""


def small_tests(count):
    """21 allocations each."""
    return _HEAD + "work(1)\n" + _SMALL.format(count=count, fixture="")


def small_model_tests(count):
    """Also small, but with a module and a backward pass, as most are."""
    return f"""{_HEAD}
def step():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(DEVICE)
    batch = torch.ones(4, 8, device=DEVICE)
    nn.functional.mse_loss(model(batch), batch).backward()
step()
torch._C._cuda_clearCublasWorkspaces()
@pytest.mark.parametrize("n", range({count}))
def test_model(n):
    step()
"""


def small_tests_beside(tensors, count):
    """The same, while a module's fixture holds tensors."""
    fixture = f"""
held = [torch.ones(8, device=DEVICE) for _ in range({tensors})]
@pytest.fixture(scope="module")
def tensors():
    return held
"""
    return _HEAD + fixture + _SMALL.format(count=count, fixture=", tensors")


def training(count, *, model_in_fixture=False):
    """Ten steps of a 6-layer transformer each. The import warms torch up, and leaves nothing behind."""
    fixture, model = (", model", "model") if model_in_fixture else ("", "make_model()")
    return f"""{_HEAD}
train(make_model())
if DEVICE == "cuda":
    torch._C._cuda_clearCublasWorkspaces()
@pytest.fixture
def model():
    return make_model()
@pytest.mark.parametrize("n", range({count}))
def test_training(n{fixture}):
    train({model})
"""


def no_gpu_work(count):
    return f"""{_HEAD}
work(1)
@pytest.mark.parametrize("n", range({count}))
def test_nothing(n):
    assert n >= 0
"""


def many_allocations(count):
    """A peak of 1,000,008 bytes, of which 8 stay."""
    return f"""{_HEAD}
kept = []
def test_long():
    for step in range({count} - 2):
        torch.empty(1, device=DEVICE)
        if step == 0:
            kept.append(torch.empty(2, device=DEVICE))
    torch.empty(250_000, device=DEVICE)
"""


def many_fixtures(count):
    """Ten tests that each use this many, of one tensor each."""
    fixture = "@pytest.fixture\ndef tensor{}():\n    return torch.ones(8, device=DEVICE)\n"
    names = "".join(f", tensor{n}" for n in range(count))
    return (
        _HEAD
        + "work(1)\n"
        + "".join(map(fixture.format, range(count)))
        + _SMALL.format(count=10, fixture=names)
    )


def many_regions(count):
    return f"""{_HEAD}
work(1)
def test_regions(gpumem):
    for n in range({count}):
        with gpumem.region(str(n)):
            work(n + 1)
"""


def many_ranks(count):
    """All alive at once. A fork spares each the import of torch, which would hide our part."""
    return f"""{_HEAD}
barrier = torch.multiprocessing.get_context("fork").Barrier({count})
def rank(number):
    work(number + 1)
    barrier.wait()
def test_ranks():
    torch.multiprocessing.start_processes(rank, nprocs={count}, start_method="fork")
"""
