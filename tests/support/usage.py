"""What a process holds: memory, descriptors and threads."""

import gc
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

_PARTS = 5


class Usage(NamedTuple):
    kibibytes: int
    descriptors: int
    threads: int


def usage():
    gc.collect()
    time.sleep(0.05)  # a thread that has been joined can linger in /proc for a moment
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(
        pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
    )


def growth(step, repeats, warm_up):
    """How much more the process holds after `repeats` steps than after the first `warm_up`."""
    for _ in range(warm_up):
        step()
    before = usage()
    for _ in range(repeats):
        step()
    return Usage(*(after - earlier for after, earlier in zip(usage(), before, strict=True)))


def assert_no_leak(step, repeats, warm_up):
    """`repeats` steps keep no descriptor or thread, and less than 512 KiB.

    A leak grows in every part of the run. An allocator that takes a new block, or a socket that is
    open in the background, shows only in some. So the part with the least growth is judged.
    """
    parts = [growth(step, repeats // _PARTS, 0 if part else warm_up) for part in range(_PARTS)]
    least = Usage(*map(min, zip(*parts, strict=True)))
    assert least.kibibytes * _PARTS < 512 and max(least.descriptors, least.threads) <= 0, parts


def peak_growth(step):
    """How many more bytes are resident at the peak of `step` than before it."""

    def bytes_of(name):
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = bytes_of("VmRSS")
    step()
    return bytes_of("VmHWM") - before
