"""The program behind `.ci/gpu`. It imports ncclink only once it has built it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


class CannotRun(Exception):
    """The message says why."""
