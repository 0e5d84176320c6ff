"""Measures every speed and memory target, and exits non-zero if one is missed."""

import argparse
import json
import os
import sys
from pathlib import Path

from bench import backend, background, calls, growth, host, memory, ops, peers, shards, sync
from bench.report import ROUNDS_VARIABLE, Row
from tests.support.optional import reason_to_skip

PARTS = {
    "calls": calls.rows,
    "peers": peers.rows,
    "backend": backend.rows,
    "ops": ops.rows,
    "host": host.rows,
    "sync": sync.rows,
    "shards": shards.rows,
    "growth": growth.rows,
    "background": background.rows,
    "memory": memory.rows,
}


def _rows_of(part: str) -> list[Row]:
    try:
        return PARTS[part]()
    except Exception as error:
        if reason := reason_to_skip(error):
            return [Row(part, reason, skipped=True)]
        raise


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows as data")
    parser.add_argument("--rounds", type=int, help="time this many rounds; fewer are noisier")
    options = parser.parse_args()
    if options.rounds is not None:
        if options.rounds < 1:
            parser.error("it needs at least 1 round")
        os.environ[ROUNDS_VARIABLE] = str(options.rounds)
    rows = []
    for part in [options.only] if options.only else PARTS:
        for row in _rows_of(part):
            verdict = "skipped" if row.skipped else "met" if row.met else "MISSED"
            print(f"{row.work:<45} {verdict:<7} {row.target:<7} {row.measured}", flush=True)
            rows.append(row)
        if options.json:
            data = {"rows": [row._asdict() for row in rows]}
            options.json.write_text(json.dumps(data, indent=1) + "\n")
    return 0 if all(row.met or row.skipped for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
