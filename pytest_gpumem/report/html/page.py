"""Put data, styles and scripts in one file. The scripts draw the page, and write data only as text."""

import json
import zlib
from base64 import b64encode
from dataclasses import asdict, replace
from hashlib import sha256
from html import escape
from importlib.resources import files
from typing import Any

import msgspec

from pytest_gpumem.analysis.detail import FOR_A_TRACE, describe
from pytest_gpumem.analysis.picture import Picture
from pytest_gpumem.analysis.profile import profile_trace
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report.fixtures import fixture_rows
from pytest_gpumem.trace import Trace

_SCRIPTS = ("dom.js", "units.js", "table.js", "chart.js", "operators.js", "detail.js", "main.js")


def run_page(run: Run) -> str:
    facts = [f"platform {run.platform}", f"torch {run.torch}", run.device]
    tests = [_test(result) for result in [*run.tests, *fixture_rows(run, 0)]]
    return _page("pytest-gpumem report", facts, run.notes, dry_run=run.dry_run, tests=tests)


def trace_page(trace: Trace, title: str, finder: SiteFinder) -> str:
    profiles = profile_trace(trace)
    subject = {
        "devices": {device: asdict(profile.figures) for device, profile in profiles.items()},
        "picture": _packed(describe(trace, profiles, finder, limits=FOR_A_TRACE)),
    }
    return _page(title, [f"{trace.source} trace"], trace.notes, trace=subject)


def _test(result: Result) -> dict[str, Any]:
    test: dict[str, Any] = msgspec.to_builtins(replace(result, detail=None))
    del test["detail"]
    if result.detail is not None:
        try:
            test["picture"] = _packed(msgspec.to_builtins(msgspec.convert(result.detail, Picture)))
        except (msgspec.ValidationError, ValueError) as error:
            test["damage"] = str(error)
    return test


def _packed(picture: dict[str, Any]) -> str:
    """Pictures are nearly all of a page's bytes, and the browser unpacks only the one that it shows."""
    text = json.dumps(picture, separators=(",", ":"), allow_nan=False)
    return b64encode(zlib.compress(text.encode())).decode()


def _page(title: str, facts: list[str], notes: list[str], **subject: object) -> str:
    data = {"title": title, "facts": [fact for fact in facts if fact], "notes": notes, **subject}
    # With no "<" in it, nothing in the data can end its element or start another.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style, script = _asset("page.css"), "'use strict';\n" + "\n".join(map(_asset, _SCRIPTS))
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title.encode(errors="replace").decode())}</title>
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
