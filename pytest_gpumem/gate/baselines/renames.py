"""Which test that has gone a new test is. Tests are given as `path::name`.

A match is plain when it is the only one from both sides. Parameters must keep their ids.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import TypeVar

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.definitions import parse

ROOTDIR = "<rootdir>"
"""What stands for the rootdir in a parameter's id."""

_ALIKE = 0.5
_CLEAR_LEAD = 0.1

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_Definition = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
Code = Mapping[str, tuple[str, ...]]
"""Functions, classes or files, each with the words of its body. It has none if the source is not at hand."""


def match_tests(gone: Collection[str], new: Collection[str]) -> dict[str, str]:
    """Map new tests to gone ones by their names, which is all that a baseline keeps of a test."""
    old_ids, new_ids = _ids_by_function(gone), _ids_by_function(new)

    def common_ids(now: str, was: str) -> Iterator[tuple[str, str]]:
        for each in new_ids[now]:
            if each in old_ids[was]:
                yield each, each
            elif ROOTDIR in each:  # the baseline may spell it out
                pattern = re.compile(".+".join(map(re.escape, each.split(ROOTDIR))))
                if len(found := list(filter(pattern.fullmatch, old_ids[was]))) == 1:
                    yield each, found[0]

    both = old_ids.keys() & new_ids.keys()
    functions = {name: name for name in both} | _match(
        {name: () for name in old_ids if name not in both},
        {name: () for name in new_ids if name not in both},
        {},
        lambda now, was: any(common_ids(now, was)),
    )
    return {now + ids[0]: was + ids[1] for now, was in functions.items() for ids in common_ids(now, was)}


def match_sources(tests: set[str], changed: Iterable[str], old: Path, new: Path) -> dict[str, str]:
    """Map today's tests to their names under the rootdir `old`, by the code in the `changed` files."""
    functions = set(map(function_of, tests))
    prefixes = ("test", *{function.rpartition("::")[2][:4] for function in functions})
    before: dict[str, tuple[str, ...]] = {}
    after: dict[str, tuple[str, ...]] = {}
    for path in (path for path in changed if path.endswith(".py")):
        for root, found in ((old, before), (new, after)):
            found.update(_tests_written_in(root, path, prefixes))
    matches: dict[str, str] = {}
    for kind in ("Module", "ClassDef", "FunctionDef"):
        matches |= _match(
            {name: code[1:] for name, code in before.items() if code[0].endswith(kind) and name not in after},
            {name: code[1:] for name, code in after.items() if code[0].endswith(kind) and name not in before},
            dict(matches),
            lambda now, was: _likeness(after[now][1:], before[was][1:]) >= _ALIKE,
        )
    renamed = {}
    for test in tests:
        # A test that is inherited or generated goes with its class or its file.
        outer = [name for name in nesting(function_of(test)) if name in matches]
        if outer and (was := matches[outer[-1]] + test.removeprefix(outer[-1])) not in tests:
            renamed[test] = was
    claims = _grouped(renamed, renamed.__getitem__)
    # Where a file's match and a function's both lead to one test, the function's counts.
    return {max(names, key=lambda name: function_of(name) in matches): was for was, names in claims.items()}


def _match(
    gone: Code, new: Code, moved_from: dict[str, str], may_match: Callable[[str, str], bool]
) -> dict[str, str]:
    """Try the plainest signs first. Each match takes both names out of the later rounds.

    `moved_from` has the files that are known to have moved. Those that the matches show are added.
    """
    matches: dict[str, str] = {}
    code = {**gone, **new}

    def file(name: str) -> str:
        path = name.partition("::")[0]
        return moved_from.get(path, path) if name in new else path

    def groups(sign: Callable[[str], Hashable]) -> list[tuple[list[str], list[str]]]:
        olds = _grouped(gone.keys() - matches.values(), sign)
        return [(news, olds[key]) for key, news in _grouped(new.keys() - matches.keys(), sign).items()]

    def likeness(now: str, was: str) -> float:
        names = (re.sub(r"(?i)\btest_?", "", name.partition("::")[2] or name) for name in (now, was))
        return _likeness(*names) + (_likeness(code[now], code[was]) if code[now] else 0)

    signs: list[Callable[[str], Hashable]] = [
        lambda name: name.rpartition("/")[2],  # its file is in another folder
        lambda name: name.partition("::")[2],  # it is in another file
        lambda name: (file(name), name.partition("::")[2]),  # its file has another name
        lambda name: (file(name), name.rpartition("::")[2]),  # it is in another class
        lambda name: code[name] or name,  # only its name and its place have changed
    ]
    for sign in signs:
        for news, olds in groups(sign):
            if len(news) == len(olds) == 1 and may_match(news[0], olds[0]):
                matches[news[0]] = olds[0]
        gone_files = {name.partition("::")[0] for name in gone}
        for now, was in sorted(matches.items()):
            if now.partition("::")[0] not in gone_files:
                moved_from.setdefault(now.partition("::")[0], was.partition("::")[0])
    for news, olds in groups(file):
        scores = {(now, was): likeness(now, was) for now in news for was in olds if may_match(now, was)}
        by_name = _grouped(scores, lambda pair: pair[0]) | _grouped(scores, lambda pair: pair[1])
        for (now, was), score in scores.items():
            rivals = (scores[pair] for pair in (*by_name[now], *by_name[was]) if pair != (now, was))
            if all(score >= max(_ALIKE, rival + _CLEAR_LEAD) for rival in rivals):
                matches[now] = was
    return matches


def _likeness(one: Sequence[str], other: Sequence[str]) -> float:
    return SequenceMatcher(None, one, other).ratio()


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> defaultdict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _ids_by_function(tests: Iterable[str]) -> dict[str, set[str]]:
    groups = _grouped(tests, function_of)
    return {name: {test.removeprefix(name) for test in group} for name, group in groups.items()}


def function_of(test: str) -> str:
    """Drop a test's parameters. Its path may have brackets too."""
    path, separator, name = test.partition("::")
    return path + separator + name.partition("[")[0]


def _tests_written_in(root: Path, path: str, prefixes: tuple[str, ...]) -> Code:
    """Return the file, its classes and its test functions. The first word of each says which it is."""
    found = {
        f"{path}::{name}".removesuffix("::"): node
        for name, node in definitions(root / path).items()
        if isinstance(node, ast.Module | ast.ClassDef) or name.rpartition("::")[2].startswith(prefixes)
    }
    if "test" not in Path(path).name and not any("::test" in name for name in found):
        return {}
    return {
        name: (type(node).__name__, *re.findall(r"\w+", " ".join(map(ast.unparse, node.body))))
        for name, node in found.items()
    }


def definitions(file: Path) -> dict[str, _Definition]:
    """Return a file's functions and classes, also those under an `if`, and itself under the empty name."""

    def inside(node: ast.AST, prefix: str) -> Iterator[tuple[str, _Definition]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield prefix + child.name, child
            if isinstance(child, ast.ClassDef):
                yield from inside(child, f"{prefix}{child.name}::")
            elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
                yield from inside(child, prefix)

    module = parse("".join(stdlib.source_lines(str(file))))
    return {"": module, **dict(inside(module, ""))} if module.body else {}


def nesting(name: str) -> list[str]:
    """Return `A`, then `A::b`."""
    parts = name.split("::")
    return ["::".join(parts[: count + 1]) for count in range(len(parts))]
