"""Measures every speed and memory target, and exits non-zero if one is missed."""

import argparse
import sys

from bench import calls, host, memory, ops, peers, sync

PARTS = {
    "calls": calls.rows,
    "peers": peers.rows,
    "ops": ops.rows,
    "host": host.rows,
    "sync": sync.rows,
    "memory": memory.rows,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    only = parser.parse_args().only
    all_met = True
    for part in [only] if only else PARTS:
        for row in PARTS[part]():
            verdict = "met" if row.met else "MISSED"
            print(f"{row.work:<45} {verdict:<6} {row.target:<7} {row.measured}", flush=True)
            all_met &= row.met
    return 0 if all_met else 1


sys.exit(main())
