"""The results file, which is also the record of what is left to do."""

import collections
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import CannotRun

ON_GPUS, REHEARSAL = (
    "real GPUs",
    "a simulation: this is a rehearsal, and proves nothing about a GPU",
)


class Results:
    def __init__(self, path: Path, subject: dict[str, Any], plan: Callable[[], list[str]]) -> None:
        """Goes on with the file at `path` only if its code, hardware and versions are `subject`."""
        self.path, self._subject = path, subject
        earlier = self._read_earlier()
        self.left: list[str] = earlier["left"] if earlier else plan()
        self.steps: dict[str, dict[str, Any]] = earlier["steps"] if earlier else {}
        self._write()

    def _read_earlier(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            earlier = dict(json.loads(self.path.read_text()))
            changed = [key for key, value in self._subject.items() if earlier[key] != value]
        except (OSError, ValueError, TypeError, KeyError):
            raise CannotRun(f"{self.path} is not a results file; choose another place") from None
        if not changed:
            print(f"Going on with {self.path}, where {len(earlier['steps'])} steps are done")
            return earlier
        if earlier["ran_on"] != self._subject["ran_on"]:
            raise CannotRun(f"{self.path} is from {earlier['ran_on']}; choose another place")
        kept = self.path.replace(f"{self.path}.previous")
        print(f"Starting again, since these changed: {', '.join(changed)}. The old file is {kept}")
        return None

    def add(self, name: str, entry: dict[str, Any]) -> None:
        if self._subject["ran_on"] == REHEARSAL and entry["outcome"] in (
            "passed",
            "missed a target",
        ):
            entry["outcome"] = "rehearsed"
        self.steps[name] = entry
        self.left.remove(name)
        self._write()

    def summary(self) -> dict[str, int]:
        counts = collections.Counter(entry["outcome"] for entry in self.steps.values())
        return {**counts, "left": len(self.left)}

    def _write(self) -> None:
        data = self._subject | {"summary": self.summary(), "steps": self.steps, "left": self.left}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(f"{self.path}.draft")  # so that a kill never leaves half a file
        draft.write_text(json.dumps(data, indent=1, ensure_ascii=False) + "\n")
        draft.replace(self.path)
