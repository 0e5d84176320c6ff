"""A network of its own for the ranks of one test, on which packets can be late, lost or cut off.

Each rank gets a network namespace with one TUN device, and a thread carries the packets between
those. Unlike netem, that needs no module in the kernel.
"""

import ctypes
import fcntl
import heapq
import itertools
import os
import random
import select
import struct
import subprocess
import threading
import time

from tests.support.timing import in_thread

INTERFACE = "ranks"
_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
_LAST_BYTE_OF_SOURCE, _LAST_BYTE_OF_DESTINATION = 15, 19


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _make_machine(rank):
    """On a thread of its own, which is all that moves into the namespace."""
    _call("unshare", _CLONE_NEWNET)
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _TUN_WITHOUT_HEADER))
    steps = (
        f"link set lo up\naddr add 10.0.0.{rank + 1}/24 dev {INTERFACE}\nlink set {INTERFACE} up\n"
    )
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    return device, os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def why_unavailable():
    try:
        for descriptor in in_thread(_make_machine, 0).result(60):
            os.close(descriptor)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"needs network namespaces, TUN devices and the command ip ({error})"
    return None


class Network:
    """It lasts as long as this process, which may change its attributes at any time."""

    def __init__(self, size, seed):
        machines = [in_thread(_make_machine, rank).result(60) for rank in range(size)]
        self._devices, self._namespaces = zip(*machines, strict=True)
        self._draw = random.Random(seed)
        self.loss, self.longest_delay, self.cut_off = 0.0, 0.0, None

    def enter(self, rank):
        """For a forked rank."""
        _call("setns", self._namespaces[rank], _CLONE_NEWNET)
        os.environ["NCCL_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_FAMILY"] = INTERFACE, "AF_INET"

    def start(self):
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self):
        under_way, numbers = [], itertools.count()
        while True:
            wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
            for device in select.select(self._devices, [], [], wait)[0]:
                packet = os.read(device, 1 << 16)
                if packet[0] >> 4 != 4:  # IPv6 looks for its neighbours
                    continue
                ends = packet[_LAST_BYTE_OF_SOURCE] - 1, packet[_LAST_BYTE_OF_DESTINATION] - 1
                if self.cut_off not in ends and self._draw.random() >= self.loss:
                    due = time.monotonic() + self._draw.uniform(0.5, 1) * self.longest_delay
                    heapq.heappush(under_way, (due, next(numbers), ends[1], packet))
            while under_way and under_way[0][0] <= time.monotonic():
                *_, rank, packet = heapq.heappop(under_way)
                os.write(self._devices[rank], packet)
