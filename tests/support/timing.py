"""Threads and signals for tests of waiting."""

import contextlib
import itertools
import opcode
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future

import pytest


def in_thread(function, *arguments):
    future = Future()

    def body():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=body, daemon=True).start()
    return future


def await_true(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


@contextlib.contextmanager
def raises_on_ctrl_c(delay=0.3, when=lambda: True):
    """The body waits; it must raise KeyboardInterrupt soon after SIGINT, which follows `when`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    sent = []

    def interrupt():
        await_true(when)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(delay, interrupt).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        yield caught
    assert time.monotonic() - sent[0] < 5


@contextlib.contextmanager
def ctrl_c_at(point, *packages):
    """Raises at one of the places in these packages where Python could run a signal's handler."""
    points, has_called = itertools.count(), {}

    def trace(frame, event, _argument):
        if not frame.f_globals["__name__"].startswith(packages):
            return None
        frame.f_trace_opcodes = True
        is_place = event == "call" or (event == "opcode" and has_called.get(frame))
        if event != "line":
            name = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
            has_called[frame] = event == "opcode" and name in ("CALL", "CALL_KW")
        if is_place and next(points) == point:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def await_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.005)
