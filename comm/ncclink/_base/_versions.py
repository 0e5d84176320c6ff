"""NCCL's version codes: major * 10000 + minor * 100 + patch."""

OLDEST_SUPPORTED = 21801


def split_version(code: int) -> tuple[int, int, int]:
    scale = 10000 if code >= 10000 else 1000  # up to 2.8 the minor number had one digit
    return code // scale, code % scale // 100, code % 100


def format_version(code: int) -> str:
    return ".".join(map(str, split_version(code)))
