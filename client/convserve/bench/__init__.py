"""The load tester behind `convserve bench`."""

from convserve.bench.html import html_report
from convserve.bench.plan import ClosedLoop, Load, OpenLoop, Thresholds
from convserve.bench.report import Report
from convserve.bench.runner import Bench, Status
from convserve.bench.search import highest_passing

__all__ = [
    "Bench",
    "ClosedLoop",
    "Load",
    "OpenLoop",
    "Report",
    "Status",
    "Thresholds",
    "highest_passing",
    "html_report",
]
