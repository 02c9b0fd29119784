"""Has each area of the checks judge what the nodes report."""

from __future__ import annotations

from . import gpus, reachability, resources, software
from .report import Report
from .site import Site


def judge(site: Site, report: Report) -> None:
    for area in (software, gpus, reachability, resources):
        area.judge(site, report)
