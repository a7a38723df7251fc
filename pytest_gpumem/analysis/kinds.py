"""What memory is: weights, gradients, optimizer state, activations or temporaries.

A stack tells the phase and the module, and a lifetime tells what is kept from what is temporary. Whatever
these don't tell is `other`.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import groupby, repeat
from typing import Literal, NamedTuple, get_args

from pytest_gpumem.analysis.profile import Profile, lifetimes_of
from pytest_gpumem.analysis.sites import SiteFinder, once_per_stack
from pytest_gpumem.trace import RUNS_A_TEST, Frame, Stack

MemoryKind = Literal["weights", "gradients", "optimizer", "activations", "temporaries", "other"]
MEMORY_KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)
Phase = Literal["forward", "backward", "optimizer", "building", ""]

LEAST_OF_A_GRAPH = 8
"""Fewer tensors than this that go together may be a function's locals or its results."""

_IN_TORCH = re.compile(r"(?:^|.*/)torch/(.*)")
_CONTAINERS = ("Sequential", "DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule")
_PASS_CALLS_ON = ("utils/_device.py", "nn/functional.py")
_CASTS_ITS_WEIGHT = ("nn/modules/linear.py", "nn/modules/conv.py")
_ZERO_3 = "deepspeed/runtime/zero/partition_parameters.py"
# Functions that put weights on a device, in torch and in the Hugging Face libraries.
_LOADERS = frozenset(
    {"reset_parameters", "_load_from_state_dict", "fully_shard", "distribute_tensor"}
    | {"from_pretrained", "_materialize_copy", "set_module_tensor_to_device"}
    | {"prepare_model_for_kbit_training", "cast_adapter_dtype"}
)


class Origin(NamedTuple):
    """What a stack tells."""

    phase: Phase = ""
    kind: MemoryKind | None = None
    """Where the lifetime makes no difference."""
    modules: tuple[str, ...] = ()
    """Their classes, outermost first."""
    in_torch: str = ""
    """The innermost frame, as `optim/adam.py::_init_group`, if it is torch's."""


class Pass(NamedTuple):
    phase: Phase
    events: range


class Autograd(NamedTuple):
    """What a live recording knows, and a file doesn't."""

    backward_calls: Sequence[range]
    has_unused_graph: bool
    """Whether it built a graph after its last backward pass."""


class Kinds:
    """The kind of each allocation in a profile that has stacks and addresses."""

    def __init__(
        self,
        profile: Profile,
        finder: SiteFinder,
        autograd: Autograd | None = None,
        older: Iterable[tuple[int, Stack]] = (),
    ) -> None:
        """`older` has the size and the stack of what fixtures hold."""
        assert profile.log.stacks is not None
        self.profile, self._stacks, self._sizes = profile, profile.log.stacks, profile.log.sizes
        self.lifetimes = lifetimes_of(profile)
        self._origin = once_per_stack(lambda stack: origin_of(stack, finder))
        self.origins = {index: self._origin(self._stacks[index]) for index in self.lifetimes}
        self._autograd = autograd
        self.backward = list(self._backward_passes())
        self._backward_starts = [events.start for events in self.backward]
        self.backward_around = {event: events for events in self.backward for event in events}.get
        self.passes = self._passes()
        self.unused_graph: list[int] = []
        """Activations that no backward pass follows."""
        self.kinds: dict[int, MemoryKind] = dict.fromkeys(self.lifetimes, "other")
        if self.passes:
            self._classify()
            self._find_casts(older)

    def totals(self, allocations: Iterable[int]) -> dict[str, int]:
        sizes: dict[str, int] = dict.fromkeys(MEMORY_KINDS, 0)
        for index in allocations:
            sizes[self.kinds[index]] += self._sizes[index]
        return sizes

    def by_module(self, allocations: Iterable[int]) -> Counter[tuple[str, ...]]:
        sizes: Counter[tuple[str, ...]] = Counter()
        for index in allocations:
            sizes[self.origins[index].modules] += self._sizes[index]
        # What a checkpoint recomputes lacks the modules around it.
        for path in sorted(filter(None, sizes), key=len):
            longer = (each for each in self._paths if len(each) > len(path) and each[-len(path) :] == path)
            if whole := next(longer, None):
                sizes[whole] += sizes.pop(path)
        return sizes

    @cached_property
    def _paths(self) -> list[tuple[str, ...]]:
        return sorted(
            {origin.modules for origin in self.origins.values()}, key=lambda path: (-len(path), path)
        )

    # The passes.

    def _backward_passes(self) -> Iterator[range]:
        if self._autograd is not None:
            end = 0
            for events in self._autograd.backward_calls:
                if events.start >= end:  # not one inside another
                    yield events
                    end = events.stop
        elif any(self._stacks[index] for index in self.lifetimes):
            for is_backward, run in groupby(self.lifetimes, lambda index: _is_backward(self._stacks[index])):
                made = list(run)
                if is_backward:
                    yield range(made[0], self._end_by_frees(made[-1]))

    def _end_by_frees(self, last: int) -> int:
        """A snapshot may have the stacks of frees too. An empty one is then that of autograd's thread."""
        for index in range(last + 1, self.profile.end):
            if self._sizes[index] > 0:
                break
            if not _is_backward(self._stacks[index]):
                return index
        return last + 1

    def _passes(self) -> list[Pass]:
        """Each lasts until the next allocation of another."""

        def phase_of(index: int) -> tuple[Phase, int]:
            around = self.backward_around(index)
            return ("backward", around.start) if around else (self.origins[index].phase, 0)

        starts: list[tuple[Phase, int]] = []
        for (phase, _), run in groupby(self.lifetimes, phase_of):
            if phase == "backward":
                # The loss, and the code between modules, count as part of its forward pass.
                since = []
                while starts and starts[-1][0] in ("forward", ""):
                    since.append(starts.pop())
                starts += [each for each in reversed(since) if each[0] == "forward"][:1]
            starts.append((phase, next(run)))
        stops = [*(start for _, start in starts[1:]), self.profile.end]
        return [
            Pass(phase, self.backward_around(start) or range(start, stop))
            for (phase, start), stop in zip(starts, stops, strict=False)
            if phase
        ]

    def made_in(self, events: range) -> list[int]:
        return list(filter(self.lifetimes.__contains__, events))

    # The kinds.

    def _classify(self) -> None:
        for phase, events in self.passes:
            made = self.made_in(events)
            if phase == "backward":
                self._classify_backward(made, events)
            elif phase == "optimizer":
                self._classify_step(made, events)
            elif phase == "forward" and events.stop < self.profile.end:
                self._mark("temporaries", (index for index in made if self.lifetimes[index] <= events.stop))
            elif phase == "forward":  # what goes after its last allocation may be its results
                self._mark("temporaries", (index for index in made if self.lifetimes[index] <= made[-1]))
        outside = [
            index
            for index, origin in self.origins.items()
            if origin.phase in ("forward", "") and not self.backward_around(index)
        ]
        self._mark("activations", (index for index in outside if self.backward_around(self.lifetimes[index])))
        self._find_graphs([index for index in outside if self.origins[index].phase])
        self.kinds.update((index, origin.kind) for index, origin in self.origins.items() if origin.kind)

    def _mark(self, kind: MemoryKind, allocations: Iterable[int]) -> None:
        self.kinds.update(dict.fromkeys(allocations, kind))

    def _classify_backward(self, made: list[int], events: range) -> None:
        for index in made:
            self.kinds[index] = "temporaries" if self.lifetimes[index] < events.stop else "gradients"
        # A checkpoint's forward pass runs again in here.
        runs = [list(run) for _, run in groupby(made, self._is_recomputed)]
        for run, following in zip(runs, [*runs[1:], [events.stop]], strict=True):
            if self._is_recomputed(run[0]):
                self._mark("activations", (index for index in run if self.lifetimes[index] > following[0]))

    def _is_recomputed(self, index: int) -> bool:
        # On CUDA, the frames of backward's caller come with none of torch's.
        return self.origins[index].phase == "forward" and any(map(_runs_forward, self._stacks[index]))

    def _classify_step(self, made: list[int], events: range) -> None:
        """With nothing after it, the frees of its temporaries can't be told from those at the test's end."""
        is_last = events.stop == self.profile.end
        for index in made:
            freed_at, in_torch = self.lifetimes[index], self.origins[index].in_torch
            if freed_at >= events.stop:
                self.kinds[index] = "optimizer"
            elif (
                not is_last
                or freed_at <= made[-1]
                or (in_torch.startswith("optim/") and "sgd" not in in_torch)
            ):
                self.kinds[index] = "temporaries"

    def _find_graphs(self, forward: list[int]) -> None:
        """A graph that no backward pass frees goes all at once, or stays."""
        allocations = list(self.lifetimes)
        together: defaultdict[int, list[int]] = defaultdict(list)
        for index in forward:
            if self.kinds[index] != "activations":
                together[bisect_right(allocations, self.lifetimes[index])].append(index)
        last_backward = self._backward_starts[-1] if self.backward else -1
        has_unused = self._autograd is not None and self._autograd.has_unused_graph
        for group in together.values():
            unused = [index for index in group if has_unused and index > last_backward]
            retained = [index for index in group if self._outlives_a_backward(index)]
            for members in (members for members in (unused, retained) if len(members) >= LEAST_OF_A_GRAPH):
                self._mark("activations", members)
            self.unused_graph += unused if len(unused) >= LEAST_OF_A_GRAPH else ()

    def _outlives_a_backward(self, index: int) -> bool:
        following = bisect_right(self._backward_starts, index)
        return following < len(self.backward) and self.lifetimes[index] >= self.backward[following].stop

    def _find_casts(self, older: Iterable[tuple[int, Stack]]) -> None:
        """Under autocast a layer first makes copies of its weight and bias, of half their size."""
        weights = {size for size, stack in older if self._origin(stack).kind == "weights"}
        weights.update(self._sizes[index] for index, kind in self.kinds.items() if kind == "weights")
        calls = []
        for _, run in groupby(self.lifetimes, self._stacks.__getitem__) if weights else ():
            *copies, result = run
            origin = self.origins[result]
            if origin.phase == "forward" and origin.in_torch.startswith(_CASTS_ITS_WEIGHT):
                # In a Sequential, layers in a row have one stack.
                calls.append([index for index in copies if 2 * self._sizes[index] in weights])
        # A result can have such a size by chance, but not in nearly every layer.
        if sum(map(bool, calls)) >= 0.8 * len(calls):
            self._mark("weights", (index for copies in calls for index in copies))


def origin_of(stack: Stack, finder: SiteFinder) -> Origin:
    phase: Phase = ""
    modules: list[str] = []
    is_gathered = False
    # Most frames tell nothing, and no Python runs for those.
    for told in filter(None, map(_told_by, stack, repeat(finder))):
        if told.is_outermost:
            break
        phase, is_gathered = phase or told.phase, is_gathered or told.gathers_weights
        # One of torch's layers counts for the module around it.
        if told.module and (modules or not told.is_a_layer) and told.module not in modules[-1:]:
            modules.append(told.module)
    inner = next((each for each in stack if not each.file.endswith(_PASS_CALLS_ON)), Frame("", 0, ""))
    in_torch = f"{path}::{inner.function}" if (path := _path_in_torch(inner.file)) else ""
    kind = "weights" if is_gathered else _kind_of(phase, in_torch)
    return Origin(phase, kind, tuple(reversed(modules)), in_torch)


class _ToldByFrame(NamedTuple):
    phase: Phase
    module: str | None
    is_a_layer: bool
    gathers_weights: bool
    is_outermost: bool


@lru_cache(maxsize=1 << 14)
def _told_by(frame: Frame, finder: SiteFinder) -> _ToldByFrame | None:
    path, module = _path_in_torch(frame.file), finder.module_class(frame)
    told = _ToldByFrame(
        _phase_of(frame, path, module),
        None if module in _CONTAINERS else module,
        is_a_layer=bool(module) and path.startswith("nn/") and "transformer" not in path,
        gathers_weights=("unshard" in frame.function and "fsdp" in path) or frame.file.endswith(_ZERO_3),
        is_outermost=frame.function in ("_engine_run_backward", RUNS_A_TEST),
    )
    return told if any(told) else None


def _phase_of(frame: Frame, path: str, module: str | None) -> Phase:
    if path.startswith("optim/"):
        return "optimizer"
    if frame.function in _LOADERS or (path == "nn/modules/module.py" and frame.function == "_apply"):
        return "building"
    if frame.function == "__init__" and (module or path.startswith(("nn/", "distributed/fsdp/"))):
        return "building"
    return "forward" if frame.function == "forward" or _runs_forward(frame) else ""


def _kind_of(phase: Phase, in_torch: str) -> MemoryKind | None:
    if in_torch in (
        "nn/parallel/distributed.py::_ddp_init_helper",
        "nn/parallel/distributed.py::_pre_forward",
    ):
        return "gradients"
    if phase == "optimizer":
        return "optimizer" if in_torch.endswith("::_init_group") else None
    return "weights" if phase == "building" and not in_torch.startswith("nn/init.py") else None


def _runs_forward(frame: Frame) -> bool:
    return frame.function in ("_call_impl", "recompute_fn") and bool(_path_in_torch(frame.file))


def _is_backward(stack: Stack) -> bool:
    """In a file. On a GPU, autograd's thread has no Python frames, or only those that torch has called."""
    if not stack or _path_in_torch(stack[-1].file).startswith(
        ("autograd/", "utils/checkpoint", "distributed/fsdp")
    ):
        return True
    return any(frame.function == "_engine_run_backward" for frame in stack)


@cache
def _path_in_torch(file: str) -> str:
    found = _IN_TORCH.match(file.replace("\\", "/"))
    return found[1] if found else ""
