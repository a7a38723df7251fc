"""One self-contained page, for a run or a trace. Its scripts draw it, and write data only as text."""

import json
from base64 import b64encode
from hashlib import sha256
from html import escape
from importlib.resources import files

from msgspec.structs import asdict

from pytest_gpumem.analysis.detail import FOR_A_TRACE, describe
from pytest_gpumem.analysis.profile import profile_trace
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.gate.results import Problem, Run
from pytest_gpumem.report.causes import URGENT, Group, count_of, groups_of, problems_by_cause
from pytest_gpumem.report.html.rows import Row, packed, places_of, rows_of
from pytest_gpumem.text_files import encodable
from pytest_gpumem.trace import Trace

_SCRIPTS = (
    "dom",
    "units",
    "table",
    "links",
    "list",
    "causes",
    "chart",
    "operators",
    "sections",
    "detail",
    "main",
)


def run_page(run: Run) -> str:
    facts = [f"platform {run.platform}", f"torch {run.torch}", run.device]
    for label, value in (("rank", run.rank), ("as rank 0 of", run.world_size), ("against", run.against)):
        if value is not None:
            facts.append(f"{label} {value}")
    rows = rows_of(run)
    is_merged = len({row["platform"] for row in rows}) > 1
    return _page(
        "pytest-gpumem report",
        facts,
        run.notes,
        dry_run=run.dry_run,
        failed=run.failed,
        tests=rows,
        causes=causes_of(run),
        failed_otherwise=failed_otherwise(run),
        is_merged=is_merged,
    )


def trace_page(trace: Trace, title: str, finder: SiteFinder) -> str:
    profiles = profile_trace(trace)
    subject = {
        "devices": {device: asdict(profile.figures) for device, profile in profiles.items()},
        "picture": packed(describe(trace, profiles, finder, limits=FOR_A_TRACE)),
    }
    return _page(title, [f"{trace.source} trace"], trace.notes, trace=subject)


def _page(title: str, facts: list[str], notes: list[str], **subject: object) -> str:
    data = {"title": title, "facts": [fact for fact in facts if fact], "notes": notes, **subject}
    # With no "<" in it, nothing in the data can end its element or start another.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style = _asset("page.css")
    script = "'use strict';\n" + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(encodable(title))}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript. Download it, and open it in a browser.</noscript>
<script type="application/json" id="data">{text}</script>
<script>{script}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


# What the top of the page says went wrong.


def causes_of(run: Run) -> list[Row]:
    """In the order of their statuses. Each has the places of its tests in the run."""
    places = places_of(run)
    first: list[Row] = []
    last: list[Row] = []
    for problem, tests in problems_by_cause(run):
        row = _problem_cause(problem, count_of(tests)) | {"tests": [places[id(test)] for test in tests]}
        (first if problem.status in URGENT else last).append(row)
    return [*first, *(_limit_cause(group, places) for group in groups_of(run)), *last]


def _limit_cause(group: Group, places: dict[int, int]) -> Row:
    return {
        "headline": group.headline,
        "source": group.source,
        "holder": group.holder,
        "tests": [places[id(test)] for test in group.results],
    }


def _problem_cause(problem: Problem, count: str) -> Row:
    headline = f"{count}: " + problem.text.partition("\n")[0]
    if problem.status in URGENT:
        headline = f"{count} {URGENT[problem.status]}{f' at {problem.place}' if problem.place else ''}"
    sources = {f"{site.path}:{at.line}": at.source for site in problem.sites for at in site.lines}
    return {"headline": headline, "source": sources.get(problem.place or "", "")}


def failed_otherwise(run: Run) -> list[str]:
    """The node ids of the tests that failed, and not by the gate."""
    failed = (test for test in run.tests if test.outcome == "failed")
    return list(dict.fromkeys(test.nodeid for test in failed if not (test.violations or test.problems)))
