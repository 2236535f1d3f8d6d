"""Finds the bugs that show only after a crash, with a stale cache, or when events are skipped.

def test_survives_faults():
    report = check(widgets, Path("example.yaml"), Path("edited.yaml"), Delete(Path("example.yaml")))
    assert report.passed, str(report)
"""

from decklog.check.campaign import check
from decklog.check.report import Finding, Problem, Report
from decklog.check.steps import Delete

__all__ = ["Delete", "Finding", "Problem", "Report", "check"]
