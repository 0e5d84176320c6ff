"""What is wrong with an installation, each with its cure."""

from collections.abc import Iterator

from ..._base._versions import OLDEST_SUPPORTED, format_version
from ._probes import LOADER_FOUND_NO_NCCL, Facts, found_no_nccl
from ._survey import has_nccl

_ENOUGH_SHARED_MEMORY = 1 << 30
_Found = Iterator[tuple[str, str, str]]  # kind, problem, cure


def _libraries(found: Facts) -> _Found:
    real = [each for each in found["libraries"] if not each["is_host"]]
    used = [each for each in found["libraries"] if each["used_by"]]
    if len(used) > 1:
        who = "; ".join(f"{' and '.join(each['used_by'])}: {each['path']}" for each in used)
        cure = "unset NCCLINK_LIBRARY and import torch first, or put one copy in LD_PRELOAD"
        if any(each["is_host"] for each in used):
            cure = "run the program with `ncclink host COMMAND`, which gives all the host library"
        yield "two_copies", f"two copies of NCCL would be used, and cannot share ({who})", cure
    elif (copies := sum("error" not in each for each in real)) > 1:
        yield (
            "two_copies",
            f"{copies} copies of NCCL are installed, and import order can decide which loads",
            "remove those that nothing uses, or take their folders out of LD_LIBRARY_PATH",
        )
    if not real:
        yield (
            "no_nccl",
            "no NCCL is installed",
            "pip install nvidia-nccl-cu12 (or -cu13); without a GPU, use `ncclink host COMMAND`",
        )
    if error := found.get("host_library", {}).get("error"):
        yield "broken_host_library", f"the host library does not work: {error}", "reinstall ncclink"
    for each in real:
        if "error" in each:
            yield "broken_nccl", f"{each['path']} cannot be used: {each['error']}", "reinstall it"
        elif each["used_by"] and each["code"] < OLDEST_SUPPORTED:
            cure = f"upgrade it to {format_version(OLDEST_SUPPORTED)} or newer"
            yield "old_nccl", f"{each['path']} is NCCL {each['version']}", cure


def _packages(found: Facts) -> _Found:
    for name, package in found["packages"].items():
        if error := package.get("error"):
            if not has_nccl(found["libraries"]) and found_no_nccl(package):
                continue  # the missing NCCL is listed itself, with the cure for this too
            cure = f"if the message names no cure, reinstall {name}"
            if LOADER_FOUND_NO_NCCL in error:
                cure = (
                    "it does not look in NCCL's wheel; import torch or call ncclink.library_info() "
                    "before it, or put NCCL's folder in LD_LIBRARY_PATH"
                )
            yield "broken_package", f"{name} fails to load: {error}", cure
    if len(mixed := found["cuda_packages"]) > 1:
        listed = "; ".join(
            f"CUDA {major}: {', '.join(names[-4:])}" for major, names in mixed.items()
        )
        keep = next((major for major, names in mixed.items() if "torch" in names), max(mixed))
        yield (
            "mixed_cuda",
            f"packages for different CUDA versions are mixed ({listed})",
            f"uninstall those that are not for CUDA {keep}, and install their CUDA {keep} builds; "
            "two NCCL wheels write the same files, so then reinstall the one that you keep",
        )


def _machine(found: Facts) -> _Found:
    if (free := found["shared_memory"]["free_bytes"]) < _ENOUGH_SHARED_MEMORY:
        yield (
            "small_shm",
            f"/dev/shm has {free >> 20} MiB free, and NCCL can fail there as it connects ranks",
            "give it 1 GiB or more: `docker run --shm-size=1g`, or in Kubernetes an emptyDir with "
            "medium Memory",
        )
    gpus = found["gpus"]
    if "error" in gpus or (gpus["driver"] and not gpus["devices"]):
        why = gpus.get("error") or f"cuInit returned {gpus['status']}"
        cure = "check nvidia-smi, CUDA_VISIBLE_DEVICES, and that a container was given GPUs"
        yield "no_device", f"a CUDA driver is installed, but shows no GPU ({why})", cure
    newest = max(map(int, found["cuda_packages"]), default=0)
    if gpus["devices"] and int(gpus["driver"].partition(".")[0]) < newest:
        problem = f"the driver supports CUDA {gpus['driver']}, but packages need CUDA {newest}"
        yield "old_driver", problem, "upgrade the driver, or install builds for its CUDA version"


def _variables(found: Facts) -> _Found:
    for row in found["variables"]:
        if meant := row.get("probably_meant"):
            problem = f"{row['name']!r} ({row['source']}) is not a name that is read"
            form = "=value, with no spaces, quotes or `export`" * (row["source"] != "environment")
            yield "misspelt", problem, f"if you meant {meant}, write {meant}{form}"
        if "read_as" in row:
            problem = (
                f"NCCL reads {row['name']}={row['value']!r} ({row['source']}) as {row['read_as']}"
            )
            yield "misread", problem, "write a plain decimal number, such as 1 for true"
        if "without_extras" in row:
            problem = (
                f"NCCL takes the quotes, spaces or comment in {row['name']}={row['value']!r} "
                f"({row['source']}) as part of the value"
            )
            yield "misread", problem, f"write {row['name']}={row['without_extras']} and no more"


def find(found: Facts) -> list[Facts]:
    return [
        {"kind": kind, "problem": problem, "cure": cure}
        for part in (_libraries, _packages, _machine, _variables)
        for kind, problem, cure in part(found)
    ]
