"""Put the runtime under this process or its children, and listen to it."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from pytest_gpumem.dryrun import checkpoints, early_exit, placeholders, summary, values, world
from pytest_gpumem.dryrun.machines import Machine, parse_machine
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.patching import after_import

_Watcher = Callable[[str, str], None]

_MACHINE_VARIABLE = "GPUMEM_DRY_RUN_MACHINE"
UUID_FORMAT = "GPU-00000000-0000-0000-0000-%012x"  # also in runtime/runtime.h

_watcher: _Watcher | None = None


def active() -> Machine | None:
    """The machine that this process is a dry run of."""
    if sys.platform != "linux" or not hasattr(_process(), "gpumem_machine_name"):
        return None
    machine_name = _process().gpumem_machine_name
    machine_name.restype = ctypes.c_char_p
    name = machine_name().decode()
    return parse_machine(name) if name else None


def activate(machine: Machine, budget: int | None = None) -> None:
    """Make this process, which has not imported torch yet, and its children a dry run of `machine`.

    `budget` is the host memory for values. None is that of the dry run around this one, or the default.
    """
    current = active()
    if current == machine:
        if budget not in (None, values.budget()):
            os.environ.update(_value_settings(machine, budget))
        return
    if current is not None:
        raise GpumemError(
            f"This process is already a dry run of {current.name}: "
            f"ask for that, or start the dry run of {machine.name} outside it."
        )
    libraries, settings = _prepare(machine, budget)
    early = "torch was imported" if "torch" in sys.modules else _loaded_driver(libraries)
    if early:
        raise GpumemError(
            f"{early} before the dry run could start: "
            f"put `pytest-gpumem dry-run {machine.name} --` in front of your command."
        )
    before = dict(os.environ)
    os.environ.update(settings)  # the runtime reads its machine as it loads
    try:
        for library in libraries:
            ctypes.CDLL(str(library), os.RTLD_GLOBAL)
    except OSError as error:
        os.environ.clear()
        os.environ.update(before)
        raise GpumemError(
            f"The dry run's runtime did not load ({error}): "
            "delete its folder, or set GPUMEM_CACHE_DIR to a folder that allows programs."
        ) from None
    _start_hooks()


@cache
def resume() -> None:
    """For each Python that inherits a dry run. pytest_gpumem.pth calls this, in a venv twice."""
    if (machine := active()) is not None:
        _start_hooks()
        if world.VARIABLE in os.environ:
            world.start_with_torch()
        if (started := os.environ.get(summary.VARIABLE, "")).isdecimal():
            checkpoints.protect(int(started))
            after_import("torch", partial(summary.print_at_exit, machine))


def _start_hooks() -> None:
    values.start_with_torch()
    early_exit.start_with_torch()
    placeholders.start_with_safetensors()


def child_environment(machine: Machine, budget: int | None = None) -> dict[str, str]:
    """A whole environment, under which any command is a dry run of `machine`."""
    return {**os.environ, **_prepare(machine, budget)[1]}


def watch(callback: _Watcher | None) -> None:
    """Have `callback(kind, text)` called, on the thread where it happens. None stops it.

    - "read": an unknown value went to the host, and `text` says why it is unknown.
    - "unmodelled", "endless": the call `text` is about to fail; the second because a loop waits for a value.
    - Only the first time since this call: "cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE" (a workspace is not
      modelled), "workspace" (one was counted), "random" (numbers were drawn), "chosen" (indices that were
      spread evenly were read), "doubt" (another account's foreign kernel may have written an input) and
      "may-exit" (the call `text` is about to fail for a library other than torch).
    """
    global _watcher
    _watcher = callback
    if sys.platform == "linux" and hasattr(_process(), "gpumem_watch"):
        _process().gpumem_watch(_c_callback() if callback else None)


def managed_bytes() -> int:
    """How much managed memory this process has allocated so far."""
    count = _process().gpumem_managed_bytes
    count.restype = ctypes.c_size_t
    return int(count())


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _c_callback() -> object:
    """One for the life of the process, since another thread may be inside it when the watcher changes."""

    def forward(kind: bytes, name: bytes) -> None:
        if watcher := _watcher:
            watcher(kind.decode(), name.decode())

    atexit.register(watch, None)  # torch's destructors make calls after Python has gone
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(forward)


def _prepare(machine: Machine, budget: int | None) -> tuple[list[Path], dict[str, str]]:
    """The libraries to load, compiled if need be, and the variables to set."""
    from pytest_gpumem.dryrun import build, toolkit  # only a process that starts a dry run pays for these

    if sys.platform != "linux":
        raise GpumemError("A dry run needs Linux: run it in a Linux container, or in WSL.")
    cuda = toolkit.find_toolkit()
    _check_support(machine, cuda.version)
    folder = build.built_runtime(cuda)
    libraries = [folder / name for name in (build.RUNTIME, *build.ALIASES)]
    names = {library.name for library in libraries}
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [path for path in preloaded if Path(path).name not in names]
    return libraries, {
        **_value_settings(machine, budget),
        "LD_PRELOAD": ":".join([*map(str, libraries), *others]),
        _MACHINE_VARIABLE: _describe(machine),
        build.CACHE_VARIABLE: str(folder.parent),
        # No real GPU has these ids, so a real driver that is loaded by its path finds none.
        "CUDA_VISIBLE_DEVICES": ",".join(UUID_FORMAT % index for index in range(machine.count)),
        # This does away with NCCL's watchdog thread, which lets go of a collective's tensors by the clock.
        "TORCH_NCCL_BLOCKING_WAIT": os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),  # NVRTC takes seconds for each, and CI keeps this cache
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    }


def _value_settings(machine: Machine, budget: int | None) -> dict[str, str]:
    from pytest_gpumem.dryrun import build, toolkit

    budget, lack = values.budget() if budget is None else budget, ""
    try:
        if budget:
            build.built_values(toolkit.find_toolkit())
    except GpumemError as error:
        budget, lack = 0, str(error)
    # Inductor compiles what it reads into its code, so it has a cache for each way of reading.
    compiled = build.cache_folder() / "kernels" / f"{machine.gpu}{'' if budget else '-no-values'}"
    return {
        values.BUDGET_VARIABLE: str(budget),
        values.LACK_VARIABLE: lack or ("" if budget else os.environ.get(values.LACK_VARIABLE, "")),
        # Autotuning with no timings picks kernels at random. A real run must never inherit those choices.
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",  # a hit has no graph to compute values from
    }


def _describe(machine: Machine) -> str:
    """What read_machine() in runtime/devices.c parses."""
    return (
        f"{machine.name} {machine.count} {machine.capability} {machine.multiprocessors} "
        f"{machine.threads_per_multiprocessor} {machine.shared_memory} {machine.l2_cache} "
        f"{machine.capacity} {machine.product}"
    )


def _check_support(machine: Machine, cuda: tuple[int, int]) -> None:
    """Refuse what the real card would refuse."""
    if machine.capability < 75 and cuda >= (13, 0):
        needed = "CUDA 12"
    elif machine.capability >= 100 and cuda < (12, 8):
        needed = "CUDA 12.8 or later"
    else:
        return
    raise GpumemError(
        f"This torch is built for CUDA {cuda[0]}.{cuda[1]}, which doesn't run on a {machine.gpu}: "
        f"install a build for {needed}, or choose another GPU."
    )


def _loaded_driver(libraries: list[Path]) -> str | None:
    if hasattr(_process(), "cudaMalloc"):
        return "CUDA was loaded"
    for library in libraries:
        try:
            ctypes.CDLL(library.name, os.RTLD_NOLOAD)
        except OSError:
            continue
        return f"{library.name} was loaded"
    return None
