"""Threads and signals for tests of waiting."""

import contextlib
import os
import signal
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


@contextlib.contextmanager
def raises_on_ctrl_c(delay=0.3):
    """The body waits; it must raise KeyboardInterrupt within two seconds of SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(delay, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.monotonic() - sent[0] < 2


def await_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.005)
