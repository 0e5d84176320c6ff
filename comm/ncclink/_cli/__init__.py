"""The `ncclink` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from .._base._errors import Error
from .._bindings._locate import host_environment


def _run_on_host_library(command: list[str]) -> int:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, host_environment(os.environ))
    except OSError as error:
        print(f"ncclink host: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError("pass a number of seconds, above 0 and at most a day")
    return float(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ncclink", description="Share NCCL between libraries.")
    parser.add_argument("--version", action="version", version=f"ncclink {__version__}")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("demo", help="share one communicator with CuPy on two ranks, and check it")
    doctor = actions.add_parser("doctor", help="explain which NCCL each library uses, and problems")
    doctor.add_argument("--json", action="store_true", help="print the findings as data")
    doctor.add_argument(
        "--check", action="store_true", help="run collectives and check the results"
    )
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="for each probe, and for the check (default: 120)",
    )
    host = actions.add_parser("host", help="run a command with the host library in place of NCCL")
    host.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args(arguments)

    if options.action == "host":
        command = options.command[1:] if options.command[:1] == ["--"] else options.command
        if not command:
            host.error("give the command to run, as in: ncclink host python train.py")
        return _run_on_host_library(command)

    from . import _demo, _doctor

    try:
        if options.action == "doctor":
            return _doctor.main(options.json, options.check, options.timeout)
        return _demo.main()
    except (Error, TimeoutError) as error:
        print(f"ncclink {options.action}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
