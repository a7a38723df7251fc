"""Act when a module has been imported. Importing torch ourselves would cost seconds, in every process."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_actions: dict[str, list[Callable[[], None]]] = {}


def after_import(name: str, action: Callable[[], None]) -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _actions.setdefault(name, []).append(action)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _actions else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                for action in _actions.pop(name, ()):
                    action()

            vars(spec.loader)["exec_module"] = execute_then_act
        return spec
