"""Interleaved timing, and the rows that the benchmark prints."""

import os
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

Samples = dict[str, list[float]]
ROUNDS_VARIABLE = "BENCH_ROUNDS"  # a variable, since the timing is done in child processes


class Row(NamedTuple):
    work: str
    measured: str
    target: str = ""
    met: bool = True
    skipped: bool = False


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Each round times every contender once, so that the machine's noise hits all alike."""
    samples: Samples = {name: [] for name in contenders}
    for _ in range(int(os.environ.get(ROUNDS_VARIABLE, rounds)) + 1):
        for name, seconds_per_call in contenders.items():
            samples[name].append(seconds_per_call())
    return {name: times[1:] for name, times in samples.items()}  # the first round warms up


def compare(samples: Samples, first: str, second: str) -> tuple[float, str]:
    """The median of the rounds' ratios, and the two median times as text."""
    ratio = statistics.median(a / b for a, b in zip(samples[first], samples[second], strict=True))
    times = (f"{name} {statistics.median(samples[name]) * 1e6:,.3f} µs" for name in (first, second))
    return ratio, ", ".join(times)


def cheaper_rows(
    part: str, samples: Samples, comparisons: Iterable[tuple[str, str, str, float]]
) -> list[Row]:
    """A comparison is (work, ours, theirs, how many times cheaper ours must be, or 0)."""
    rows = []
    for work, ours, theirs, needed in comparisons:
        ratio, times = compare(samples, theirs, ours)
        target = f">= {needed}" if needed else "none"
        rows.append(
            Row(f"{part}: {work}", f"{ratio:.1f} x cheaper ({times})", target, ratio >= needed)
        )
    return rows
