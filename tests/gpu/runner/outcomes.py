"""Turns a step that has ended into its entry in the results."""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .plan import DEMO, is_benchmark
from .running import Ended

BAD = ("failed", "missed a target")
_KEPT_OUTPUT = 8000


def _of_test(status: int, report: Path) -> dict[str, Any]:
    skipped = ElementTree.parse(report).find(".//skipped")
    if status or skipped is None:
        return {"outcome": "failed" if status else "passed"}
    return {"outcome": "skipped", "reason": skipped.get("message")}


def _of_benchmark(status: int, report: Path) -> dict[str, Any]:
    figures: dict[str, Any] = json.loads(report.read_text())
    rows = figures["rows"]
    if status:
        missed = any(row.get("met") is False for row in rows)
        return {"outcome": "missed a target" if missed else "failed"} | figures
    if all(row.get("skipped") for row in rows):
        return {"outcome": "skipped", "reason": "; ".join(row["measured"] for row in rows)}
    return {"outcome": "passed"} | figures


def entry_of(ended: Ended, report: Path) -> dict[str, Any]:
    name, status = ended.step.name, ended.status
    entry: dict[str, Any]
    if status is None:
        entry = {"outcome": "failed", "reason": "it ran for too long"}
    elif name == DEMO:
        entry = {"outcome": "failed" if status else "passed"}
    elif not report.exists():
        entry = {"outcome": "failed", "reason": f"it ended with status {status}, and no report"}
    else:
        entry = (_of_benchmark if is_benchmark(name) else _of_test)(status, report)
    if name == DEMO or entry["outcome"] == "failed":
        entry["output"] = ended.step.log.read_text(errors="replace")[-_KEPT_OUTPUT:].splitlines()
    return entry | {"seconds": round(ended.seconds, 1)}
