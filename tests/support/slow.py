"""Which tests only run with `--slow`. The others take under five minutes on two cores, and need
only the `test` extra. A test is slow if its id matches one of these patterns.
"""

import fnmatch

_FILES = {
    "": "docs examples extension install pairs sweep",
    "arrays": "nccl_memory",
    "bindings": "library tables",
    "calls": "bad_input defects group_memory uneven values",
    "cli": "cli doctor",
    "config": "with_config",
    "cupy": "sharing",
    "faults": "campaign disagreement ownership_machine",
    "gpu": "dead_peers graphs memory_reuse one_rank other_arrays runner stream_order training"
    " transfers",
    "handle": "memory",
    "host": "arithmetic observed_* processes",
    "lifecycle": "recovery resizing",
    "native": "native",
    "ops": "backward_order bad_input boxing checkpoint custom derivatives eager nesting order"
    " overlap results saved tracing unused",
    "refs": "fetch references rpc",
    "rendezvous": "listening rendezvous",
    "torch": "as_nccl lost_names pointers training",
    "testing": "testing",
    "watch": "check_mode diagnosis disagreement stalls",
    "weights": "comparing loading servers sharding",
}
_PATTERNS = (
    *(
        f"tests/{folder}/test_{name}.py::*".replace("//", "/")
        for folder, names in _FILES.items()
        for name in names.split()
    ),
    *(f"*::test_*{package}*" for package in ("jax", "numba", "from_mpi")),
    "*host-as-2.18*",
)


def is_slow(test_id):
    # Outside its own folders, the simulation repeats tests that the host library runs more quickly.
    if "simulated-" in test_id and not test_id.startswith(("tests/gpu", "tests/doubles")):
        return True
    return any(fnmatch.fnmatchcase(test_id, pattern) for pattern in _PATTERNS)
