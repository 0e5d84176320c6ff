"""The findings as text."""

from ._probes import Facts
from ._survey import has_nccl

_TITLES = {"cupy": "CuPy"}


def _library(each: Facts) -> str:
    note = " (ncclink's host library)" * each["is_host"]
    return f"{each.get('version', 'unusable'):<9} {each['path']}{note}"


def _package(name: str, facts: Facts) -> str:
    title = f"{_TITLES.get(name, name):<9} "
    if not facts["installed"]:
        return title + "not installed"
    parts = [facts["version"]] if "version" in facts else []
    if "config_bytes" in facts:
        parts.append(f"config struct of {facts['config_bytes']} bytes")
    if facts.get("loads_on_host_library"):
        return title + ", ".join([*parts, "finds no NCCL, and loads on the host library"])
    if "error" in facts:
        return title + ", ".join([*parts, "fails to load (see below)"])
    return title + ", ".join([*parts, f"uses {facts.get('nccl') or 'no NCCL'}"])


def _gpus(gpus: Facts) -> list[str]:
    if not gpus["driver"]:
        return ["no CUDA driver, and no GPU"]
    return [f"driver for CUDA {gpus['driver']}"] + [
        f"{index}: {gpu['name']}, {gpu['bytes'] / 2**30:.0f} GiB, capability {gpu['capability']}"
        for index, gpu in enumerate(gpus["devices"])
    ]


def _variable(row: Facts) -> str:
    if "read_as" in row:
        return f"{row['name']}={row['value']!r} ({row['source']}) is read as {row['read_as']}"
    if "without_extras" in row:
        return f"{row['name']}={row['value']!r} ({row['source']}) is read with all its characters"
    if "overrides" in row:
        return f"{row['name']}={row['value']!r} ({row['source']}) overrides {row['overrides']}"
    return f"{row['name']!r} ({row['source']}) looks like {row['probably_meant']}"


def _without_nccl_or_gpu(found: Facts) -> str:
    present = {"no NCCL": has_nccl(found["libraries"]), "no GPU": found["gpus"]["devices"]}
    lack = f"There is {' and '.join(text for text, there in present.items() if not there)}."
    if not found["host_library"]["works"]:
        return f"{lack} The host library does not work either."
    return (
        f"{lack} The host library works: two ranks just ran every collective on it.\n"
        "Run a program on it with `ncclink host COMMAND`."
    )


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([title, *(lines or ["none"])])


def of_survey(found: Facts) -> str:
    shared = found["shared_memory"]
    memory = f"/dev/shm: {shared['free_bytes'] >> 20} of {shared['bytes'] >> 20} MiB free"
    problems = [f"- {each['problem']}\n    Cure: {each['cure']}" for each in found["problems"]]
    sections = {
        "NCCL libraries": [_library(each) for each in found["libraries"]],
        "Packages, each imported by itself": [
            _package(*each) for each in found["packages"].items()
        ],
        "Machine": [*_gpus(found["gpus"]), memory],
        "Settings that override a config, or look mistyped": list(
            map(_variable, found["variables"])
        ),
        "Problems": problems,
    }
    ending = [_without_nccl_or_gpu(found)] if "host_library" in found else []
    return "\n\n".join([*(_section(*each) for each in sections.items()), *ending])


def of_proof(proof: Facts) -> str:
    lines = [
        f"{step['result']:<8}{step['name']}" + (f": {step['detail']}" if step["detail"] else "")
        for step in proof["steps"]
    ]
    verdict = "The check passed." if proof["passed"] else "The check FAILED."
    return _section(f"Check, on {proof['engine']}", lines) + "\n" + verdict
