"""Search for what keeps an allocation alive: breadth first, from the roots that a user would know."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

from pytest_gpumem import stdlib
from pytest_gpumem.capture.holders import tensors
from pytest_gpumem.capture.holders.paths import Cause, spell_path
from pytest_gpumem.gc_pause import collector_paused

SEARCH_SECONDS = 5.0

_GLOBAL = "the global "
_LEAVES = frozenset({str, bytes, int, float, bool, complex, type(None), CodeType})
# Through these everything reaches everything.
_RUNNER_PACKAGES = ("_pytest", "pluggy", "pytest_gpumem", "xdist", "execnet")


class Held(NamedTuple):
    tensor: str | None
    """Dtype and shape."""
    path: str | None
    causes: tuple[Cause, ...] = ()


def find_holders(
    addresses: Collection[int], roots: Mapping[str, object], is_users: Callable[[str], bool]
) -> dict[int, Held]:
    """`roots` are searched first, with the user's modules; then all other modules."""
    with collector_paused(), tensors.unobserved():
        modules = {
            name: module for name, module in list(stdlib.modules.items()) if type(module) is ModuleType
        }
        modules = {name: module for name, module in modules.items() if not name.startswith(_RUNNER_PACKAGES)}
        own = {
            name: module
            for name, module in modules.items()
            if is_users(str(vars(module).get("__file__") or "<"))
        }
        search = _Search(
            set(addresses),
            {id(vars(module)) for module in stdlib.modules.values() if type(module) is ModuleType},
        )
        search.run({**roots, **_globals_of(own)}, within=own.keys())
        search.run(
            _globals_of({name: module for name, module in modules.items() if name not in own}), within=None
        )
        found = search.found
        if len(found) < len(addresses):
            for tensor in tensors.live_tensors():
                if (address := tensors.address_of(tensor)) is not None and address in addresses:
                    found.setdefault(address, Held(tensors.describe(tensor), None))
    return found


def _globals_of(modules: Mapping[str, ModuleType]) -> dict[str, object]:
    roots = {}
    for module_name, module in modules.items():
        for name, value in list(vars(module).items()):
            if name != "__builtins__":
                roots[f"{_GLOBAL}{module_name}.{name}"] = value
    # A class or function is best known by the module that defines it.
    return dict(sorted(roots.items(), key=lambda root: _is_imported(*root)))


def _is_imported(label: str, value: object) -> bool:
    defined = issubclass(type(value), type) or type(value) is FunctionType
    return defined and not label.startswith(f"{_GLOBAL}{getattr(value, '__module__', '')}.")


class _Search:
    def __init__(self, wanted: set[int], module_dicts: set[int]) -> None:
        self.found: dict[int, Held] = {}
        self._wanted = wanted
        self._module_dicts = module_dicts
        self._deadline = stdlib.monotonic() + SEARCH_SECONDS
        # Each object is kept, so that the id of a temporary one is not used twice.
        self._parents: dict[int, tuple[object, object, str | None]] = {}
        self._put_off: list[object] = []

    def run(self, roots: Mapping[str, object], within: Collection[str] | None) -> None:
        """Classes and functions from modules not `within` wait for the next run."""
        queue = deque(self._put_off)
        self._put_off = []
        for label, root in roots.items():
            self._reach(root, _ROOT, label, queue)
        while queue and self._wanted and stdlib.monotonic() < self._deadline:
            thing = queue.popleft()
            kind = type(thing)
            if (
                within is not None
                and issubclass(kind, type)
                and getattr(thing, "__module__", None) not in within
            ):
                self._put_off.append(thing)
                continue
            if tensors.is_tensor(thing):
                self._check(thing)
            for name, child in tensors.hidden_references(thing):
                self._reach(child, thing, name, queue)
            for child in _referents(thing):
                self._reach(child, thing, None, queue)

    def _reach(self, thing: object, parent: object, name: str | None, queue: deque[object]) -> None:
        kind = type(thing)
        if kind in _LEAVES or id(thing) in self._parents or id(thing) in self._module_dicts:
            return
        if not issubclass(kind, ModuleType) and not str(kind.__module__).startswith(_RUNNER_PACKAGES):
            self._parents[id(thing)] = thing, parent, name
            queue.append(thing)

    def _check(self, tensor: object) -> None:
        address = tensors.address_of(tensor)
        if address is None or address not in self._wanted:
            return
        self._wanted.remove(address)
        steps: list[tuple[object, str | None]] = []
        thing = tensor
        while thing is not _ROOT:
            _, parent, name = self._parents[id(thing)]
            steps.append((thing, name))
            thing = parent
        path, causes = spell_path(steps[::-1])
        if str(steps[-1][1]).startswith(_GLOBAL):
            causes = ("global", *causes)
        self.found[address] = Held(tensors.describe(tensor), path, causes)


_ROOT = object()


def _referents(thing: object) -> list[object]:
    if type(thing) is FrameType:  # a finished frame's callers are pytest's
        return [child for child in stdlib.get_referents(thing) if type(child) is not FrameType]
    return stdlib.get_referents(thing)
