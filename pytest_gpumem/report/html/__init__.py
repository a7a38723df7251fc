"""One self-contained page, for a run of tests or for a recorded trace."""

from pytest_gpumem.report.html.page import run_page, trace_page

__all__ = ["run_page", "trace_page"]
